/* Weighted cross-entropy over given logits. A language model's logits are too large for that: see
 * head_loss.c. */
#include "blutrain/signals.h"
#include "ops/ops.h"

enum { IN_LOGITS, IN_TARGETS, IN_WEIGHTS, IN_D_LOSSES };

static bt_fault run(const bt_call *call)
{
    bool backward = call->node->op == &bt_op_class_loss_backward;
    bt_class_loss_args args = {
        .type = call->type,
        .rows = bt_size(call, 'A'),
        .classes = bt_size(call, 'v'),
        .logits = call->in[IN_LOGITS],
        .targets = call->in[IN_TARGETS],
        .weights = call->in[IN_WEIGHTS],
        .losses = backward ? NULL : call->out[0],
        .d_losses = call->in[IN_D_LOSSES],
        .d_logits = backward ? call->out[0] : NULL,
    };
    return BT_LAUNCH(call, class_loss, &args);
}

const bt_op bt_op_class_loss_backward = {
    .name = "class_loss_backward",
    .signature = "Av, A:i32, v:f32?, A:f32 -> Av",
    .unsplit = "v",
    .run = run,
};

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = {
        &bt_op_class_loss_backward,
        .in = {node->in[IN_LOGITS], node->in[IN_TARGETS], node->in[IN_WEIGHTS], d_out[0]}};
    d_in[IN_LOGITS] = bt_emit(g, backward).out[0];
}

const bt_op bt_op_class_loss = {
    .name = "class_loss",
    .signature = "Av, A:i32, v:f32? -> A:f32",
    .unsplit = "v",
    .gradient = gradient,
    .run = run,
};

bt_value bt_cross_entropy(bt_graph *g, bt_value logits, bt_value targets, bt_value weights)
{
    return bt_emit(g, (bt_node){&bt_op_class_loss, .in = {logits, targets, weights}}).out[0];
}
