#include "passes/recompute_choice.h"

#include <math.h>
#include <stdlib.h>

#include "graph/usage.h"
#include "ops/collective.h"
#include "passes/cost.h"

typedef struct {
    bool saved, leaves_block;
    double seconds; /* to recompute it from saved values; infinite if it cannot be */
    double bytes;   /* that recomputing it frees */
} value_cost;

typedef struct {
    const bt_graph *g;
    const bt_mesh *mesh;
    bt_usage *usage;
    value_cost *costs;
    bool *chosen;
    bool ranks_may_differ;
} choosing;

static const bt_node *producer_of(const choosing *c, bt_value value)
{
    return value && c->usage[value].producer >= 0 ? &c->g->nodes.items[c->usage[value].producer]
                                                  : NULL;
}

static void find_saved(const choosing *c)
{
    BT_EACH(node, c->g->nodes) {
        for (int i = 0; i < BT_INPUT_SLOTS; i++) {
            const bt_node *producer = producer_of(c, node->in[i]);
            if (!producer || producer->origin.phase != BT_PHASE_FORWARD)
                continue;
            if (node->origin.phase != BT_PHASE_FORWARD)
                c->costs[node->in[i]].saved = true;
            else if (node->origin.block != producer->origin.block)
                c->costs[node->in[i]].leaves_block = true;
        }
    }
}

/* Ranks with unequal shards may choose differently unless they choose all, so theirs must not add
 * or move a collective, as a GEMM does under ZeRO 3. Exchanges with other experts have a policy of
 * their own. */
static bool may_repeat(const choosing *c, const bt_node *node)
{
    bt_axis axis;
    if (node->origin.block == BT_NO_BLOCK)
        return false;
    for (int i = 0; i < BT_MAX_OPERANDS && c->ranks_may_differ; i++) {
        const bt_graph_io *io =
            node->in[i] && !producer_of(c, node->in[i]) ? bt_graph_io_of(c->g, node->in[i]) : NULL;
        if (io && io->kind == BT_IO_WEIGHT)
            return false;
    }
    return !node->op->communicates ||
           (!c->ranks_may_differ && bt_node_is_collective(node, &axis) && axis == BT_AXIS_TENSOR);
}

/* Ranks with equal shards must choose alike, though only one adds the biases. So a memory-bound
 * node counts by its result alone, and only if that has tokens. */
static double own_seconds(const choosing *c, const bt_node *node)
{
    const bt_type *result = bt_type_of(c->g, node->out[0]);
    if (node->op->communicates)
        return bt_nominal_collective_seconds(c->g, c->mesh, node);
    if (node->op->views || bt_shape_find(&result->shape, BT_ROLE_BATCH) < 0)
        return 0;
    return bt_nominal_seconds(c->g, node->op->flops
                                        ? bt_node_cost(c->g, node)
                                        : (bt_cost){.bytes = 2 * (double)bt_type_bytes(result)});
}

static double seconds_to_repeat(const choosing *c, const bt_node *node)
{
    double seconds = may_repeat(c, node) ? own_seconds(c, node) : INFINITY;
    for (int i = 0; i < BT_INPUT_SLOTS; i++)
        if (producer_of(c, node->in[i]) && !c->costs[node->in[i]].saved)
            seconds += c->costs[node->in[i]].seconds;
    return seconds;
}

/* Returns all the saved bytes. A view of a saved value would keep that one from being freed, so it
 * is always made again. */
static double find_costs(const choosing *c)
{
    double total = 0;
    BT_EACH(node, c->g->nodes) {
        if (node->origin.phase != BT_PHASE_FORWARD)
            continue;
        const double seconds = seconds_to_repeat(c, node);
        const bool views_saved = node->op->views && c->costs[node->in[0]].saved;
        for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
            value_cost *own = &c->costs[node->out[i]];
            if (!node->out[i])
                continue;
            own->seconds = own->leaves_block ? INFINITY : seconds;
            c->chosen[node->out[i]] = views_saved && isfinite(own->seconds);
            if (own->saved && !views_saved)
                total += own->bytes = (double)bt_type_bytes(bt_type_of(c->g, node->out[i]));
        }
    }
    return total;
}

/* Bytes beyond those that are still wanted count for nothing. */
static bt_value cheapest(const choosing *c, double wanted)
{
    bt_value best = BT_NONE;
    double least = INFINITY;
    for (bt_value value = 1; value < c->g->types.count; value++) {
        const value_cost *own = &c->costs[value];
        if (!c->chosen[value] && own->bytes > 0 && own->seconds / fmin(own->bytes, wanted) < least)
            best = value, least = own->seconds / fmin(own->bytes, wanted);
    }
    return best;
}

/* With all that lies between the value and saved ones. */
static void choose(const choosing *c, bt_value value)
{
    const bt_node *node = producer_of(c, value);
    c->chosen[value] = true;
    for (int i = 0; i < BT_INPUT_SLOTS; i++)
        if (producer_of(c, node->in[i]) && !c->costs[node->in[i]].saved && !c->chosen[node->in[i]])
            choose(c, node->in[i]);
}

static void choose_share(const choosing *c, double share)
{
    find_saved(c);
    double wanted = share * find_costs(c);
    for (bt_value value; wanted > 0 && (value = cheapest(c, wanted));) {
        choose(c, value);
        wanted -= c->costs[value].bytes;
    }
}

bool *bt_choose_recomputed(bt_graph *g, const bt_mesh *mesh, double share)
{
    choosing c = {g, mesh, bt_usage_find(g), .costs = calloc(g->types.count, sizeof *c.costs)};
    c.ranks_may_differ = g->has_unequal_shards && share < 1;
    c.chosen = c.usage && c.costs ? calloc(g->types.count, sizeof *c.chosen) : NULL;
    if (c.chosen)
        choose_share(&c, share);
    else
        bt_graph_fail_allocation(g);
    free(c.usage);
    free(c.costs);
    return c.chosen;
}
