/* FlashAttention with GQA: a [b]atch of [t]okens, KV [h]eads with a [g]roup of queries each, and
 * the head_dim [d]. The packed form has a head's queries, key and value as its [m]embers. The
 * unpacked form has [s] keys, and values of width [e]. */
#include "ops/attention.h"

#include <math.h>

#include "ops/fusions.h"
#include "ops/rope.h"

enum { BACKWARD_Y = BT_ATTENTION_OPERANDS, BACKWARD_LOGSUMEXP, BACKWARD_DY, BACKWARD_D_LOGSUMEXP };
enum { OUT_Y, OUT_LOGSUMEXP };
enum { OUT_DQ, OUT_D_SINKS, OUT_DK = BT_ATTENTION_DK, OUT_DV = BT_ATTENTION_DV };

/* How far back bt_split_qkv's nodes are looked for. Further back, they are only copies. */
enum { VIEW_SEARCH_NODES = 256 };

bt_attention_heads bt_attention_heads_of(const bt_call *call, void *q, void *k, void *v)
{
    int64_t heads = bt_size(call, 'h'), group = bt_size(call, 'g'), head_dim = bt_size(call, 'd');
    if (k) {
        int64_t value_dim = bt_size(call, 'e');
        return (bt_attention_heads){{q, heads * group * head_dim, group * head_dim},
                                    {k, heads * head_dim, head_dim},
                                    {v, heads * value_dim, value_dim}};
    }
    size_t member_bytes = (size_t)head_dim * bt_real_bytes(call->type);
    const bt_heads packed = {q, heads * (group + 2) * head_dim, (group + 2) * head_dim};
    bt_attention_heads all = {packed, packed, packed};
    all.k.data = (char *)q + (size_t)group * member_bytes;
    all.v.data = (char *)all.k.data + member_bytes;
    return all;
}

static bt_attention_args attention_args(const bt_call *call, void *y, float *logsumexp)
{
    const bt_attribute *given = call->node->attributes;
    bt_attention_heads heads = bt_attention_heads_of(
        call, call->in[BT_ATTENTION_Q], call->in[BT_ATTENTION_K], call->in[BT_ATTENTION_V]);
    int64_t queries = bt_size(call, 't'), keys = bt_size(call, 's');
    return (bt_attention_args){
        .type = call->type,
        .tf32 = call->tf32,
        .batch = bt_size(call, 'b'),
        .sequence = queries,
        .heads = bt_size(call, 'h'),
        .group = bt_size(call, 'g'),
        .width = bt_size(call, 'd'),
        .scale = (float)given[BT_ATTENTION_SCALE].real,
        .causal = given[BT_ATTENTION_CAUSAL].integer,
        .positions = call->in[BT_ATTENTION_POSITIONS],
        .dropout = bt_dropout_mask_of(call, BT_ATTENTION_DROPOUT_KEYS),
        .q = heads.q,
        .k = heads.k,
        .v = heads.v,
        .out = y,
        .logsumexp = logsumexp,
        .value_width = bt_size(call, 'e'),
        .window = given[BT_ATTENTION_WINDOW].integer,
        .soft_cap = (float)given[BT_ATTENTION_SOFT_CAP].real,
        .sinks = call->in[BT_ATTENTION_SINKS],
        .key_sequence = keys,
        .query_offset = BT_MAX(keys - queries - given[BT_ATTENTION_LATER_KEYS].integer, 0),
    };
}

static bool take_shard(bt_node *node, const bt_split *split)
{
    int64_t group = node->attributes[BT_ATTENTION_GROUP].dim.size;
    if (split->letter == 'h')
        bt_dropout_start_at(node, (uint64_t)(split->first * group) << 32);
    return true;
}

static double forward_flops(const bt_node *node)
{
    bool packed = !node->in[BT_ATTENTION_K];
    double queries = bt_node_volume(node, "t"), keys = bt_node_volume(node, packed ? "t" : "s");
    double window = (double)node->attributes[BT_ATTENTION_WINDOW].integer, seen = keys;
    keys -= (double)node->attributes[BT_ATTENTION_LATER_KEYS].integer;
    if (node->attributes[BT_ATTENTION_CAUSAL].integer)
        seen =
            window > 0 && window < keys ? window * (1 - window / (2 * keys)) : keys - queries / 2;
    double widths = bt_node_volume(node, "d") + bt_node_volume(node, packed ? "d" : "e");
    return 2 * bt_node_volume(node, "bhgt") * seen * widths;
}

static bt_attention_backward_args backward_args(const bt_call *call)
{
    bt_attention_heads gradients =
        bt_attention_heads_of(call, call->out[OUT_DQ], call->out[OUT_DK], call->out[OUT_DV]);
    return (bt_attention_backward_args){
        .forward = attention_args(call, call->in[BACKWARD_Y], call->in[BACKWARD_LOGSUMEXP]),
        .d_out = call->in[BACKWARD_DY],
        .dq = gradients.q,
        .dk = gradients.k,
        .dv = gradients.v,
        .d_logsumexp = call->in[BACKWARD_D_LOGSUMEXP],
        .d_sinks = call->in[BT_ATTENTION_SINKS] ? call->out[OUT_D_SINKS] : NULL,
        .d_sinks_addend = call->in[BT_RESIDUAL(OUT_D_SINKS)],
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

#define PACKED "bthmd, b:i64?, bt:i32?, hg:f32?"
#define UNPACKED "bthgd, b:i64?, bt:i32?, hg:f32?, bsh1d, bsh1e"

#define BACKWARD_MEMBERS                                                                           \
    .attributes = BT_ATTENTION_ATTRIBUTES, .accumulates = BT_BIT(OUT_D_SINKS),                     \
    .unsplit = "tsmgde", .gathers_keys = true, .take_shard = take_shard, .run = run_backward,      \
    .workspace = backward_workspace, .flops = backward_flops

const bt_op bt_op_attention_backward = {
    .name = "attention_backward",
    .signature = PACKED ", d?, d?, bthgd, bhgt:f32, bthgd, bhgt:f32? -> bthmd, hg:f32?",
    BACKWARD_MEMBERS,
};

const bt_op bt_op_attention_unpacked_backward = {
    .name = "attention_unpacked_backward",
    .signature = UNPACKED ", bthge, bhgt:f32, bthge, bhgt:f32? -> bthgd, hg:f32?, bsh1d, bsh1e",
    BACKWARD_MEMBERS,
};

enum { BACKWARD_ROPE_POSITIONS = BACKWARD_D_LOGSUMEXP + 1 };
enum { BACKWARD_ROPE_TABLE = BT_ATTENTION_LATER_KEYS + 1, BACKWARD_ROTATED };

static bt_fault run_rope_backward(const bt_call *call)
{
    bt_attention_rope_backward_args args = {
        backward_args(call),
        bt_rope_args_of(call, &call->node->attributes[BACKWARD_ROPE_TABLE], "bt")};
    args.rope.inverse = true;
    args.rope.positions = call->in[BACKWARD_ROPE_POSITIONS];
    args.rope.x = args.rope.y = call->out[OUT_DQ];
    return BT_LAUNCH(call, attention_rope_backward, &args);
}

/* The packed form's backward pass, with RoPE's in its epilogue. */
const bt_op bt_op_attention_rope_backward = {
    .name = "attention_rope_backward",
    .signature = PACKED ", d?, d?, bthgd, bhgt:f32, bthgd, bhgt:f32?, bt:i32 -> bthmd, hg:f32?",
    .attributes = BT_ATTENTION_ATTRIBUTES " table:integer rotated:integer",
    .accumulates = BT_BIT(OUT_D_SINKS),
    .run = run_rope_backward,
    .workspace = backward_workspace,
    .flops = backward_flops,
};

bool bt_attention_take_rope(bt_node *producer, const bt_node *reader)
{
    if (producer->op != &bt_op_attention_backward || reader->op != &bt_op_rope ||
        !reader->attributes[BT_ROPE_INVERSE].integer)
        return false;
    producer->op = &bt_op_attention_rope_backward;
    producer->in[BACKWARD_ROPE_POSITIONS] = reader->in[BT_ROPE_POSITIONS];
    producer->attributes[BACKWARD_ROPE_TABLE] = reader->attributes[BT_ROPE_TABLE];
    producer->attributes[BACKWARD_ROTATED] = reader->attributes[BT_ROPE_ROTATED];
    producer->out[OUT_DQ] = reader->out[0];
    return true;
}

static bt_fault run_forward(const bt_call *call)
{
    bt_attention_args args = attention_args(call, call->out[OUT_Y], call->out[OUT_LOGSUMEXP]);
    return BT_LAUNCH(call, attention, &args);
}

static size_t forward_workspace(const bt_call *call)
{
    bt_attention_args args = attention_args(call, call->out[OUT_Y], call->out[OUT_LOGSUMEXP]);
    return bt_attention_workspace(&args, call->target);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_value y = node->out[OUT_Y];
    bt_node backward = *node;
    backward.op =
        node->in[BT_ATTENTION_K] ? &bt_op_attention_unpacked_backward : &bt_op_attention_backward;
    backward.in[BACKWARD_Y] = y;
    backward.in[BACKWARD_LOGSUMEXP] = node->out[OUT_LOGSUMEXP];
    backward.in[BACKWARD_DY] =
        d_out[OUT_Y] ? d_out[OUT_Y] : bt_full(g, bt_dtype_of(g, y), bt_shape_of(g, y), 0);
    backward.in[BACKWARD_D_LOGSUMEXP] = d_out[OUT_LOGSUMEXP];
    backward = bt_emit(g, backward);
    d_in[BT_ATTENTION_Q] = backward.out[OUT_DQ];
    d_in[BT_ATTENTION_SINKS] = backward.out[OUT_D_SINKS];
    d_in[BT_ATTENTION_K] = backward.out[OUT_DK];
    d_in[BT_ATTENTION_V] = backward.out[OUT_DV];
}

#define FORWARD_MEMBERS                                                                            \
    .attributes = BT_ATTENTION_ATTRIBUTES, .unsplit = "tsmgde", .gathers_keys = true,              \
    .take_shard = take_shard, .decode = bt_attention_decode, .gradient = gradient,                 \
    .run = run_forward, .workspace = forward_workspace, .flops = forward_flops

const bt_op bt_op_attention = {
    .name = "attention",
    .signature = PACKED " -> bthgd, bhgt:f32",
    FORWARD_MEMBERS,
};

const bt_op bt_op_attention_unpacked = {
    .name = "attention_unpacked",
    .signature = UNPACKED " -> bthge, bhgt:f32",
    FORWARD_MEMBERS,
};

static bool check_packed(bt_graph *g, bt_value qkv)
{
    bt_shape shape = bt_shape_of(g, qkv);
    if (shape.rank != 5 || shape.dims[3].size < 3 || shape.dims[4].size > BT_MAX_HEAD_DIM)
        bt_graph_fail(g, "attention takes [batch, seq, heads, 3 or more, up to %d], not %s",
                      BT_MAX_HEAD_DIM, bt_type_text(bt_type_of(g, qkv)).text);
    return !bt_graph_failed(g);
}

bt_qkv bt_split_qkv(bt_graph *g, bt_value qkv)
{
    if (!check_packed(g, qkv))
        return (bt_qkv){BT_NONE, BT_NONE, BT_NONE};
    bt_parts queries = bt_cut(g, qkv, 3, bt_shape_of(g, qkv).dims[3].size - 2);
    bt_parts rest = bt_cut(g, queries.rest, 3, 1);
    return (bt_qkv){queries.first, rest.first, rest.rest};
}

/* The tensor that a recent cut along the members made these two of, or BT_NONE. */
static bt_value whole_of(const bt_graph *g, bt_value first, bt_value rest)
{
    for (size_t back = 1; rest && back <= BT_MIN(g->nodes.count, VIEW_SEARCH_NODES); back++) {
        const bt_node *node = &g->nodes.items[g->nodes.count - back];
        if (node->op == &bt_op_cut && node->out[0] == first && node->out[1] == rest &&
            bt_shape_of(g, node->in[0]).dims[3].size > bt_shape_of(g, first).dims[3].size)
            return node->in[0];
    }
    return BT_NONE;
}

/* Emits the attention node. With no `k`, `q` is the packed QKV tensor. */
static bt_attended attend(bt_graph *g, bt_qkv qkv, bt_attention_options options)
{
    bool causal = options.mask == BT_MASK_CAUSAL;
    if (options.window < 0 || (options.window > 0 && !causal) || !(options.soft_cap >= 0) ||
        !isfinite(options.scale + options.soft_cap))
        bt_graph_fail(g, "attention needs a finite scale, a soft cap and a window of 0 or more, "
                         "and BT_MASK_CAUSAL with a window");
    const bt_shape shape = bt_shape_of(g, qkv.q);
    bt_node node = {qkv.k ? &bt_op_attention_unpacked : &bt_op_attention,
                    .in = {[BT_ATTENTION_Q] = qkv.q,
                           [BT_ATTENTION_POSITIONS] = causal ? g->document_positions : BT_NONE,
                           [BT_ATTENTION_SINKS] = options.sinks,
                           [BT_ATTENTION_K] = qkv.k,
                           [BT_ATTENTION_V] = qkv.v}};
    bt_attribute *attributes = node.attributes;
    attributes[BT_ATTENTION_CAUSAL].integer = causal;
    attributes[BT_ATTENTION_GROUP].dim =
        qkv.k ? shape.dims[3] : (bt_dim){shape.dims[3].size - 2, BT_ROLE_NONE};
    attributes[BT_ATTENTION_SCALE].real =
        options.scale != 0 ? options.scale : 1 / sqrt((double)shape.dims[4].size);
    attributes[BT_ATTENTION_WINDOW].integer = options.window;
    attributes[BT_ATTENTION_SOFT_CAP].real = options.soft_cap;
    node.in[BT_ATTENTION_DROPOUT_KEYS] = bt_dropout_prepare(g, &node, "scores", options.dropout);
    node = bt_emit(g, node);
    return (bt_attended){node.out[OUT_Y], node.out[OUT_LOGSUMEXP]};
}

bt_attended bt_scaled_dot_product_attention(bt_graph *g, bt_qkv qkv, bt_attention_options options)
{
    const bt_shape q = bt_shape_of(g, qkv.q), k = bt_shape_of(g, qkv.k), v = bt_shape_of(g, qkv.v);
    if (q.rank != 5 || k.rank != 5 || v.rank != 5 || k.dims[3].size != 1 || v.dims[3].size != 1 ||
        q.dims[4].size > BT_MAX_HEAD_DIM || v.dims[4].size > q.dims[4].size ||
        (options.mask == BT_MASK_CAUSAL && k.dims[1].size < q.dims[1].size))
        return (bt_attended){
            bt_graph_fail(g,
                          "attention takes q [batch, seq, heads, group, up to %d], and k and v "
                          "[batch, keys, heads, 1, no wider] with a key for each causal query, not "
                          "%s, %s and %s",
                          BT_MAX_HEAD_DIM, bt_type_text(bt_type_of(g, qkv.q)).text,
                          bt_type_text(bt_type_of(g, qkv.k)).text,
                          bt_type_text(bt_type_of(g, qkv.v)).text),
            BT_NONE};
    bt_value packed = whole_of(g, qkv.q, whole_of(g, qkv.k, qkv.v));
    return attend(g, packed ? (bt_qkv){.q = packed} : qkv, options);
}

bt_value bt_attention(bt_graph *g, bt_value qkv, bt_mask mask, double dropout)
{
    const bt_attention_options options = {mask, .dropout = dropout};
    return check_packed(g, qkv) ? attend(g, (bt_qkv){.q = qkv}, options).out : BT_NONE;
}
