/* MoE routing: choosing each token's top [k] of the [e]xperts, in a [b]atch of [t]okens. */
#include "ops/ops.h"

enum { OUT_GATES, OUT_CHOICES, OUT_LOAD, OUT_IMPORTANCE };
enum { IN_LOGITS, IN_BIAS, BACKWARD_CHOICES = IN_BIAS, BACKWARD_D_GATES, BACKWARD_D_IMPORTANCE };
enum { TOP_K, SIGMOID, UNNORMALIZED, SCALE, GROUPS, TOP_GROUPS };

static const char attributes[] =
    "k:dim sigmoid:integer unnormalized:integer scale:real groups:integer top_groups:integer";

static bt_fault run_backward(const bt_call *call)
{
    const bt_attribute *given = call->node->attributes;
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
        .unnormalized = given[UNNORMALIZED].integer,
        .sigmoid = given[SIGMOID].integer,
        .gate_scale = (float)given[SCALE].real,
    };
    return BT_LAUNCH(call, route_backward, &args);
}

const bt_op bt_op_route_backward = {
    .name = "route_backward",
    .signature = "bte, btk:i32, btk:f32, be:f32? -> bte",
    .attributes = attributes,
    .unsplit = "ek",
    .run = run_backward,
};

static bt_fault run_forward(const bt_call *call)
{
    const bt_attribute *given = call->node->attributes;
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
        .unnormalized = given[UNNORMALIZED].integer,
        .sigmoid = given[SIGMOID].integer,
        .bias = call->in[IN_BIAS],
        .groups = given[GROUPS].integer,
        .top_groups = given[TOP_GROUPS].integer,
        .gate_scale = (float)given[SCALE].real,
    };
    return BT_LAUNCH(call, route, &args);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_value d_gates = d_out[OUT_GATES];
    if (!d_gates)
        d_gates = bt_full(g, BT_F32, bt_shape_of(g, node->out[OUT_GATES]), 0);
    bt_node backward = *node;
    backward.op = &bt_op_route_backward;
    backward.in[BACKWARD_CHOICES] = node->out[OUT_CHOICES];
    backward.in[BACKWARD_D_GATES] = d_gates;
    backward.in[BACKWARD_D_IMPORTANCE] = d_out[OUT_IMPORTANCE];
    d_in[IN_LOGITS] = bt_emit(g, backward).out[0];
}

const bt_op bt_op_route = {
    .name = "route",
    .signature = "bte, e:f32? -> btk:f32, btk:i32, be:f32, be:f32",
    .attributes = attributes,
    .auxiliary = BT_BIT(OUT_LOAD),
    .unsplit = "ek",
    .gradient = gradient,
    .run = run_forward,
};

bt_routing bt_route_with(bt_graph *g, bt_value logits, int top_k, bt_routing_options options)
{
    bt_shape shape = bt_shape_of(g, logits);
    int64_t experts = shape.dims[2].size, tokens = shape.dims[1].size;
    if (shape.rank != 3 || top_k < 1 || top_k > BT_MIN(experts, BT_MAX_TOP_K) ||
        experts > BT_MAX_EXPERTS)
        return (bt_routing){
            .gates = bt_graph_fail(g, "bt_route takes up to %d of up to %d experts, not %d of %s",
                                   BT_MAX_TOP_K, BT_MAX_EXPERTS, top_k,
                                   bt_type_text(bt_type_of(g, logits)).text)};
    const bt_route_args sizes = {.experts = experts,
                                 .top_k = top_k,
                                 .groups = options.groups,
                                 .top_groups = options.top_groups};
    if (bt_route_fault(&sizes) || options.groups < 0 || options.top_groups > options.groups)
        return (bt_routing){.gates =
                                bt_graph_fail(g, "%s",
                                              bt_route_fault(&sizes)
                                                  ? bt_route_fault(&sizes)
                                                  : "routing chooses some of 0 or more groups")};
    bt_node node = {&bt_op_route, .in = {logits, options.bias},
                    .attributes = {[TOP_K] = {.dim = {top_k, BT_ROLE_NONE}},
                                   [SIGMOID] = {options.sigmoid},
                                   [UNNORMALIZED] = {options.unnormalized},
                                   [SCALE] = {.real = options.scale},
                                   [GROUPS] = {options.groups},
                                   [TOP_GROUPS] = {options.top_groups}}};
    node = bt_emit(g, node);
    bt_value overlap =
        bt_sum(g, bt_multiply(g, node.out[OUT_LOAD], node.out[OUT_IMPORTANCE]), -1, false);
    return (bt_routing){node.out[OUT_GATES], node.out[OUT_CHOICES],
                        bt_times(g, overlap, (double)experts / (double)(tokens * tokens))};
}

bt_routing bt_route(bt_graph *g, bt_value logits, int top_k)
{
    return bt_route_with(g, logits, top_k, (bt_routing_options){0});
}
