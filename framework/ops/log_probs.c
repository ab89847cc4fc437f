/* Each token's target logit and logsumexp, with a backward pass that recomputes the logits. */
#include <math.h>

#include "blutrain/objective.h"
#include "ops/head_chunks.h"

enum { BACKWARD_LOGSUMEXP = BT_HEAD_TARGETS + 1, BACKWARD_D_TARGET_LOGITS, BACKWARD_D_LOGSUMEXP };
enum { OUT_TARGET_LOGITS, OUT_LOGSUMEXP };
enum { OUT_D_HIDDEN, OUT_D_HEAD };
enum { SOFT_CAP = BT_HEAD_ATTRIBUTES };

static const char attributes[] = BT_HEAD_SHARD_ATTRIBUTES " soft_cap:real";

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
                                           bt_from_row(call->in[BACKWARD_D_LOGSUMEXP], first),
                                           bt_from_row(call->in[BACKWARD_D_TARGET_LOGITS], first)};
        args.forward.logsumexp = bt_from_row(call->in[BACKWARD_LOGSUMEXP], first);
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
        args.logsumexp = bt_from_row(call->out[OUT_LOGSUMEXP], first);
        args.target_logits = bt_from_row(call->out[OUT_TARGET_LOGITS], first);
        fault = call->kernels->gemm(&steps.logits, &steps.launch);
        if (!fault)
            fault = call->kernels->log_probs(&args, &steps.launch);
    }
    return fault;
}

/* With a sharded vocabulary, the whole logsumexp is the logsumexp of the shards' own. */
static void partition(bt_graph *g, const bt_mesh *mesh, bt_node node)
{
    const bt_value whole = node.out[OUT_LOGSUMEXP];
    if (node.attributes[BT_HEAD_PARTS].integer)
        node.out[OUT_LOGSUMEXP] = bt_value_create(g, *bt_type_of(g, whole));
    bt_graph_append(g, node);
    if (node.attributes[BT_HEAD_PARTS].integer)
        bt_head_finish(g, bt_head_joint_logsumexp(g, bt_head_gather(g, mesh, &node, OUT_LOGSUMEXP)),
                       whole);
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

static bt_token_scores scores_under_cap(bt_graph *g, bt_value hidden, bt_value head,
                                        bt_value targets, double cap)
{
    bt_node node = {&bt_op_log_probs, .in = {hidden, head, targets},
                    .attributes = {[SOFT_CAP] = {.real = cap}}};
    node = bt_emit(g, node);
    bt_value log_probs = bt_subtract(g, node.out[OUT_TARGET_LOGITS], node.out[OUT_LOGSUMEXP]);
    return (bt_token_scores){bt_where_labelled(g, targets, log_probs), node.out[OUT_LOGSUMEXP]};
}

bt_token_scores bt_log_probs(bt_graph *g, bt_value hidden, bt_value head, bt_value targets)
{
    return scores_under_cap(g, hidden, head, targets, bt_logit_cap_of(g, head));
}

/* Dividing a capped logit is the same as dividing the logit and the cap. */
bt_value bt_label_log_probs(bt_graph *g, bt_prediction model, double temperature)
{
    if (!(temperature > 0))
        return bt_graph_fail(g, "a temperature is above 0, not %g", temperature);
    bt_value hidden = temperature == 1 ? model.hidden : bt_times(g, model.hidden, 1 / temperature);
    return scores_under_cap(g, hidden, model.head, bt_batch_input(g, "labels"),
                            bt_logit_cap_of(g, model.head) / temperature)
        .log_probs;
}

void bt_cap_logits(bt_graph *g, double cap)
{
    if (!(cap >= 0) || isinf(cap))
        bt_graph_fail(g, "the logits' soft cap is a number of 0 or more, not %g", cap);
    g->logit_cap = cap;
}
