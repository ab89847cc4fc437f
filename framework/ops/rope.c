/* Rotary position embedding (RoPE), alone and fused with QK norm. The gradient of a rotation is the
 * rotation back. */
#include "ops/rope.h"

#include <math.h>
#include <string.h>

enum { BACKWARD_DY = BT_ROPE_KEY_WEIGHT + 1 };

_Static_assert(2 * BT_ROPE_PAIRS_MAX == BT_MAX_HEAD_DIM, "a table covers the widest head");

static double frequency_at(bt_rope_settings s, int index, int width)
{
    double frequency = pow(s.base, -2.0 * index / width), wavelength = 2 * M_PI / frequency;
    if (s.factor == 0 || wavelength <= s.fast)
        return frequency;
    double kept =
        wavelength >= s.slow ? 0 : (1 / wavelength - 1 / s.slow) / (1 / s.fast - 1 / s.slow);
    return frequency * (kept + (1 - kept) / s.factor);
}

bt_rope_table bt_rope_table_of(bt_rope_settings settings, int width)
{
    bt_rope_table table = {width, .magnitude = 1};
    for (int i = 0; i < BT_MIN(width / 2, BT_ROPE_PAIRS_MAX); i++)
        table.frequencies[i] = (float)frequency_at(settings, i, width);
    return table;
}

bt_rope_args bt_rope_args_of(const bt_call *call, const bt_attribute *settings, const char *tokens)
{
    const bt_rope_table *table = &call->rope_tables[settings[0].integer];
    bt_rope_args args = {
        .type = call->type,
        .tokens = (int64_t)bt_node_volume(call->node, tokens),
        .heads = bt_size(call, 'h'),
        .members = bt_size(call, 'm'),
        .rotated = settings[1].integer,
        .width = bt_size(call, 'd'),
        .rotary_width = table->width,
        .rotary_start = table->start,
        .interleaved = table->interleaved,
        .magnitude = table->magnitude,
    };
    memcpy(args.frequencies, table->frequencies, sizeof args.frequencies);
    return args;
}

static bt_rope_args rope_args(const bt_call *call)
{
    bt_rope_args args = bt_rope_args_of(call, &call->node->attributes[BT_ROPE_TABLE], "A");
    args.positions = call->in[BT_ROPE_POSITIONS];
    args.x = call->in[BT_ROPE_QKV];
    args.y = call->out[0];
    return args;
}

static bt_fault run(const bt_call *call)
{
    bt_rope_args args = rope_args(call);
    args.inverse = call->node->attributes[BT_ROPE_INVERSE].integer;
    return BT_LAUNCH(call, rope, &args);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.in[BT_ROPE_QKV] = d_out[0];
    backward.attributes[BT_ROPE_INVERSE].integer = !node->attributes[BT_ROPE_INVERSE].integer;
    d_in[BT_ROPE_QKV] = bt_emit(g, backward).out[0];
}

const bt_op bt_op_rope = {
    .name = "rope",
    .signature = "Ahmd, A:i32 -> Ahmd",
    .attributes = "inverse:integer table:integer rotated:integer",
    .reuses = {BT_BIT(BT_ROPE_QKV)},
    .unsplit = "md",
    .gradient = gradient,
    .run = run,
};

static bt_qk_norm_rope_args qk_norm_args(const bt_call *call)
{
    return (bt_qk_norm_rope_args){rope_args(call),
                                  (float)call->node->attributes[BT_ROPE_EPSILON].real,
                                  {call->in[BT_ROPE_QUERY_WEIGHT], call->in[BT_ROPE_KEY_WEIGHT]},
                                  0};
}

static bt_qk_norm_rope_backward_args qk_norm_backward_args(const bt_call *call)
{
    return (bt_qk_norm_rope_backward_args){
        .forward = qk_norm_args(call),
        .dy = call->in[BACKWARD_DY],
        .dx = call->out[0],
        .d_weights = {call->out[1], call->out[2]},
        .d_weight_addends = {call->in[BT_RESIDUAL(1)], call->in[BT_RESIDUAL(2)]},
    };
}

static bt_fault run_qk_norm_backward(const bt_call *call)
{
    bt_qk_norm_rope_backward_args args = qk_norm_backward_args(call);
    return BT_LAUNCH(call, qk_norm_rope_backward, &args);
}

static size_t qk_norm_backward_workspace(const bt_call *call)
{
    bt_qk_norm_rope_backward_args args = qk_norm_backward_args(call);
    return bt_qk_norm_rope_backward_workspace(&args, call->target);
}

static const char qk_norm_attributes[] = "epsilon:real table:integer rotated:integer";

const bt_op bt_op_qk_norm_rope_backward = {
    .name = "qk_norm_rope_backward",
    .signature = "Ahmd, A:i32, d:f32, d:f32, Ahmd -> Ahmd, d:f32, d:f32",
    .attributes = qk_norm_attributes,
    .accumulates = BT_BIT(1) | BT_BIT(2),
    .reuses = {BT_BIT(BACKWARD_DY)},
    .unsplit = "md",
    .run = run_qk_norm_backward,
    .workspace = qk_norm_backward_workspace,
};

static bt_fault run_qk_norm(const bt_call *call)
{
    bt_qk_norm_rope_args args = qk_norm_args(call);
    return BT_LAUNCH(call, qk_norm_rope, &args);
}

static void qk_norm_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out,
                             bt_value *d_in)
{
    bt_node backward = *node;
    backward.op = &bt_op_qk_norm_rope_backward;
    backward.in[BACKWARD_DY] = d_out[0];
    backward = bt_emit(g, backward);
    d_in[BT_ROPE_QKV] = backward.out[0];
    d_in[BT_ROPE_QUERY_WEIGHT] = backward.out[1];
    d_in[BT_ROPE_KEY_WEIGHT] = backward.out[2];
}

const bt_op bt_op_qk_norm_rope = {
    .name = "qk_norm_rope",
    .signature = "Ahmd, A:i32, d:f32, d:f32 -> Ahmd",
    .attributes = qk_norm_attributes,
    .reuses = {BT_BIT(BT_ROPE_QKV)},
    .cheap = true,
    .unsplit = "md",
    .gradient = qk_norm_gradient,
    .run = run_qk_norm,
};

bool bt_rope_take_qk_norm(const bt_graph *g, bt_node *rope, bt_value qkv, bt_value query_weight,
                          bt_value key_weight, double epsilon)
{
    const bt_shape shape = bt_shape_of(g, qkv);
    if (rope->attributes[BT_ROPE_ROTATED].integer != shape.dims[shape.rank - 2].size - 1)
        return false;
    rope->op = &bt_op_qk_norm_rope;
    rope->in[BT_ROPE_QKV] = qkv;
    rope->in[BT_ROPE_QUERY_WEIGHT] = query_weight;
    rope->in[BT_ROPE_KEY_WEIGHT] = key_weight;
    rope->attributes[BT_ROPE_EPSILON].real = epsilon;
    return true;
}

bt_value bt_rotate(bt_graph *g, bt_value x, bt_value positions, const bt_rope_table *table,
                   int64_t members)
{
    bt_shape shape = bt_shape_of(g, x);
    int64_t width = shape.rank > 0 ? shape.dims[shape.rank - 1].size : 0;
    if (width % 2 != 0 || width > BT_MAX_HEAD_DIM)
        return bt_graph_fail(g, "RoPE needs an even head_dim of at most %d, not %lld",
                             BT_MAX_HEAD_DIM, (long long)width);
    if (!table || table->width < 2 || table->width % 2 != 0 || table->start < 0 ||
        table->start > width - table->width || shape.rank < 2 || members < 0 ||
        members > shape.dims[shape.rank - 2].size)
        return bt_graph_fail(g, "RoPE needs a table whose even width, and members, lie within %s",
                             bt_type_text(bt_type_of(g, x)).text);
    if (!BT_PUSH(g->rope_tables, *table))
        return bt_graph_fail_allocation(g);
    bt_node node = {&bt_op_rope, .in = {x, positions},
                    .attributes = {{false}, {(int64_t)g->rope_tables.count - 1}, {members}}};
    return bt_emit(g, node).out[0];
}

bt_value bt_rope(bt_graph *g, bt_value qkv, bt_value positions, bt_rope_settings settings)
{
    const bt_shape shape = bt_shape_of(g, qkv);
    const bt_dim *last = &shape.dims[BT_MAX(shape.rank, 2) - 1];
    const bt_rope_table table = bt_rope_table_of(settings, (int)BT_MIN(last->size, INT32_MAX));
    return bt_rotate(g, qkv, positions, &table, last[-1].size - 1);
}
