/* Each token's target logit and logsumexp, with a backward pass that recomputes the logits, unless
 * bt_keep_logits has had them kept. */
#include <math.h>
#include <string.h>

#include "blutrain/objective.h"
#include "ops/labelled_rows.h"

enum {
    BACKWARD_LOGSUMEXP = BT_HEAD_TARGETS + 1,
    BACKWARD_D_TARGET_LOGITS,
    BACKWARD_D_LOGSUMEXP,
    BACKWARD_LOGITS,
};
enum { OUT_TARGET_LOGITS, OUT_LOGSUMEXP, OUT_LOGITS };
enum { OUT_D_HIDDEN, OUT_D_HEAD };
enum { SOFT_CAP = BT_HEAD_ATTRIBUTES, ONLY_LABELLED };

static const char attributes[] = BT_HEAD_SHARD_ATTRIBUTES " soft_cap:real only_labelled:integer";

static bt_labelled_rows rows_of(const bt_call *call)
{
    if (!call->node->attributes[ONLY_LABELLED].integer)
        return bt_labelled_rows_of(call, 0, 0);
    if (call->node->op == &bt_op_log_probs)
        return bt_labelled_rows_of(call, BT_BIT(BT_HEAD_HIDDEN),
                                   BT_BIT(OUT_TARGET_LOGITS) | BT_BIT(OUT_LOGSUMEXP));
    return bt_labelled_rows_of(call,
                               BT_BIT(BT_HEAD_HIDDEN) | BT_BIT(BACKWARD_LOGSUMEXP) |
                                   BT_BIT(BACKWARD_D_TARGET_LOGITS) | BT_BIT(BACKWARD_D_LOGSUMEXP),
                               BT_BIT(OUT_D_HIDDEN));
}

static bt_head_loss_args chunk_at(const bt_call *call, int64_t first)
{
    return call->node->op == &bt_op_log_probs
               ? bt_head_chunk(call, first, NULL, BT_NO_OUTPUT)
               : bt_head_chunk(call, first, call->out[OUT_D_HIDDEN], OUT_D_HEAD);
}

/* `kept` is the logits of all rows, or NULL for the chunk's own in the workspace. */
static bt_log_probs_args scores_of(const bt_labelled_rows *rows, const bt_head_steps *steps,
                                   int64_t first, char *kept)
{
    const bt_call *call = &rows->call;
    return (bt_log_probs_args){
        .type = call->type,
        .rows = steps->entropy.rows,
        .classes = steps->entropy.classes,
        .stride = steps->entropy.stride,
        .first = call->node->attributes[BT_HEAD_FIRST_CLASS].integer,
        .soft_cap = (float)call->node->attributes[SOFT_CAP].real,
        .logits = kept ? kept + first * steps->entropy.stride * (int64_t)bt_real_bytes(call->type)
                       : steps->entropy.logits,
        .targets = steps->entropy.targets,
        .used_rows = bt_labelled_rows_used(rows, first),
    };
}

static size_t workspace(const bt_call *call)
{
    bt_head_loss_args largest = chunk_at(call, 0);
    return rows_of(call).workspace.taken + bt_head_loss_workspace(&largest, call->target);
}

static bt_fault score_chunk(const bt_labelled_rows *rows, int64_t first)
{
    const bt_call *call = &rows->call;
    const bt_head_loss_args chunk = chunk_at(call, first);
    bt_head_steps steps = bt_head_steps_of(&chunk, &call->launch, call->target);
    bt_log_probs_args args = scores_of(rows, &steps, first, call->out[OUT_LOGITS]);
    args.logsumexp = bt_from_row(call->out[OUT_LOGSUMEXP], first);
    args.target_logits = bt_from_row(call->out[OUT_TARGET_LOGITS], first);
    steps.logits.out = args.logits;
    const bt_fault fault = bt_labelled_rows_gemm(rows, first, &steps.logits, false, &steps.launch);
    return fault ? fault : call->kernels->log_probs(&args, &steps.launch);
}

static bt_fault differentiate_chunk(const bt_labelled_rows *rows, int64_t first)
{
    const bt_call *call = &rows->call;
    const bt_head_loss_args chunk = chunk_at(call, first);
    const bt_head_steps steps = bt_head_steps_of(&chunk, &call->launch, call->target);
    bt_log_probs_backward_args args = {scores_of(rows, &steps, first, call->in[BACKWARD_LOGITS]),
                                       bt_from_row(call->in[BACKWARD_D_LOGSUMEXP], first),
                                       bt_from_row(call->in[BACKWARD_D_TARGET_LOGITS], first),
                                       steps.entropy.logits};
    args.forward.logsumexp = bt_from_row(call->in[BACKWARD_LOGSUMEXP], first);
    bt_fault fault = NULL;
    if (!call->in[BACKWARD_LOGITS])
        fault = bt_labelled_rows_gemm(rows, first, &steps.logits, false, &steps.launch);
    if (!fault)
        fault = call->kernels->log_probs_backward(&args, &steps.launch);
    if (!fault && chunk.d_hidden)
        fault = bt_labelled_rows_gemm(rows, first, &steps.d_hidden, false, &steps.launch);
    if (!fault && chunk.d_head)
        fault = bt_labelled_rows_gemm(rows, first, &steps.d_head, true, &steps.launch);
    return fault;
}

static bt_fault run(const bt_call *call)
{
    const bt_labelled_rows rows = rows_of(call);
    bt_fault fault = bt_labelled_rows_gather(&rows, call);
    for (int64_t first = 0; first < bt_size(call, 'A') && !fault; first += bt_head_chunk_rows(call))
        fault =
            (call->node->op == &bt_op_log_probs ? score_chunk : differentiate_chunk)(&rows, first);
    return fault ? fault : bt_labelled_rows_scatter(&rows, call);
}

static double forward_flops(const bt_node *node)
{
    return 2 * bt_node_volume(node, "Adv");
}

static double backward_flops(const bt_node *node)
{
    int gemms = !node->in[BACKWARD_LOGITS] + (node->out[OUT_D_HIDDEN] != BT_NONE) +
                (node->out[OUT_D_HEAD] != BT_NONE);
    return gemms * forward_flops(node);
}

const bt_op bt_op_log_probs_backward = {
    .name = "log_probs_backward",
    .signature = "Ad, vd, A:i32, A:f32, A:f32?, A:f32? -> Ad?, vd:f32?",
    .attributes = attributes,
    .accumulates = BT_BIT(OUT_D_HEAD),
    .unsplit = "d",
    .take_shard = bt_head_take_shard,
    .run = run,
    .workspace = workspace,
    .flops = backward_flops,
};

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
    .run = run,
    .workspace = workspace,
    .flops = forward_flops,
};

static bool differentiates(const bt_node *backward, const bt_node *forward)
{
    return forward->op == &bt_op_log_probs && !forward->out[OUT_LOGITS] &&
           memcmp(forward->in, backward->in, BACKWARD_LOGSUMEXP * sizeof *forward->in) == 0 &&
           forward->attributes[ONLY_LABELLED].integer;
}

static void keep_logits(bt_graph *g, bt_node *forward, bt_node *backward)
{
    const int64_t count =
        bt_node_extent(forward, 'A') * bt_logit_stride(bt_node_extent(forward, 'v'));
    forward->out[OUT_LOGITS] = backward->in[BACKWARD_LOGITS] =
        bt_value_create(g, (bt_type){forward->shared_dtype, BT_DIMS({count, BT_ROLE_NONE})});
    strcpy(forward->form.signature, "Ad, vd, A:i32 -> A:f32, A:f32, w");
    strcpy(backward->form.signature, "Ad, vd, A:i32, A:f32, A:f32?, A:f32?, w -> Ad?, vd:f32?");
    bt_node_refresh(g, forward);
    bt_node_refresh(g, backward);
}

void bt_keep_logits(bt_graph *g)
{
    BT_EACH(node, g->nodes)
        if (node->op == &bt_op_kl_divergence)
            return;
    BT_EACH(node, g->nodes) {
        if (node->op != &bt_op_log_probs_backward || !node->attributes[ONLY_LABELLED].integer)
            continue;
        for (bt_node *forward = g->nodes.items; forward < node && !node->in[BACKWARD_LOGITS];
             forward++)
            if (differentiates(node, forward))
                keep_logits(g, forward, node);
    }
}

static bt_token_scores scores_under_cap(bt_graph *g, bt_value hidden, bt_value head,
                                        bt_value targets, double cap, bool only_labelled)
{
    bt_node node = {&bt_op_log_probs, .in = {hidden, head, targets},
                    .attributes = {[SOFT_CAP] = {.real = cap}, [ONLY_LABELLED] = {only_labelled}}};
    node = bt_emit(g, node);
    bt_value log_probs = bt_subtract(g, node.out[OUT_TARGET_LOGITS], node.out[OUT_LOGSUMEXP]);
    return (bt_token_scores){bt_where_labelled(g, targets, log_probs), node.out[OUT_LOGSUMEXP]};
}

bt_token_scores bt_log_probs(bt_graph *g, bt_value hidden, bt_value head, bt_value targets)
{
    return scores_under_cap(g, hidden, head, targets, bt_logit_cap_of(g, head), false);
}

/* Dividing a capped logit is the same as dividing the logit and the cap. */
bt_value bt_label_log_probs(bt_graph *g, bt_prediction model, double temperature)
{
    if (!(temperature > 0))
        return bt_graph_fail(g, "a temperature is above 0, not %g", temperature);
    bt_value hidden = temperature == 1 ? model.hidden : bt_times(g, model.hidden, 1 / temperature);
    return scores_under_cap(g, hidden, model.head, bt_batch_input(g, "labels"),
                            bt_logit_cap_of(g, model.head) / temperature, true)
        .log_probs;
}

void bt_cap_logits(bt_graph *g, double cap)
{
    if (!(cap >= 0) || isinf(cap))
        bt_graph_fail(g, "the logits' soft cap is a number of 0 or more, not %g", cap);
    g->logit_cap = cap;
}
