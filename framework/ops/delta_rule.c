/* The gated delta rule: a [b]atch of [t]okens, and key [h]eads with a [g]roup of value heads each.
 * A key head's [c]hannels are its query and its key of width [d], and then its values of width [e].
 * Decoding keeps each sequence's recurrent state in one of [s] slots. */
#include "kernels/delta_rule_plan.h"
#include "ops/decoding.h"

enum { IN_QKV, IN_LOG_DECAY, IN_BETA, IN_POSITIONS };
enum { BACKWARD_DY = IN_POSITIONS + 1 };
enum { STEP_SLOTS = IN_POSITIONS + 1, STEP_STATES };
enum { OUT_Y, OUT_STATES };
enum { KEY_DIM, VALUE_DIM };

#define OPERANDS "bthc, bthg:f32, bthg:f32"
#define ATTRIBUTES "d:dim e:dim"

/* The queries, keys or values of a packed tensor, for a `member` of 0, 1 or 2. */
static bt_heads heads_in(const bt_call *call, void *qkv, int64_t member)
{
    const int64_t channels = bt_size(call, 'c'), first = member * bt_size(call, 'd');
    return (bt_heads){(char *)qkv + (size_t)first * bt_real_bytes(call->type),
                      bt_size(call, 'h') * channels, channels};
}

static bt_delta_rule_args rule_args(const bt_call *call, void *y)
{
    return (bt_delta_rule_args){
        .type = call->type,
        .tf32 = call->tf32,
        .batch = bt_size(call, 'b'),
        .sequence = bt_size(call, 't'),
        .heads = bt_size(call, 'h'),
        .group = bt_size(call, 'g'),
        .width = bt_size(call, 'd'),
        .value_width = bt_size(call, 'e'),
        .positions = call->in[IN_POSITIONS],
        .q = heads_in(call, call->in[IN_QKV], 0),
        .k = heads_in(call, call->in[IN_QKV], 1),
        .v = heads_in(call, call->in[IN_QKV], 2),
        .log_decay = call->in[IN_LOG_DECAY],
        .beta = call->in[IN_BETA],
        .out = y,
    };
}

static bt_fault run_step(const bt_call *call)
{
    if (call->out[OUT_STATES] != call->in[STEP_STATES])
        return "the recurrent state must be updated in place";
    bt_delta_rule_step_args args = {rule_args(call, call->out[OUT_Y]), call->in[STEP_SLOTS],
                                    call->out[OUT_STATES]};
    args.tokens.sequence *= args.tokens.batch;
    args.tokens.batch = 1;
    return BT_LAUNCH(call, delta_rule_step, &args);
}

const bt_op bt_op_delta_rule_step = {
    .name = "delta_rule_step",
    .signature = OPERANDS ", bt:i32, bt:i32, shged:f32 -> bthge, shged:f32",
    .attributes = ATTRIBUTES,
    .reuses = {[OUT_STATES] = BT_BIT(STEP_STATES)},
    .run = run_step,
};

static void decode(bt_graph *g, bt_node *node, bt_decode_inputs *inputs)
{
    const bt_shape y = bt_shape_of(g, node->out[OUT_Y]);
    const bt_shape state = BT_DIMS(y.dims[2], y.dims[3], y.dims[4], node->attributes[KEY_DIM].dim);
    node->op = &bt_op_delta_rule_step;
    node->in[IN_POSITIONS] = inputs->positions;
    node->in[STEP_SLOTS] = inputs->slots;
    node->out[OUT_STATES] =
        bt_add_recurrent_state(g, inputs, (bt_type){BT_F32, state}, &node->in[STEP_STATES]);
}

/* Of the chunked form in kernels/delta_rule/tasks.h: a key head's K K^T and Q K^T, and a value
 * head's three GEMMs within the chunk and three with the state. */
static double forward_flops(const bt_node *node)
{
    const double d = bt_node_volume(node, "d"), e = bt_node_volume(node, "e");
    const double of_value_head = BT_DELTA_CHUNK * (d + 2 * e) + 3 * d * e;
    return 2 * bt_node_volume(node, "bth") *
           (2 * BT_DELTA_CHUNK * d + bt_node_volume(node, "g") * of_value_head);
}

/* The backward pass recomputes the states. */
static double backward_flops(const bt_node *node)
{
    return 3 * forward_flops(node);
}

/* Its outputs are in the order of the forward operands. */
static bt_delta_rule_backward_args backward_args(const bt_call *call)
{
    return (bt_delta_rule_backward_args){
        .forward = rule_args(call, NULL),
        .d_out = call->in[BACKWARD_DY],
        .dq = heads_in(call, call->out[IN_QKV], 0),
        .dk = heads_in(call, call->out[IN_QKV], 1),
        .dv = heads_in(call, call->out[IN_QKV], 2),
        .d_log_decay = call->out[IN_LOG_DECAY],
        .d_beta = call->out[IN_BETA],
    };
}

static bt_fault run_backward(const bt_call *call)
{
    bt_delta_rule_backward_args args = backward_args(call);
    return BT_LAUNCH(call, delta_rule_backward, &args);
}

static size_t backward_workspace(const bt_call *call)
{
    bt_delta_rule_backward_args args = backward_args(call);
    return bt_delta_rule_backward_workspace(&args, call->target);
}

const bt_op bt_op_delta_rule_backward = {
    .name = "delta_rule_backward",
    .signature = OPERANDS ", bt:i32?, bthge -> " OPERANDS,
    .attributes = ATTRIBUTES,
    .unsplit = "tcgde",
    .run = run_backward,
    .workspace = backward_workspace,
    .flops = backward_flops,
};

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.op = &bt_op_delta_rule_backward;
    backward.in[BACKWARD_DY] = d_out[OUT_Y];
    backward = bt_emit(g, backward);
    for (int operand = IN_QKV; operand <= IN_BETA; operand++)
        d_in[operand] = backward.out[operand];
}

static bt_fault run_forward(const bt_call *call)
{
    bt_delta_rule_args args = rule_args(call, call->out[OUT_Y]);
    return BT_LAUNCH(call, delta_rule, &args);
}

static size_t forward_workspace(const bt_call *call)
{
    bt_delta_rule_args args = rule_args(call, call->out[OUT_Y]);
    return bt_delta_rule_workspace(&args, call->target);
}

const bt_op bt_op_delta_rule = {
    .name = "delta_rule",
    .signature = OPERANDS ", bt:i32? -> bthge",
    .attributes = ATTRIBUTES,
    .unsplit = "tcgde",
    .decode = decode,
    .gradient = gradient,
    .run = run_forward,
    .workspace = forward_workspace,
    .flops = forward_flops,
};

bt_value bt_gated_delta_rule(bt_graph *g, bt_value qkv, bt_value log_decay, bt_value beta,
                             int64_t key_dim)
{
    const bt_shape packed = bt_shape_of(g, qkv), gates = bt_shape_of(g, beta);
    const bool fits =
        packed.rank == 4 && gates.rank == 4 && key_dim >= 1 && key_dim <= BT_MAX_HEAD_DIM;
    const int64_t values = fits ? packed.dims[3].size - 2 * key_dim : 0, group = gates.dims[3].size;
    if (values < 1 || values % group != 0 || values / group > BT_MAX_HEAD_DIM)
        return bt_graph_fail(
            g,
            "the delta rule takes [batch, seq, heads, 2 x key_dim + group x "
            "value_dim], with both up to %d, and gates [batch, seq, heads, group], "
            "not %s and %s with a key_dim of %lld",
            BT_MAX_HEAD_DIM, bt_type_text(bt_type_of(g, qkv)).text,
            bt_type_text(bt_type_of(g, beta)).text, (long long)key_dim);
    bt_node node = {&bt_op_delta_rule, .in = {qkv, log_decay, beta, g->document_positions}};
    node.attributes[KEY_DIM].dim = (bt_dim){key_dim, BT_ROLE_NONE};
    node.attributes[VALUE_DIM].dim = (bt_dim){values / group, BT_ROLE_NONE};
    return bt_emit(g, node).out[OUT_Y];
}
