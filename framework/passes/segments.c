/* Divides a pipeline stage's program into segments: the forward pass, the backward pass and, for a
 * zero-bubble schedule, the weight gradients, which no other stage waits for. */
#include <stdlib.h>
#include <string.h>

#include "graph/usage.h"
#include "ops/experts.h"
#include "passes/parallel.h"

/* What is downstream of a value. */
enum { FEEDS_OTHERS = 1, FEEDS_GEMM = 2, FEEDS_URGENT = 4 };

static unsigned downstream_of(const bt_node *node, const uint8_t *values)
{
    unsigned flags = 0;
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        flags |= node->out[i] ? values[node->out[i]] : 0;
    return flags;
}

/* What is put off depends on the tensors' sizes. Ranks that differ in those would disagree on a
 * collective's segment, and deadlock. */
static bool must_stay(const bt_graph *g, const bt_node *node)
{
    return g->has_unequal_shards && node->op->communicates;
}

/* A weight gradient's GEMM feeds only gradients, and no further GEMM. */
static void find_gemms(const bt_graph *g, bool for_last_segment, uint8_t *values, bool *found)
{
    BT_EACH(io, g->ios)
        values[io->out] |= io->kind == BT_IO_GRADIENT ? 0 : FEEDS_OTHERS;
    for (size_t index = g->nodes.count; index-- > 0;) {
        const bt_node *node = &g->nodes.items[index];
        const unsigned below = downstream_of(node, values) |
                               (for_last_segment && must_stay(g, node) ? FEEDS_URGENT : 0);
        found[index] = node->op->flops && node->origin.phase == BT_PHASE_BACKWARD && !below;
        for (int i = 0; i < BT_INPUT_SLOTS; i++)
            values[node->in[i]] |=
                below | (node->op->flops && i < BT_MAX_OPERANDS ? FEEDS_GEMM : 0);
    }
}

static void add_consumers(const bt_graph *g, const bt_usage *usage, bool *found)
{
    for (size_t index = 0; index < g->nodes.count; index++)
        for (int i = 0; i < BT_INPUT_SLOTS && !found[index]; i++) {
            const bt_value value = g->nodes.items[index].in[i];
            found[index] = value && usage[value].producer >= 0 && found[usage[value].producer];
        }
}

bool *bt_find_weight_gradients(bt_graph *g)
{
    bt_usage *usage = bt_usage_find(g);
    uint8_t *values = calloc(g->types.count, 1);
    bool *found = usage && values ? calloc(g->nodes.count + 1, sizeof *found) : NULL;
    if (found) {
        find_gemms(g, false, values, found);
        add_consumers(g, usage, found);
    } else {
        bt_graph_fail_allocation(g);
    }
    free(usage);
    free(values);
    return found;
}

/* Recomputation that serves only the weight gradients moves along with them. */
static void add_recomputation(bt_graph *g, bool *late)
{
    uint8_t *values = calloc(g->types.count, 1);
    if (!values) {
        bt_graph_fail_allocation(g);
        return;
    }
    BT_EACH(io, g->ios)
        values[io->out] |= io->kind == BT_IO_BOUNDARY ? FEEDS_URGENT : 0;
    for (size_t index = g->nodes.count; index-- > 0;) {
        const bt_node *node = &g->nodes.items[index];
        late[index] |= node->origin.phase == BT_PHASE_RECOMPUTE && !downstream_of(node, values) &&
                       !must_stay(g, node);
        for (int i = 0; i < BT_INPUT_SLOTS && !late[index]; i++)
            values[node->in[i]] = FEEDS_URGENT;
    }
    free(values);
}

/* Returns a flag for each node that runs in the last segment. */
static bool *choose_late_nodes(bt_graph *g, const bt_usage *usage, size_t stash_margin)
{
    bool *late = calloc(g->nodes.count + 1, sizeof *late);
    bool *movable = calloc(g->nodes.count + 1, sizeof *movable);
    uint8_t *values = calloc(g->types.count, 1);
    if (movable && late && values) {
        find_gemms(g, true, values, late);
        memcpy(movable, late, g->nodes.count * sizeof *late);
        add_consumers(g, usage, movable);
        add_recomputation(g, movable);
        for (size_t index = 0; index < g->nodes.count; index++)
            movable[index] &= g->nodes.items[index].origin.phase == BT_PHASE_RECOMPUTE;
        bt_fit_weight_gradients(g, usage, movable, stash_margin, late);
        add_consumers(g, usage, late);
        add_recomputation(g, late);
    } else {
        bt_graph_fail_allocation(g);
    }
    free(movable);
    free(values);
    return late;
}

/* All micro-batches share a stage's boundary tensors, so what a later segment reads is a copy. */
static void copy_boundary(bt_graph *g, bt_boundary boundary, bt_segment_id segment)
{
    bt_graph_io *io = bt_graph_io_find(g, bt_boundary_name(boundary), BT_IO_BOUNDARY);
    if (!io)
        return;
    bt_value *outside = io->in ? &io->in : &io->out;
    const bt_value inside = *outside;
    *outside = bt_value_create(g, *bt_type_of(g, inside));
    bt_node copy = bt_copy_node(g, io->in ? *outside : inside, io->in ? inside : *outside);
    copy.schedule.segment = (uint8_t)segment;
    bt_graph_append(g, copy);
}

static bool is_read_within(const bt_graph *g, bt_boundary boundary, const bt_usage *usage)
{
    const bt_graph_io *io = bt_graph_io_find(g, bt_boundary_name(boundary), BT_IO_BOUNDARY);
    const bt_op *maker = io ? g->nodes.items[usage[io->out].producer].op : NULL;
    return io && (usage[io->out].uses > 1 || maker == &bt_op_join);
}

static void arrange(bt_graph *g, const bool *late, const bt_usage *usage, bt_segment_id last)
{
    const bool copies_out[] = {is_read_within(g, BT_ACTIVATION_OUT, usage),
                               is_read_within(g, BT_GRADIENT_OUT, usage)};
    bt_node_list nodes = bt_graph_take_nodes(g);
    for (bt_segment_id segment = 0; segment <= last; segment++) {
        const bool is_forward = segment == BT_SEGMENT_FORWARD;
        if (segment < last)
            copy_boundary(g, is_forward ? BT_ACTIVATION_IN : BT_GRADIENT_IN, segment);
        BT_EACH(node, nodes) {
            node->schedule.segment = node->origin.phase == BT_PHASE_FORWARD ? BT_SEGMENT_FORWARD
                                     : late && late[node - nodes.items] ? BT_SEGMENT_WEIGHT_GRADIENT
                                                                        : BT_SEGMENT_BACKWARD;
            if (node->schedule.segment == segment)
                bt_graph_keep(g, node);
        }
        if (segment < last && copies_out[segment])
            copy_boundary(g, is_forward ? BT_ACTIVATION_OUT : BT_GRADIENT_OUT, segment);
    }
    bt_graph_recycle_nodes(g, nodes);
    bt_graph_io_reindex(g);
}

/* The first weight gradient, which finds no room to be put off, reads the incoming gradient where
 * it arrived. The copy of that can then take the place of the activation that it frees. */
static void copy_after_first_gemm(bt_graph *g)
{
    const bt_graph_io *io = bt_graph_io_find(g, bt_boundary_name(BT_GRADIENT_IN), BT_IO_BOUNDARY);
    for (size_t index = 1; io && index < g->nodes.count; index++) {
        bt_node *copy = &g->nodes.items[index - 1], gemm = copy[1];
        if (copy->in[0] != io->in || gemm.op != &bt_op_linear_weight_gradient ||
            gemm.schedule.segment != copy->schedule.segment)
            continue;
        for (int i = 0; i < BT_MAX_OPERANDS; i++)
            gemm.in[i] = gemm.in[i] == copy->out[0] ? io->in : gemm.in[i];
        copy[1] = *copy;
        *copy = gemm;
        return;
    }
}

void bt_split_expert_gradients(bt_graph *g)
{
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes)
        if (node->op == &bt_op_experts_backward)
            bt_experts_split_up_gradient(g, *node);
        else
            bt_graph_keep(g, node);
    bt_graph_recycle_nodes(g, nodes);
}

static bool touches(const bt_node *node, const bt_graph_io *io)
{
    bool found = false;
    for (int i = 0; io->in && i < BT_INPUT_SLOTS; i++)
        found |= node->in[i] == io->in;
    for (int i = 0; io->out && i < BT_MAX_OUTPUTS; i++)
        found |= node->out[i] == io->out;
    return found;
}

void bt_finish_head_in_forward(bt_graph *g)
{
    const bt_graph_io *sent =
        bt_graph_io_find(g, bt_boundary_name(BT_GRADIENT_OUT), BT_IO_BOUNDARY);
    bt_usage *usage = bt_usage_find(g);
    BT_EACH(node, g->nodes) {
        bool moves = usage && node->origin.block == BT_NO_BLOCK && !(sent && touches(node, sent));
        for (int i = 0; i < BT_INPUT_SLOTS && moves; i++) {
            const int32_t producer = node->in[i] ? usage[node->in[i]].producer : -1;
            moves = producer < 0 || g->nodes.items[producer].origin.phase == BT_PHASE_FORWARD;
        }
        if (moves)
            node->origin.phase = BT_PHASE_FORWARD;
    }
    free(usage);
}

void bt_split_segments(bt_graph *g, bool defers_weight_gradients, size_t stash_margin)
{
    bt_usage *usage = bt_usage_find(g);
    bool *late =
        usage && defers_weight_gradients ? choose_late_nodes(g, usage, stash_margin) : NULL;
    if (usage)
        arrange(g, late, usage, late ? BT_SEGMENT_WEIGHT_GRADIENT : BT_SEGMENT_BACKWARD);
    if (late)
        copy_after_first_gemm(g);
    free(usage);
    free(late);
}

void bt_verify_segments(bt_graph *g)
{
    for (size_t index = 1; index < g->nodes.count; index++)
        if (g->nodes.items[index].schedule.segment < g->nodes.items[index - 1].schedule.segment)
            bt_graph_fail(g, "node %zu (%s) runs before its segment", index - 1,
                          g->nodes.items[index - 1].op->name);
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++) {
        const bt_graph_io *io = bt_graph_io_find(g, bt_boundary_name(boundary), BT_IO_BOUNDARY);
        const bt_segment_id segment =
            boundary < BT_GRADIENT_IN ? BT_SEGMENT_FORWARD : BT_SEGMENT_BACKWARD;
        BT_EACH(node, g->nodes)
            if (io && node->schedule.segment != segment && touches(node, io))
                bt_graph_fail(g, "node %td (%s) uses %s in another segment than its transfer's",
                              node - g->nodes.items, node->op->name, io->name.text);
    }
}
