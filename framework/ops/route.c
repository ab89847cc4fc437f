/* Choosing each token's [k] of the [e]xperts, in a [b]atch of [t]okens. */
#include "ops/ops.h"

enum { OUT_GATES, OUT_CHOICES, OUT_LOAD, OUT_IMPORTANCE };
enum { IN_LOGITS, BACKWARD_CHOICES, BACKWARD_D_GATES, BACKWARD_D_IMPORTANCE };

static bt_fault run_backward(const bt_call *call)
{
    bt_route_backward_args args = {
        .type = call->type,
        .batch = bt_size(call, 'b'),
        .sequence = bt_size(call, 't'),
        .experts = bt_size(call, 'e'),
        .top_k = bt_size(call, 'k'),
        .logits = call->in[IN_LOGITS],
        .choices = call->in[BACKWARD_CHOICES],
        .d_gates = call->in[BACKWARD_D_GATES],
        .d_importance = call->in[BACKWARD_D_IMPORTANCE],
        .d_logits = call->out[0],
    };
    return BT_LAUNCH(call, route_backward, &args);
}

const bt_op bt_op_route_backward = {
    .name = "route_backward",
    .signature = "bte, btk:i32, btk:f32, be:f32? -> bte",
    .unsplit = "ek",
    .run = run_backward,
};

static bt_fault run_forward(const bt_call *call)
{
    bt_route_args args = {
        .type = call->type,
        .batch = bt_size(call, 'b'),
        .sequence = bt_size(call, 't'),
        .experts = bt_size(call, 'e'),
        .top_k = bt_size(call, 'k'),
        .logits = call->in[IN_LOGITS],
        .gates = call->out[OUT_GATES],
        .choices = call->out[OUT_CHOICES],
        .load = call->out[OUT_LOAD],
        .importance = call->out[OUT_IMPORTANCE],
    };
    return BT_LAUNCH(call, route, &args);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_value d_gates = d_out[OUT_GATES];
    if (!d_gates)
        d_gates = bt_full(g, BT_F32, bt_shape_of(g, node->out[OUT_GATES]), 0);
    bt_node backward = {
        &bt_op_route_backward,
        .in = {node->in[IN_LOGITS], node->out[OUT_CHOICES], d_gates, d_out[OUT_IMPORTANCE]},
    };
    d_in[IN_LOGITS] = bt_emit(g, backward).out[0];
}

const bt_op bt_op_route = {
    .name = "route",
    .signature = "bte -> btk:f32, btk:i32, be:f32, be:f32",
    .attributes = "k:dim",
    .auxiliary = BT_BIT(OUT_LOAD),
    .unsplit = "ek",
    .gradient = gradient,
    .run = run_forward,
};

bt_routing bt_route(bt_graph *g, bt_value logits, int top_k)
{
    bt_shape shape = bt_shape_of(g, logits);
    int64_t experts = shape.dims[2].size, tokens = shape.dims[1].size;
    if (shape.rank != 3 || top_k < 1 || top_k > BT_MIN(experts, BT_MAX_TOP_K) ||
        experts > BT_MAX_EXPERTS)
        return (bt_routing){
            .gates = bt_graph_fail(g, "bt_route takes up to %d of up to %d experts, not %d of %s",
                                   BT_MAX_TOP_K, BT_MAX_EXPERTS, top_k,
                                   bt_type_text(bt_type_of(g, logits)).text)};
    bt_node node = {&bt_op_route, .in = {logits}, .attributes = {{.dim = {top_k, BT_ROLE_NONE}}}};
    node = bt_emit(g, node);
    bt_value overlap =
        bt_sum(g, bt_multiply(g, node.out[OUT_LOAD], node.out[OUT_IMPORTANCE]), -1, false);
    return (bt_routing){node.out[OUT_GATES], node.out[OUT_CHOICES],
                        bt_times(g, overlap, (double)experts / (double)(tokens * tokens))};
}
