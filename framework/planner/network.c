/* docs/parallel.md gives the model, and how far it is from published times of NCCL.
 * docs/scaling.md says how a site's measurements correct it. */
#include "planner/network.h"

#include <math.h>

static const double link_efficiency = 0.8;

/* Latencies: of any call, and of each hop within a node; of using the network at all, and of each
 * hop across it. */
static const double call_seconds = 4.5e-6, link_hop_seconds = 0.8e-6;
static const double network_seconds = 35e-6, network_hop_seconds = 3e-6;

typedef struct bt_group_links group_links;

/* NCCL runs several rings, and each leaves a node through the NIC of another of the group's ranks.
 */
static double transfer_seconds(const group_links *group, double sent)
{
    if (group->per_node == group->ranks)
        return sent / group->link_rate;
    return sent / fmin(group->link_rate, group->per_node * group->network_rate);
}

static double modelled_seconds(const group_links *group, bt_message_kind kind, double sent)
{
    const bool spans_nodes = group->per_node < group->ranks;
    double transfer = transfer_seconds(group, sent);
    double link_hops = 1, network_hops = spans_nodes;
    if (kind == BT_SEND && spans_nodes) {
        transfer = sent / group->network_rate;
    } else if (kind == BT_ALL_TO_ALL) {
        const double remote = sent * (group->ranks - group->per_node) / (group->ranks - 1);
        transfer = fmax(transfer, remote / group->network_rate);
    } else if (kind != BT_SEND) {
        const int rounds = kind == BT_ALL_REDUCE ? 2 : 1;
        link_hops = rounds * (group->ranks - 1);
        network_hops = rounds * (ceil((double)group->ranks / group->per_node) - 1);
    }
    const double latency = call_seconds + link_hops * link_hop_seconds +
                           spans_nodes * network_seconds + network_hops * network_hop_seconds;
    /* A message is pipelined in chunks, and the best chunk size leaves the geometric mean. */
    return latency + transfer + sqrt(latency * transfer);
}

static const bt_message_kind timed_kinds[BT_TIMED_COUNT] = {
    [BT_TIMED_ALL_REDUCE] = BT_ALL_REDUCE,
    [BT_TIMED_REDUCE_SCATTER] = BT_REDUCE_SCATTER,
    [BT_TIMED_ALL_GATHER] = BT_ALL_GATHER,
    [BT_TIMED_ALL_TO_ALL] = BT_ALL_TO_ALL,
    [BT_TIMED_SEND] = BT_SEND,
};

static bool has_times(const bt_collective_table *table, bt_timed_collective timed)
{
    return table->microseconds[timed][0] > 0;
}

static double sent_at(const bt_collective_table *table, bt_timed_collective timed, int size)
{
    const double share = (table->ranks - 1.0) / table->ranks;
    return table->bytes[size] * (timed == BT_TIMED_SEND         ? 1
                                 : timed == BT_TIMED_ALL_REDUCE ? 2 * share
                                                                : share);
}

/* The measured time over the modelled one, for the group that was measured. */
static double correction_at(const group_links *group, bt_timed_collective timed, int size)
{
    const bt_collective_table *table = group->table;
    group_links measured = *group;
    measured.ranks = table->ranks;
    measured.per_node = table->ranks / table->nodes;
    return 1e-6 * table->microseconds[timed][size] /
           modelled_seconds(&measured, timed_kinds[timed], sent_at(table, timed, size));
}

/* Interpolated on logarithmic axes, and constant beyond the table's ends. A collective without
 * times takes the correction of the first that has them. */
static double correction(const group_links *group, bt_message_kind kind, double sent)
{
    const bt_collective_table *table = group->table;
    bt_timed_collective timed = BT_TIMED_COUNT;
    for (bt_timed_collective each = 0; each < BT_TIMED_COUNT; each++)
        if (has_times(table, each) && (timed == BT_TIMED_COUNT || timed_kinds[each] == kind))
            timed = each;
    if (timed == BT_TIMED_COUNT)
        return 1;
    int above = 0;
    while (above < table->sizes && sent_at(table, timed, above) < sent)
        above++;
    if (above == 0 || above == table->sizes)
        return correction_at(group, timed, BT_MAX(above - 1, 0));
    const double low = sent_at(table, timed, above - 1);
    const double weight = log(sent / low) / log(sent_at(table, timed, above) / low);
    return pow(correction_at(group, timed, above - 1), 1 - weight) *
           pow(correction_at(group, timed, above), weight);
}

/* The ranks on a node decide which links a group has, so they count before the number of nodes. */
static double unlikeness(const group_links *group, const bt_collective_table *table)
{
    return 100 * fabs(log((double)group->per_node * table->nodes / table->ranks)) +
           fabs(log((double)group->ranks / table->ranks));
}

static void choose_table(const bt_machine *machine, group_links *group)
{
    const bool spans_nodes = group->per_node < group->ranks;
    const bt_collective_tables tables = spans_nodes ? machine->across_nodes : machine->within_node;
    for (int i = 0; i < tables.count && group->ranks > 1; i++)
        if ((tables.items[i].nodes > 1) == spans_nodes &&
            (!group->table ||
             unlikeness(group, &tables.items[i]) < unlikeness(group, group->table)))
            group->table = &tables.items[i];
    group->least_correction = group->table ? INFINITY : 1;
    for (bt_timed_collective timed = 0; group->table && timed < BT_TIMED_COUNT; timed++)
        for (int size = 0; has_times(group->table, timed) && size < group->table->sizes; size++)
            group->least_correction =
                fmin(group->least_correction, correction_at(group, timed, size));
}

/* The most bytes/s that a rank reaches: within a node, or across nodes through each NIC. */
static double best_rate(bt_collective_tables tables, bool spans_nodes)
{
    double best = 0;
    for (int i = 0; i < tables.count; i++) {
        const bt_collective_table *table = &tables.items[i];
        for (bt_timed_collective timed = 0; timed < BT_TIMED_COUNT; timed++) {
            const int nics =
                spans_nodes && timed != BT_TIMED_SEND ? table->ranks / table->nodes : 1;
            const int last = table->sizes - 1;
            if ((table->nodes > 1) == spans_nodes && has_times(table, timed))
                best = fmax(best, 1e6 * sent_at(table, timed, last) /
                                      table->microseconds[timed][last] / nics);
        }
    }
    return best;
}

void bt_network_take_rates(bt_machine *machine)
{
    const double link = best_rate(machine->within_node, false) / link_efficiency;
    const double network = best_rate(machine->across_nodes, true) / link_efficiency;
    machine->link_rate = link > 0 ? link : fmax(machine->link_rate, network);
    machine->network_rate = network > 0 ? network : machine->network_rate;
}

bt_network bt_network_of(const bt_machine *machine, const bt_mesh *mesh, int ranks_per_node)
{
    bt_network network;
    bt_mesh first = *mesh;
    first.rank = 0;
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++) {
        group_links *group = &network.groups[axis];
        *group = (group_links){
            .ranks = bt_mesh_size(&first, axis),
            .per_node = 1,
            .link_rate = link_efficiency * machine->link_rate,
            .network_rate = link_efficiency * fmin(machine->link_rate, machine->network_rate),
        };
        while (group->per_node < group->ranks &&
               bt_mesh_rank_at(&first, axis, group->per_node) < ranks_per_node)
            group->per_node++;
        choose_table(machine, group);
    }
    return network;
}

double bt_bandwidth_seconds(const bt_network *network, bt_axis axis, double sent)
{
    const group_links *group = &network->groups[axis];
    return group->least_correction * transfer_seconds(group, sent);
}

double bt_collective_seconds(const bt_network *network, bt_message_kind kind, bt_axis axis,
                             double sent)
{
    const group_links *group = &network->groups[axis];
    if (kind == BT_RECEIVE || group->ranks == 1)
        return 0;
    return modelled_seconds(group, kind, sent) * (group->table ? correction(group, kind, sent) : 1);
}
