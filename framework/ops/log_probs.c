/* Each token's target logit and logsumexp, with a backward pass that recomputes the logits. */
#include <math.h>

#include "ops/collective.h"
#include "ops/head_chunks.h"

enum { BACKWARD_LOGSUMEXP = BT_HEAD_TARGETS + 1, BACKWARD_D_TARGET_LOGITS, BACKWARD_D_LOGSUMEXP };
enum { OUT_TARGET_LOGITS, OUT_LOGSUMEXP };
enum { OUT_D_HIDDEN, OUT_D_HEAD };
enum { SOFT_CAP = BT_HEAD_ATTRIBUTES };

static const char attributes[] = BT_HEAD_SHARD_ATTRIBUTES " soft_cap:real";

static float *from_row(void *vector, int64_t first)
{
    return vector ? (float *)vector + first : NULL;
}

static bt_head_loss_args chunk_at(const bt_call *call, int64_t first)
{
    return call->node->op == &bt_op_log_probs
               ? bt_head_chunk(call, first, NULL, BT_NO_OUTPUT)
               : bt_head_chunk(call, first, call->out[OUT_D_HIDDEN], OUT_D_HEAD);
}

static bt_log_probs_args scores_of(const bt_call *call, const bt_head_steps *steps)
{
    return (bt_log_probs_args){
        .type = call->type,
        .rows = steps->entropy.rows,
        .classes = steps->entropy.classes,
        .stride = steps->entropy.stride,
        .first = call->node->attributes[BT_HEAD_FIRST_CLASS].integer,
        .soft_cap = (float)call->node->attributes[SOFT_CAP].real,
        .logits = steps->entropy.logits,
        .targets = steps->entropy.targets,
    };
}

static size_t workspace(const bt_call *call)
{
    bt_head_loss_args largest = chunk_at(call, 0);
    return bt_head_loss_workspace(&largest, call->target);
}

static bt_fault run_backward(const bt_call *call)
{
    bt_fault fault = NULL;
    for (int64_t first = 0; first < bt_size(call, 'A') && !fault;
         first += bt_head_chunk_rows(call)) {
        bt_head_loss_args chunk = chunk_at(call, first);
        bt_head_steps steps = bt_head_steps_of(&chunk, &call->launch, call->target);
        bt_log_probs_backward_args args = {scores_of(call, &steps),
                                           from_row(call->in[BACKWARD_D_LOGSUMEXP], first),
                                           from_row(call->in[BACKWARD_D_TARGET_LOGITS], first)};
        args.forward.logsumexp = from_row(call->in[BACKWARD_LOGSUMEXP], first);
        fault = call->kernels->gemm(&steps.logits, &steps.launch);
        if (!fault)
            fault = call->kernels->log_probs_backward(&args, &steps.launch);
        if (!fault && chunk.d_hidden)
            fault = call->kernels->gemm(&steps.d_hidden, &steps.launch);
        if (!fault && chunk.d_head)
            fault = call->kernels->gemm(&steps.d_head, &steps.launch);
    }
    return fault;
}

static double forward_flops(const bt_node *node)
{
    return 2 * bt_node_volume(node, "Adv");
}

static double backward_flops(const bt_node *node)
{
    int gemms = 1 + (node->out[OUT_D_HIDDEN] != BT_NONE) + (node->out[OUT_D_HEAD] != BT_NONE);
    return gemms * forward_flops(node);
}

const bt_op bt_op_log_probs_backward = {
    .name = "log_probs_backward",
    .signature = "Ad, vd, A:i32, A:f32, A:f32?, A:f32? -> Ad?, vd:f32?",
    .attributes = attributes,
    .accumulates = BT_BIT(OUT_D_HEAD),
    .unsplit = "d",
    .take_shard = bt_head_take_shard,
    .run = run_backward,
    .workspace = workspace,
    .flops = backward_flops,
};

static bt_fault run_forward(const bt_call *call)
{
    bt_fault fault = NULL;
    for (int64_t first = 0; first < bt_size(call, 'A') && !fault;
         first += bt_head_chunk_rows(call)) {
        bt_head_loss_args chunk = chunk_at(call, first);
        bt_head_steps steps = bt_head_steps_of(&chunk, &call->launch, call->target);
        bt_log_probs_args args = scores_of(call, &steps);
        args.logsumexp = from_row(call->out[OUT_LOGSUMEXP], first);
        args.target_logits = from_row(call->out[OUT_TARGET_LOGITS], first);
        fault = call->kernels->gemm(&steps.logits, &steps.launch);
        if (!fault)
            fault = call->kernels->log_probs(&args, &steps.launch);
    }
    return fault;
}

/* With a sharded vocabulary, the whole logsumexp is the logsumexp of the shards' own. */
static void partition(bt_graph *g, const bt_mesh *mesh, bt_node node)
{
    const int64_t parts = node.attributes[BT_HEAD_PARTS].integer;
    const bt_value whole = node.out[OUT_LOGSUMEXP];
    const bt_type type = *bt_type_of(g, whole);
    if (parts)
        node.out[OUT_LOGSUMEXP] = bt_value_create(g, type);
    bt_graph_append(g, node);
    if (!parts)
        return;
    const bt_dim rows = {bt_shape_elements(&type.shape), BT_ROLE_NONE};
    const bt_collective gather = {&bt_op_all_gather, (bt_axis)node.attributes[BT_HEAD_AXIS].integer,
                                  BT_NO_DIM, 0};
    bt_value own = bt_reshape(g, node.out[OUT_LOGSUMEXP], BT_DIMS({1, BT_ROLE_NONE}, rows));
    bt_value all = bt_communicate(g, mesh, gather, own, BT_DIMS({parts, BT_ROLE_NONE}, rows));
    bt_value largest = bt_max(g, all, 0, true);
    bt_value sum = bt_sum(g, bt_exp(g, bt_subtract(g, all, largest)), 0, true);
    if (bt_reshape(g, bt_add(g, largest, bt_log_e(g, sum)), type.shape))
        g->nodes.items[g->nodes.count - 1].out[0] = whole;
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.op = &bt_op_log_probs_backward;
    backward.in[BACKWARD_LOGSUMEXP] = node->out[OUT_LOGSUMEXP];
    backward.in[BACKWARD_D_TARGET_LOGITS] = d_out[OUT_TARGET_LOGITS];
    backward.in[BACKWARD_D_LOGSUMEXP] = d_out[OUT_LOGSUMEXP];
    backward = bt_emit(g, backward);
    d_in[BT_HEAD_HIDDEN] = backward.out[OUT_D_HIDDEN];
    d_in[BT_HEAD_WEIGHT] = backward.out[OUT_D_HEAD];
}

const bt_op bt_op_log_probs = {
    .name = "log_probs",
    .signature = "Ad, vd, A:i32 -> A:f32, A:f32",
    .attributes = attributes,
    .unsplit = "d",
    .combined = BT_BIT(OUT_LOGSUMEXP),
    .take_shard = bt_head_take_shard,
    .partition = partition,
    .gradient = gradient,
    .run = run_forward,
    .workspace = workspace,
    .flops = forward_flops,
};

bt_token_scores bt_log_probs(bt_graph *g, bt_value hidden, bt_value head, bt_value targets)
{
    bt_node node = {&bt_op_log_probs, .in = {hidden, head, targets},
                    .attributes = {[SOFT_CAP] = {.real = g->logit_cap}}};
    node = bt_emit(g, node);
    bt_value log_probs = bt_subtract(g, node.out[OUT_TARGET_LOGITS], node.out[OUT_LOGSUMEXP]);
    return (bt_token_scores){bt_where_labelled(g, targets, log_probs), node.out[OUT_LOGSUMEXP]};
}

void bt_cap_logits(bt_graph *g, double cap)
{
    if (!(cap >= 0) || isinf(cap))
        bt_graph_fail(g, "the logits' soft cap is a number of 0 or more, not %g", cap);
    g->logit_cap = cap;
}
