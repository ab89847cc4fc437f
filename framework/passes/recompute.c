/* Activation checkpointing: the backward pass recomputes forward values instead of saving them. It
 * is selective (`cheap` ops only) or full (whole blocks). */
#include <stdlib.h>

#include "codegen/region.h"
#include "graph/usage.h"
#include "ops/ops.h"
#include "passes/passes.h"
#include "passes/recompute_choice.h"

typedef struct {
    bool repeatable; /* the backward pass should recompute it */
    bt_value repeat; /* the recomputed value, once there is one */
    bt_value source; /* the one saved tensor of its size that it is computed from */
} candidate;

typedef struct {
    bt_graph *g;
    bt_node_list nodes;
    bt_usage *usage;
    candidate *candidates; /* by value */
    size_t values;         /* that there were before the pass */
    bt_phase phase;        /* of the recomputed nodes */
} recomputation;

/* Only work within a block is recomputed. A block's inputs are always saved, and the expert pass
 * has decided which of its exchanges are repeated. */
static void find_candidates(const recomputation *r, bt_recompute policy)
{
    BT_EACH(node, r->nodes) {
        if (node->origin.phase != BT_PHASE_FORWARD)
            continue;
        for (int i = 0; i < BT_INPUT_SLOTS; i++) {
            int32_t producer = r->usage[node->in[i]].producer;
            if (producer >= 0 && r->nodes.items[producer].origin.block != node->origin.block)
                r->candidates[node->in[i]].repeatable = false;
        }
        bool chosen = node->op->cheap ||
                      (policy == BT_RECOMPUTE_BLOCK && !node->origin.outside_recomputation);
        for (int i = 0; i < BT_MAX_OUTPUTS; i++)
            if (node->out[i] && chosen && node->origin.block != BT_NO_BLOCK)
                r->candidates[node->out[i]].repeatable = true;
    }
}

/* Finds the norms' outputs that only weight gradients read. Where those are of adapters, that is a
 * large tensor saved for a thin GEMM, beside the norm's input, which is saved anyway. */
static void find_adapter_inputs(const recomputation *r)
{
    BT_EACH(node, r->nodes) {
        if (node->origin.phase == BT_PHASE_FORWARD)
            r->candidates[node->out[0]].repeatable =
                node->op == &bt_op_norm && node->origin.block != BT_NO_BLOCK;
        else if (node->op != &bt_op_linear_weight_gradient)
            for (int i = 0; i < BT_INPUT_SLOTS; i++)
                r->candidates[node->in[i]].repeatable = false;
    }
}

/* Whether the node is a norm in a block, whose output the next node adds to the residual stream. */
static bool is_post_norm(const bt_node *node, bt_node_list nodes)
{
    return node->op == &bt_op_norm && node->origin.block != BT_NO_BLOCK &&
           node + 1 < nodes.items + nodes.count && node[1].op == &bt_op_add &&
           (node[1].in[0] == node->out[0] || node[1].in[1] == node->out[0]);
}

/* Finds the post-norms' sums within a block that only weight gradients read. One kernel makes such
 * a sum from the norm's input and the block's, which are saved anyway. */
static void find_post_norm_sums(const recomputation *r)
{
    BT_EACH(node, r->nodes) {
        const bool forward = node->origin.phase == BT_PHASE_FORWARD;
        for (int i = 0; i < BT_INPUT_SLOTS; i++) {
            const int32_t producer = r->usage[node->in[i]].producer;
            if (producer >= 0 && r->nodes.items[producer].op == &bt_op_add &&
                (forward ? r->nodes.items[producer].origin.block != node->origin.block
                         : node->op != &bt_op_linear_weight_gradient))
                r->candidates[node->in[i]].repeatable = false;
        }
        if (is_post_norm(node, r->nodes) && r->usage[node->out[0]].uses == 1)
            r->candidates[node->out[0]].repeatable = r->candidates[node[1].out[0]].repeatable =
                true;
    }
}

static bool follows_from_one(const recomputation *r, const bt_node *node, const bt_demand *demand)
{
    candidate *own = &r->candidates[node->out[0]];
    for (int i = 0; i < BT_INPUT_SLOTS; i++) {
        const candidate *input = &r->candidates[node->in[i]];
        bt_value source = input->repeatable ? input->source : node->in[i];
        if (!source || demand->spans[i] != BT_PER_ELEMENT)
            continue;
        if (own->source && own->source != source)
            return false;
        own->source = source;
    }
    return !own->source || bt_type_bytes(bt_type_of(r->g, own->source)) <=
                               bt_type_bytes(bt_type_of(r->g, node->out[0]));
}

/* Finds the values that only generated backward kernels read, and that those can recompute from a
 * saved tensor that is no larger. */
static void find_free_candidates(const recomputation *r)
{
    BT_EACH(node, r->nodes) {
        bt_demand demand = bt_demand_of(r->g, node);
        bool backward = node->origin.phase == BT_PHASE_BACKWARD;
        if (demand.elements && demand.result == BT_PER_ELEMENT && !backward)
            r->candidates[node->out[0]].repeatable = true;
        for (int i = 0; i < BT_INPUT_SLOTS && !(backward && demand.elements); i++) {
            int32_t producer = r->usage[node->in[i]].producer;
            if (producer >= 0 && r->nodes.items[producer].origin.phase != node->origin.phase)
                r->candidates[node->in[i]].repeatable = false;
        }
    }
    BT_EACH(node, r->nodes) {
        if (!r->candidates[node->out[0]].repeatable)
            continue;
        bt_demand demand = bt_demand_of(r->g, node);
        r->candidates[node->out[0]].repeatable = follows_from_one(r, node, &demand);
    }
}

static void read_repeats(const recomputation *r, bt_node *node);

static void repeat_producer(const recomputation *r, bt_value value)
{
    bt_node copy = r->nodes.items[r->usage[value].producer];
    copy.origin.phase = r->phase;
    read_repeats(r, &copy);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        if (!copy.out[i])
            continue;
        bt_value repeat = bt_value_create(r->g, *bt_type_of(r->g, copy.out[i]));
        r->candidates[copy.out[i]].repeat = repeat;
        copy.out[i] = repeat;
    }
    bt_graph_keep(r->g, &copy);
}

static void read_repeats(const recomputation *r, bt_node *node)
{
    for (int i = 0; i < BT_INPUT_SLOTS && !bt_graph_failed(r->g); i++) {
        if (node->in[i] >= r->values || !r->candidates[node->in[i]].repeatable)
            continue;
        const candidate *input = &r->candidates[node->in[i]];
        if (!input->repeat)
            repeat_producer(r, node->in[i]);
        node->in[i] = input->repeat;
    }
}

static recomputation start(bt_graph *g, bt_phase phase)
{
    recomputation r = {.g = g, .usage = bt_usage_find(g), .values = g->types.count, .phase = phase};
    r.candidates = calloc(g->types.count, sizeof *r.candidates);
    if (r.usage && r.candidates)
        r.nodes = bt_graph_take_nodes(g);
    else
        bt_graph_fail_allocation(g);
    return r;
}

/* Puts the nodes back, with the candidates recomputed in front of their readers. */
static void finish(const recomputation *r, bool whole_blocks)
{
    BT_EACH(node, r->nodes) {
        if (node->origin.phase == BT_PHASE_BACKWARD || node->origin.phase == r->phase)
            read_repeats(r, node);
        /* The all-gather of a block's gradient goes after the recomputation, which then hides it.
         */
        if (whole_blocks && node->op == &bt_op_all_gather &&
            node->origin.phase == BT_PHASE_BACKWARD && node + 1 < r->nodes.items + r->nodes.count)
            read_repeats(r, node + 1);
        bt_graph_keep(r->g, node);
    }
    bt_graph_recycle_nodes(r->g, r->nodes);
    free(r->usage);
    free(r->candidates);
}

void bt_recompute_forward(bt_graph *g, bt_recompute policy)
{
    bool has_adapters = false, has_post_norms = false;
    BT_EACH(io, g->ios)
        has_adapters |= io->adapter;
    /* In fp8 the weight gradient reads a quantised copy, which is half the size. */
    BT_EACH(node, g->nodes)
        has_post_norms |= g->precision != BT_PRECISION_FP8 && is_post_norm(node, g->nodes);
    if (policy == BT_RECOMPUTE_NONE && !has_adapters && !has_post_norms)
        return;
    const recomputation r = start(g, BT_PHASE_RECOMPUTE);
    if (policy != BT_RECOMPUTE_NONE)
        find_candidates(&r, policy);
    if (policy == BT_RECOMPUTE_NONE && has_adapters)
        find_adapter_inputs(&r);
    if (policy == BT_RECOMPUTE_NONE && has_post_norms)
        find_post_norm_sums(&r);
    finish(&r, policy == BT_RECOMPUTE_BLOCK);
    bt_prune(g);
}

void bt_recompute_share(bt_graph *g, const bt_mesh *mesh, double share)
{
    bool *chosen = bt_choose_recomputed(g, mesh, share);
    if (!chosen)
        return;
    const recomputation r = start(g, BT_PHASE_RECOMPUTE);
    for (size_t value = 0; r.candidates && value < r.values; value++)
        r.candidates[value].repeatable = chosen[value];
    finish(&r, false);
    free(chosen);
    bt_prune(g);
}

void bt_recompute_in_regions(bt_graph *g)
{
    const recomputation r = start(g, BT_PHASE_BACKWARD);
    find_free_candidates(&r);
    finish(&r, false);
}
