/* Which weight gradients a zero-bubble schedule may put off. Each holds its input and its output's
 * gradient until it runs, and together they must fit in the room that the forward pass's saved
 * activations leave, or the stage would need more memory than under 1F1B. Under tensor parallelism
 * they do not all fit, as an all-gathered gradient is much larger than what its layer saved.
 * Those with the most work for their bytes are chosen first. */
#include <stdlib.h>
#include <string.h>

#include "graph/usage.h"
#include "ops/parts.h"
#include "passes/parallel.h"

typedef struct {
    bt_value base;    /* whose memory it is a view of; or BT_NONE */
    int32_t last_use; /* of a base or any view of it */
    int32_t freed_at; /* if saved: the last use of all that take its buffer over in turn */
    bool saved, held; /* by the forward pass, and for a weight gradient */
} value_state;

typedef struct {
    const bt_graph *g;
    const bt_usage *usage;
    const bool *movable; /* by node: recomputation that would be put off along with its readers */
    value_state *values;
    double *excess; /* by node: the stash's bytes after it, less those after the forward pass */
    BT_ARRAY(bt_value) wanted;
    bool failed;
} budgeting;

static bt_value base_of(const budgeting *b, bt_value value)
{
    while (b->values[value].base)
        value = b->values[value].base;
    return value;
}

static double bytes_of(const budgeting *b, bt_value value)
{
    return (double)bt_type_bytes(bt_type_of(b->g, value));
}

static void find_views(const budgeting *b)
{
    BT_EACH(node, b->g->nodes) {
        if (node->op == &bt_op_part || (node->op->views && b->usage[node->in[0]].producer >= 0))
            b->values[node->out[0]].base = node->in[0];
        for (int i = 0; node->op == &bt_op_join && i < BT_PARTS_MAX && node->in[i]; i++)
            if (!b->values[node->in[i]].base)
                b->values[node->in[i]].base = node->out[0];
    }
}

static void find_saved(const budgeting *b)
{
    const bt_node *nodes = b->g->nodes.items;
    BT_EACH(node, b->g->nodes) {
        for (int i = 0; i < BT_INPUT_SLOTS && node->origin.phase != BT_PHASE_FORWARD; i++) {
            const bt_value base = base_of(b, node->in[i]);
            const int32_t producer = b->usage[base].producer;
            const bt_graph_io *io = base && producer < 0 ? bt_graph_io_of(b->g, base) : NULL;
            b->values[base].last_use = (int32_t)(node - nodes);
            b->values[base].saved =
                producer >= 0 ? nodes[producer].origin.phase == BT_PHASE_FORWARD
                              : io && !strcmp(io->name.text, bt_boundary_name(BT_ACTIVATION_IN));
        }
    }
}

/* Collects the backward pass's values that a node would hold beyond those that are held already,
 * and the saved ones that it would keep from being freed. */
static void want_operands(budgeting *b, const bt_node *node)
{
    for (int i = 0; i < BT_MAX_OPERANDS; i++) {
        const bt_value base = base_of(b, node->in[i]);
        const int32_t producer = b->usage[node->in[i]].producer;
        const bt_graph_io *io =
            base && b->usage[base].producer < 0 ? bt_graph_io_of(b->g, base) : NULL;
        if (!base || b->values[base].held || (io && io->kind != BT_IO_BOUNDARY))
            continue;
        if (producer >= 0 && b->movable[producer]) {
            want_operands(b, &b->g->nodes.items[producer]);
            continue;
        }
        b->values[base].held = true;
        b->failed |= !BT_PUSH(b->wanted, base);
    }
}

/* The operand whose memory the planner will give to the value, or BT_NONE. */
static bt_value overwritten_by(const budgeting *b, bt_value value)
{
    const bt_usage *usage = &b->usage[value];
    const bt_node *node = &b->g->nodes.items[usage->producer];
    const unsigned slots = node->op->reuses[usage->output] | BT_BIT(BT_RESIDUAL(usage->output));
    for (int i = 0; i < BT_INPUT_SLOTS; i++) {
        const value_state *operand = &b->values[node->in[i]];
        if ((slots & BT_BIT(i)) && node->in[i] && !operand->base && !operand->held &&
            operand->last_use == usage->producer)
            return node->in[i];
    }
    return BT_NONE;
}

/* The first node after which holding the value adds to the stash. Its buffer may be older than it
 * is, and a whole gets its buffer with its first part. The incoming gradient is copied after its
 * first use. */
static int32_t held_from(const budgeting *b, bt_value value)
{
    while (!b->values[value].saved && b->usage[value].producer >= 0) {
        const bt_node *node = &b->g->nodes.items[b->usage[value].producer];
        if (node->op == &bt_op_join)
            return BT_MAX(b->usage[node->in[0]].producer - 1, 0);
        const bt_value earlier = overwritten_by(b, value);
        if (!earlier)
            return b->usage[value].producer - 1;
        value = earlier;
    }
    return b->values[value].saved ? b->values[value].freed_at : b->usage[value].first_use;
}

/* Returns whether the stash then stays within its budget. */
static bool add_to_stash(const budgeting *b, int32_t first, double bytes)
{
    bool fits = true;
    for (size_t index = (size_t)first; index < b->g->nodes.count; index++)
        fits &= (b->excess[index] += bytes) <= 0;
    return fits;
}

static bool add_wanted(const budgeting *b, double sign)
{
    bool fits = true;
    BT_EACH(value, b->wanted)
        fits &= add_to_stash(b, held_from(b, *value), sign * bytes_of(b, *value));
    return fits;
}

static bool try_deferring(budgeting *b, int32_t index)
{
    b->wanted.count = 0;
    want_operands(b, &b->g->nodes.items[index]);
    if (add_wanted(b, 1))
        return true;
    add_wanted(b, -1);
    BT_EACH(value, b->wanted)
        b->values[*value].held = false;
    return false;
}

static void find_lifetimes(const budgeting *b)
{
    for (bt_value value = 1; value < b->g->types.count; value++) {
        bt_value first = value;
        while (first && !b->values[first].saved)
            first = b->usage[first].producer >= 0 ? overwritten_by(b, first) : BT_NONE;
        b->values[first].freed_at = BT_MAX(b->values[first].freed_at, b->values[value].last_use);
    }
}

/* With nothing put off, the stash only shrinks. */
static void free_saved(const budgeting *b, size_t margin)
{
    b->excess[0] = (double)margin;
    find_lifetimes(b);
    for (bt_value value = 1; value < b->g->types.count; value++)
        b->excess[b->values[value].freed_at] -= b->values[value].saved ? bytes_of(b, value) : 0;
    for (size_t index = 1; index < b->g->nodes.count; index++)
        b->excess[index] += b->excess[index - 1];
}

typedef struct {
    int32_t index;
    double flops_per_byte;
} candidate;

static int best_first(const void *left, const void *right)
{
    const candidate *a = left, *b = right;
    if (a->flops_per_byte != b->flops_per_byte)
        return a->flops_per_byte > b->flops_per_byte ? -1 : 1;
    return b->index - a->index;
}

/* A GEMM stays if one that adds to its result does. So does the first layer's input gradient, which
 * nothing waits for either, but whose readers would hold more. */
static void choose(budgeting *b, bool *gemms)
{
    const bt_node *nodes = b->g->nodes.items;
    BT_ARRAY(candidate) candidates = {0};
    for (int32_t index = 0; index < (int32_t)b->g->nodes.count; index++) {
        const bt_node *node = &nodes[index];
        if (gemms[index] &&
            bt_shape_find(&bt_type_of(b->g, node->out[0])->shape, BT_ROLE_BATCH) < 0) {
            const double bytes = bytes_of(b, node->in[0]) + bytes_of(b, node->in[1]);
            b->failed |= !BT_PUSH(candidates, (candidate){index, node->op->flops(node) / bytes});
        }
        gemms[index] = false;
    }
    if (candidates.count > 0)
        qsort(candidates.items, candidates.count, sizeof *candidates.items, best_first);
    BT_EACH(each, candidates) {
        const int32_t reader = b->usage[nodes[each->index].out[0]].first_use;
        gemms[each->index] =
            (!reader || !nodes[reader].op->flops || gemms[reader]) && try_deferring(b, each->index);
    }
    free(candidates.items);
}

void bt_fit_weight_gradients(bt_graph *g, const bt_usage *usage, const bool *movable, size_t margin,
                             bool *gemms)
{
    budgeting b = {g, usage, movable, calloc(g->types.count, sizeof *b.values),
                   .excess = calloc(g->nodes.count + 1, sizeof *b.excess)};
    b.failed = !b.values || !b.excess;
    if (!b.failed) {
        find_views(&b);
        find_saved(&b);
        free_saved(&b, margin);
        choose(&b, gemms);
    }
    if (b.failed)
        bt_graph_fail_allocation(g);
    free(b.values);
    free(b.excess);
    free(b.wanted.items);
}
