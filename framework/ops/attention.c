/* Attention over packed queries, keys and values: [b]atch, [t]okens, [h]eads, their [m]embers,
 * of which a [g]roup are queries, and the head width [d]. */
#include <math.h>

#include "ops/dropout.h"

enum { IN_QKV, IN_KEYS, IN_POSITIONS, BACKWARD_Y, BACKWARD_LOG_SUMS, BACKWARD_DY };
enum { OUT_Y, OUT_LOG_SUMS };
enum { CAUSAL = BT_DROPOUT_SITE + 1, GROUP };

typedef struct {
    bt_heads q, k, v;
} unpacked;

static unpacked unpack(const bt_call *call, void *qkv)
{
    int64_t width = bt_size(call, 'd'), head_stride = bt_size(call, 'm') * width;
    size_t member_bytes = (size_t)width * bt_real_bytes(call->type);
    bt_heads q = {qkv, bt_size(call, 'h') * head_stride, head_stride}, k = q, v = q;
    k.data = (char *)q.data + (size_t)bt_size(call, 'g') * member_bytes;
    v.data = (char *)k.data + member_bytes;
    return (unpacked){q, k, v};
}

static float score_scale(const bt_call *call)
{
    return (float)(1 / sqrt((double)bt_size(call, 'd')));
}

bool bt_attention_is_causal(const bt_node *node)
{
    return node->attributes[CAUSAL].integer;
}

static bt_attention_args attention_args(const bt_call *call, void *y, float *logsumexp)
{
    unpacked heads = unpack(call, call->in[IN_QKV]);
    return (bt_attention_args){
        .type = call->type,
        .tf32 = call->tf32,
        .batch = bt_size(call, 'b'),
        .sequence = bt_size(call, 't'),
        .heads = bt_size(call, 'h'),
        .group = bt_size(call, 'g'),
        .width = bt_size(call, 'd'),
        .scale = score_scale(call),
        .causal = bt_attention_is_causal(call->node),
        .positions = call->in[IN_POSITIONS],
        .dropout = bt_dropout_mask_of(call, IN_KEYS),
        .q = heads.q,
        .k = heads.k,
        .v = heads.v,
        .out = y,
        .logsumexp = logsumexp,
    };
}

static bool localise(bt_node *node, const bt_split *split)
{
    if (split->letter == 'h')
        bt_dropout_start_at(node, (uint64_t)(split->first * node->attributes[GROUP].dim.size)
                                      << 32);
    return true;
}

static double forward_flops(const bt_node *node)
{
    return (bt_attention_is_causal(node) ? 2 : 4) * bt_node_volume(node, "bhgttd");
}

static bt_attention_backward_args backward_args(const bt_call *call)
{
    unpacked gradients = unpack(call, call->out[0]);
    return (bt_attention_backward_args){
        .forward = attention_args(call, call->in[BACKWARD_Y], call->in[BACKWARD_LOG_SUMS]),
        .d_out = call->in[BACKWARD_DY],
        .dq = gradients.q,
        .dk = gradients.k,
        .dv = gradients.v,
    };
}

static bt_fault run_backward(const bt_call *call)
{
    bt_attention_backward_args args = backward_args(call);
    return BT_LAUNCH(call, attention_backward, &args);
}

static size_t backward_workspace(const bt_call *call)
{
    bt_attention_backward_args args = backward_args(call);
    return bt_attention_backward_workspace(&args, call->target);
}

static double backward_flops(const bt_node *node)
{
    return 2.5 * forward_flops(node);
}

const bt_op bt_op_attention_backward = {
    .name = "attention_backward",
    .signature = "bthmd, b:i64?, bt:i32?, bthgd, bhgt:f32, bthgd -> bthmd",
    .attributes = "rate:real site:integer causal:integer g:dim",
    .unsplit = "tmgd",
    .localise = localise,
    .run = run_backward,
    .workspace = backward_workspace,
    .flops = backward_flops,
};

static bt_fault run_forward(const bt_call *call)
{
    bt_attention_args args = attention_args(call, call->out[OUT_Y], call->out[OUT_LOG_SUMS]);
    return BT_LAUNCH(call, attention, &args);
}

static size_t forward_workspace(const bt_call *call)
{
    bt_attention_args args = attention_args(call, call->out[OUT_Y], call->out[OUT_LOG_SUMS]);
    return bt_attention_workspace(&args, call->target);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.op = &bt_op_attention_backward;
    backward.in[BACKWARD_Y] = node->out[OUT_Y];
    backward.in[BACKWARD_LOG_SUMS] = node->out[OUT_LOG_SUMS];
    backward.in[BACKWARD_DY] = d_out[OUT_Y];
    d_in[IN_QKV] = bt_emit(g, backward).out[0];
}

const bt_op bt_op_attention = {
    .name = "attention",
    .signature = "bthmd, b:i64?, bt:i32? -> bthgd, bhgt:f32",
    .attributes = "rate:real site:integer causal:integer g:dim",
    .auxiliary = BT_BIT(OUT_LOG_SUMS),
    .unsplit = "tmgd",
    .localise = localise,
    .gradient = gradient,
    .run = run_forward,
    .workspace = forward_workspace,
    .flops = forward_flops,
};

bt_value bt_attention(bt_graph *g, bt_value qkv, bt_mask mask, double dropout)
{
    bt_shape shape = bt_shape_of(g, qkv);
    if (shape.rank != 5 || shape.dims[3].size < 3 || shape.dims[4].size > BT_MAX_HEAD_DIM)
        return bt_graph_fail(g, "attention takes [batch, seq, heads, 3 or more, up to %d], not %s",
                             BT_MAX_HEAD_DIM, bt_type_text(bt_type_of(g, qkv)).text);
    bt_node node = {&bt_op_attention, .in = {qkv}};
    node.attributes[CAUSAL].integer = mask == BT_MASK_CAUSAL;
    node.attributes[GROUP].dim = (bt_dim){shape.dims[3].size - 2, BT_ROLE_NONE};
    node.in[IN_POSITIONS] = mask == BT_MASK_CAUSAL ? g->document_positions : BT_NONE;
    node.in[IN_KEYS] = bt_dropout_prepare(g, &node, "scores", dropout);
    return bt_emit(g, node).out[OUT_Y];
}
