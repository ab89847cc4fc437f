/* docs/parallel.md gives the model, and how far it is from published times of NCCL. */
#include "planner/network.h"

#include <math.h>

static const double link_efficiency = 0.8;

/* Latencies: of any call, and of each hop within a node; of using the network at all, and of each
 * hop across it. */
static const double call_seconds = 4.5e-6, link_hop_seconds = 0.8e-6;
static const double network_seconds = 35e-6, network_hop_seconds = 3e-6;

bt_network bt_network_of(const bt_machine *machine, const bt_mesh *mesh, int ranks_per_node)
{
    bt_network network;
    bt_mesh first = *mesh;
    first.rank = 0;
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++) {
        struct bt_group_links *group = &network.groups[axis];
        *group = (struct bt_group_links){
            .ranks = bt_mesh_size(&first, axis),
            .per_node = 1,
            .link_rate = link_efficiency * machine->link_rate,
            .network_rate = link_efficiency * fmin(machine->link_rate, machine->network_rate),
        };
        while (group->per_node < group->ranks &&
               bt_mesh_rank_at(&first, axis, group->per_node) < ranks_per_node)
            group->per_node++;
    }
    return network;
}

/* NCCL runs several rings, and each leaves a node through the NIC of another of the group's ranks.
 */
double bt_bandwidth_seconds(const bt_network *network, bt_axis axis, double sent)
{
    const struct bt_group_links *group = &network->groups[axis];
    if (group->per_node == group->ranks)
        return sent / group->link_rate;
    return sent / fmin(group->link_rate, group->per_node * group->network_rate);
}

double bt_collective_seconds(const bt_network *network, bt_message_kind kind, bt_axis axis,
                             double sent)
{
    const struct bt_group_links *group = &network->groups[axis];
    if (kind == BT_RECEIVE || group->ranks == 1)
        return 0;
    const bool spans_nodes = group->per_node < group->ranks;
    double transfer = bt_bandwidth_seconds(network, axis, sent);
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
