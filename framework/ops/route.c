/* MoE routing: choosing each token's top [k] of the [e]xperts, in a [b]atch of [t]okens. */
#include "blutrain/objective.h"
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

typedef struct {
    bt_value load, importance; /* [batch, experts] */
    bt_value tokens;           /* [batch], and at least 1; BT_NONE if every token counts */
} statistics;

/* Whether the logits are of the labelled tokens, and not of some regrouping of them. */
static bool routes_batch(const bt_graph *g, bt_shape logits)
{
    logits.rank = 2;
    return g->labels && bt_shape_equal(&logits, &bt_type_of(g, g->labels)->shape);
}

static bt_value as_column(bt_graph *g, bt_value x)
{
    bt_shape shape = bt_shape_of(g, x);
    shape.dims[shape.rank++] = (bt_dim){1, BT_ROLE_NONE};
    return bt_reshape(g, x, shape);
}

/* The kernel sums over all tokens. So it routes again with zeros as the padding's logits, and what
 * one such token adds is taken off for each. */
static statistics without_padding(bt_graph *g, bt_node route)
{
    bt_type logits = *bt_type_of(g, route.in[IN_LOGITS]);
    bt_value pads = bt_equal(g, bt_document_lengths(g), bt_constant(g, 0));
    route.in[IN_LOGITS] = bt_select(g, as_column(g, pads), bt_full(g, logits.dtype, BT_SCALAR, 0),
                                    route.in[IN_LOGITS]);
    const bt_node all = bt_emit(g, route);
    const double sequence = (double)logits.shape.dims[1].size;
    logits.shape.dims[1] = (bt_dim){1, BT_ROLE_NONE};
    route.in[IN_LOGITS] = bt_full(g, logits.dtype, logits.shape, 0);
    const bt_node one = bt_emit(g, route);
    bt_value count = bt_sum(g, bt_cast(g, pads, BT_F32), 1, false), column = as_column(g, count);
    return (statistics){
        bt_subtract(g, all.out[OUT_LOAD], bt_multiply(g, column, one.out[OUT_LOAD])),
        bt_subtract(g, all.out[OUT_IMPORTANCE], bt_multiply(g, column, one.out[OUT_IMPORTANCE])),
        bt_maximum(g, bt_subtract(g, bt_constant(g, sequence), count), bt_constant(g, 1))};
}

/* The busiest expert's tokens in a sequence, over those of the mean expert. */
static void report_load(bt_graph *g, statistics seen, bt_shape logits, int top_k)
{
    bt_value busiest =
        bt_times(g, bt_max(g, seen.load, -1, true), (double)logits.dims[2].size / top_k);
    busiest = seen.tokens ? bt_divide(g, busiest, as_column(g, seen.tokens))
                          : bt_times(g, busiest, 1 / (double)logits.dims[1].size);
    bt_metric(g, "expert_load",
              g->scales_per_sample ? bt_reshape(g, busiest, BT_DIMS(logits.dims[0]))
                                   : bt_broadcast(g, busiest, bt_shape_of(g, g->labels)));
}

/* The bias's gradient is each expert's load above the mean, so it is summed over micro-batches and
 * ranks as any other is. The term that has this gradient is no part of the loss. */
static void balance_by_bias(bt_graph *g, bt_routing_options options, bt_value load)
{
    bt_graph_io *bias = options.bias ? bt_graph_io_of(g, options.bias) : NULL;
    const bool is_statistic = bias && bias->averaged;
    if (options.bias_rate != 0 && !(is_statistic && options.bias_rate > 0))
        bt_graph_fail(g, "a bias_rate is above 0, and needs a bias from bt_running_average");
    if (!is_statistic)
        return;
    bias->sign_rate = options.bias_rate;
    bias->frozen = options.bias_rate == 0;
    if (bias->frozen || !g->loss)
        return;
    const double experts = (double)bt_shape_of(g, load).dims[1].size;
    bt_value excess = bt_subtract(g, bt_times(g, load, experts), bt_sum(g, load, -1, true));
    bt_aux_loss pull = {.term = bt_sum_all(g, bt_multiply(g, excess, options.bias))};
    pull.seed = bt_constant(g, 1);
    if (!BT_PUSH(g->aux_losses, pull))
        bt_graph_fail_allocation(g);
}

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
    const bool is_of_batch = routes_batch(g, shape);
    const bool may_pad = is_of_batch && (g->document_positions || options.bias_rate > 0);
    const statistics seen =
        may_pad ? without_padding(g, node)
                : (statistics){node.out[OUT_LOAD], node.out[OUT_IMPORTANCE], BT_NONE};
    if (is_of_batch && g->loss)
        report_load(g, seen, shape, top_k);
    balance_by_bias(g, options, seen.load);
    bt_value overlap = bt_sum(g, bt_multiply(g, seen.load, seen.importance), -1, false);
    return (bt_routing){
        node.out[OUT_GATES], node.out[OUT_CHOICES],
        seen.tokens
            ? bt_divide(g, bt_times(g, overlap, (double)experts), bt_power(g, seen.tokens, 2))
            : bt_times(g, overlap, (double)experts / (double)(tokens * tokens))};
}

bt_routing bt_route(bt_graph *g, bt_value logits, int top_k)
{
    return bt_route_with(g, logits, top_k, (bt_routing_options){0});
}
