/* Epilogue fusion. Each pattern fuses a node into the producer of one of its operands, which saves
 * a pass over memory. The fused node stays where that producer was. */
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "graph/usage.h"
#include "ops/fusions.h"
#include "passes/passes.h"

typedef struct {
    bt_graph *g;
    bt_node_list nodes;
    bt_usage *usage;
} fusion;

static bt_node *producer_of(const fusion *f, bt_value value)
{
    int32_t index = f->usage[value].producer;
    return index == BT_BEFORE_GRAPH ? NULL : &f->nodes.items[index];
}

/* The producer of `value`, if nothing else reads the value and `other` is ready before it. */
static bt_node *absorbing_producer(const fusion *f, bt_value value, bt_value other)
{
    bool can_absorb =
        f->usage[value].uses == 1 && f->usage[other].producer < f->usage[value].producer;
    return can_absorb ? producer_of(f, value) : NULL;
}

static void give_output(const fusion *f, bt_node *producer, int output, bt_value value)
{
    producer->out[output] = value;
    f->usage[value].producer = (int32_t)(producer - f->nodes.items);
    f->usage[value].output = output;
}

/* Fuses a residual connection, or the addition of a gradient to its accumulator. */
static bool fuse_addition(const fusion *f, const bt_node *node)
{
    for (int side = 0; node->op == &bt_op_add && side < 2; side++) {
        bt_value value = node->in[side], residual = node->in[1 - side];
        bt_node *producer = absorbing_producer(f, value, residual);
        int output = f->usage[value].output;
        if (!producer || !(producer->op->accumulates & BT_BIT(output)) ||
            producer->in[BT_RESIDUAL(output)])
            continue;
        producer->in[BT_RESIDUAL(output)] = residual;
        give_output(f, producer, output, node->out[0]);
        return true;
    }
    return false;
}

enum { LOW_RANK_MAX = 256 };

/* Gives a GEMM that has a low-rank term the signature that goes with its op. */
static void sign_low_rank(bt_node *node)
{
    static const struct {
        const bt_op *op;
        const char *operands, *factor, *outputs;
    } forms[] = {
        {&bt_op_linear, "MK, NK, N:f32?", "Nr", "MN"},
        {&bt_op_linear_activation, "MK, NK, N:f32?", "Nr", "MN, MN"},
        {&bt_op_linear_gated, "MK, N2K, N2:f32?", "N2r", "MN2, MN"},
        {&bt_op_linear_input_gradient, "MN, NK, MK?", "rK", "MK"},
        {&bt_op_linear_activation_backward, "MN, NK, MK", "rK", "MK"},
        {&bt_op_linear_gated_backward, "MN, NK, MK2", "rK", "MK2"},
    };
    for (size_t i = 0; i < BT_COUNT(forms); i++)
        if (node->op == forms[i].op && node->in[BT_LINEAR_LOW_RANK])
            snprintf(node->form.signature, sizeof node->form.signature,
                     "%s, :f32?, :f32?, Mr, %s -> %s", forms[i].operands, forms[i].factor,
                     forms[i].outputs);
}

static bool is_plain(const bt_node *node, const bt_op *op)
{
    return node && node->op == op && !node->in[BT_RESIDUAL(0)];
}

/* The activation must take its pairs from the layer's outputs, not from its rows. */
static bool has_output_dims(const bt_node *linear)
{
    return bt_node_extent(linear, 'N') > 1;
}

static bool fuse_activation(const fusion *f, const bt_node *node)
{
    if (node->op != &bt_op_activation && node->op != &bt_op_gated)
        return false;
    bt_node *linear = producer_of(f, node->in[0]);
    /* Fusing a recomputed activation into the forward GEMM would save its output after all. */
    if (!is_plain(linear, &bt_op_linear) || linear->origin.phase != node->origin.phase ||
        !has_output_dims(linear))
        return false;
    linear->op = node->op == &bt_op_gated ? &bt_op_linear_gated : &bt_op_linear_activation;
    linear->attributes[BT_LINEAR_FUNCTION] = node->attributes[0];
    give_output(f, linear, 1, node->out[0]);
    return true;
}

static bool fuse_activation_backward(const fusion *f, const bt_node *node)
{
    if (node->op != &bt_op_activation_backward && node->op != &bt_op_gated_backward)
        return false;
    bt_value dy = node->in[0], saved = node->in[1];
    bt_node *gemm = absorbing_producer(f, dy, saved);
    if (!is_plain(gemm, &bt_op_linear_input_gradient))
        return false;
    gemm->op = node->op == &bt_op_gated_backward ? &bt_op_linear_gated_backward
                                                 : &bt_op_linear_activation_backward;
    gemm->in[BT_LINEAR_SAVED] = saved;
    gemm->attributes[BT_LINEAR_FUNCTION] = node->attributes[0];
    give_output(f, gemm, 0, node->out[0]);
    return true;
}

static bool is_bare_gemm(const fusion *f, bt_value value)
{
    const bt_node *node = producer_of(f, value);
    return (is_plain(node, &bt_op_linear) || is_plain(node, &bt_op_linear_input_gradient)) &&
           node->shared_dtype == BT_BF16 && !node->in[BT_LINEAR_LOW_RANK] &&
           f->usage[value].uses == 1;
}

static int64_t depth_of(const bt_node *gemm)
{
    return bt_node_extent(gemm, gemm->op == &bt_op_linear ? 'K' : 'N');
}

static int64_t row_dims(const fusion *f, const bt_node *gemm)
{
    return bt_shape_of(f->g, gemm->in[BT_LINEAR_X]).rank -
           gemm->attributes[BT_LINEAR_CONTRACTED].integer;
}

/* Fuses LoRA's GEMM into the base layer's. Unlike the other patterns, it leaves the fused node
 * where the later of the two GEMMs was. */
static bool fuse_low_rank(const fusion *f, const bt_node *node)
{
    if (node->op != &bt_op_add || !is_bare_gemm(f, node->in[0]) || !is_bare_gemm(f, node->in[1]))
        return false;
    bt_node *a = producer_of(f, node->in[0]), *b = producer_of(f, node->in[1]);
    const bt_node *low = depth_of(a) < depth_of(b) ? a : b;
    bt_node joined = *(low == a ? b : a);
    if (a->op != b->op || a->origin.phase != b->origin.phase || depth_of(low) > LOW_RANK_MAX ||
        low->attributes[BT_LINEAR_CONTRACTED].integer != 1 || low->in[BT_LINEAR_BIAS] ||
        row_dims(f, a) != row_dims(f, b))
        return false;
    joined.in[BT_LINEAR_LOW_RANK] = low->in[BT_LINEAR_X];
    joined.in[BT_LINEAR_LOW_RANK + 1] = low->in[BT_LINEAR_WEIGHT];
    BT_MIN(a, b)->op = NULL;
    *BT_MAX(a, b) = joined;
    give_output(f, BT_MAX(a, b), 0, node->out[0]);
    return true;
}

static bool fuse_epilogue(const fusion *f, const bt_node *node)
{
    return fuse_addition(f, node) || fuse_activation(f, node) || fuse_activation_backward(f, node);
}

/* RoPE and quantisation join the kernel that makes their input. A norm's backward pass, whose dx
 * has other readers, only takes the amax. */
static bool fuse_reader(const fusion *f, const bt_node *node)
{
    bt_node *producer = producer_of(f, node->in[0]);
    const bool alone = f->usage[node->in[0]].uses == 1;
    if (!producer || producer->origin.phase != node->origin.phase)
        return false;
    if (node->op == &bt_op_quantize) {
        if (!node->in[1] && f->usage[node->in[0]].output == 0)
            f->nodes.items[node - f->nodes.items].in[1] =
                bt_norm_backward_give_amax(f->g, producer);
        return alone &&
               (bt_linear_take_quantize(producer, node) || bt_norm_take_quantize(producer, node));
    }
    if (node->op != &bt_op_qk_norm_rope && (node->op != &bt_op_rope || !alone))
        return false;
    for (int i = 1; i < BT_MAX_OPERANDS; i++)
        if (node->in[i] && f->usage[node->in[i]].producer >= producer - f->nodes.items)
            return false;
    return bt_linear_take_rope(f->g, producer, node) || bt_attention_take_rope(producer, node);
}

static bool share_slopes(const fusion *f, const bt_node *node)
{
    const bt_value saved = node->in[BT_LINEAR_SAVED];
    if (node->op == &bt_op_linear_gated_backward && f->usage[saved].uses == 1 &&
        producer_of(f, saved))
        bt_linear_share_slopes(producer_of(f, saved), &f->nodes.items[node - f->nodes.items]);
    return false;
}

/* Autodiff leaves a layer's weight gradient in front of its input gradient. Only what makes the
 * weight anew, by recomputation or a gather, comes between. */
static bool join_gradients(const fusion *f, const bt_node *node)
{
    if (node->op != &bt_op_linear_weight_gradient)
        return false;
    const int32_t first_use = f->usage[node->out[0]].first_use;
    const bt_node *end = f->nodes.items + (first_use ? (size_t)first_use : f->nodes.count);
    bt_node *next = &f->nodes.items[node - f->nodes.items + 1];
    while (next < end && !next->op->flops)
        next++;
    return next < end && next->out[0] &&
           bt_type_equal(bt_type_of(f->g, node->in[0]), bt_type_of(f->g, next->out[0])) &&
           bt_linear_join_gradients(node, next);
}

/* A slice that is only concatenated is copied once, as MLA's keys and their gradients are. The
 * tensor that was cut then lives until the concatenation, so the two must be of one block. */
static bool fuse_slices(const fusion *f, const bt_node *node)
{
    if (node->op != &bt_op_concatenate)
        return false;
    bt_node *reader = &f->nodes.items[node - f->nodes.items];
    for (int part = 0; part < 2; part++) {
        const bt_value slice = node->in[part];
        bt_node *cut = producer_of(f, slice);
        if (!cut || f->usage[slice].uses > 1 || cut->origin.phase != node->origin.phase ||
            cut->origin.blocks_begun != node->origin.blocks_begun ||
            !bt_concatenate_take_cut(reader, part, cut))
            continue;
        cut->out[f->usage[slice].output] = BT_NONE;
        if (!cut->out[0] && !cut->out[1])
            cut->op = NULL;
    }
    return false;
}

static uint64_t hash_of(const bt_node *node)
{
    return XXH3_64bits(node, sizeof *node);
}

/* Checking a node against its signature takes longer than the patterns do, so only those that a
 * pattern has changed are checked again. */
static void apply(bt_graph *g, bool (*pattern)(const fusion *f, const bt_node *node))
{
    fusion f = {g, .usage = bt_usage_find(g)};
    uint64_t *before = calloc(g->nodes.count + 1, sizeof *before);
    if (f.usage && before)
        f.nodes = bt_graph_take_nodes(g);
    else
        bt_graph_fail_allocation(g);
    BT_EACH(node, f.nodes)
        before[node - f.nodes.items] = hash_of(node);
    BT_EACH(node, f.nodes)
        if (pattern(&f, node))
            node->op = NULL;
    BT_EACH(node, f.nodes) {
        sign_low_rank(node);
        if (hash_of(node) == before[node - f.nodes.items])
            bt_graph_keep(g, node);
        else if (node->op)
            bt_graph_append(g, *node);
    }
    bt_graph_recycle_nodes(g, f.nodes);
    free(f.usage);
    free(before);
}

void bt_fuse(bt_graph *g, bool additions_only)
{
    apply(g, additions_only ? fuse_addition : fuse_epilogue);
}

void bt_fuse_readers(bt_graph *g)
{
    apply(g, share_slopes);
    apply(g, join_gradients);
    apply(g, fuse_reader);
    apply(g, fuse_slices);
}

void bt_fuse_low_rank(bt_graph *g)
{
    apply(g, fuse_low_rank);
}
