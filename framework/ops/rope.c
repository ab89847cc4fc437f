/* Rotary position embedding. The gradient of a rotation is the rotation back. */
#include <math.h>

#include "ops/ops.h"

enum { IN_QKV, IN_POSITIONS };
enum { INVERSE, BASE, FACTOR, SLOW, FAST };

float bt_rope_frequency(bt_rope_settings s, int index, int64_t width)
{
    double frequency = pow(s.base, -2.0 * index / (double)width), wavelength = 2 * M_PI / frequency;
    if (s.factor == 0 || wavelength <= s.fast)
        return (float)frequency;
    double kept =
        wavelength >= s.slow ? 0 : (1 / wavelength - 1 / s.slow) / (1 / s.fast - 1 / s.slow);
    return (float)(frequency * (kept + (1 - kept) / s.factor));
}

static bt_fault run(const bt_call *call)
{
    bt_rope_args args = {
        .type = call->type,
        .tokens = bt_size(call, 'A'),
        .heads = bt_size(call, 'h'),
        .members = bt_size(call, 'm'),
        .rotated = bt_size(call, 'm') - 1, /* all but the value */
        .width = bt_size(call, 'd'),
        .inverse = call->node->attributes[INVERSE].integer,
        .positions = call->in[IN_POSITIONS],
        .x = call->in[IN_QKV],
        .y = call->out[0],
    };
    const bt_attribute *given = call->node->attributes;
    bt_rope_settings settings = {given[BASE].real, given[FACTOR].real, given[SLOW].real,
                                 given[FAST].real};
    for (int i = 0; i < args.width / 2; i++)
        args.frequencies[i] = bt_rope_frequency(settings, i, args.width);
    return BT_LAUNCH(call, rope, &args);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.in[IN_QKV] = d_out[0];
    backward.attributes[INVERSE].integer = !node->attributes[INVERSE].integer;
    d_in[IN_QKV] = bt_emit(g, backward).out[0];
}

const bt_op bt_op_rope = {
    .name = "rope",
    .signature = "Ahmd, A:i32 -> Ahmd",
    .attributes = "inverse:integer base:real factor:real slow:real fast:real",
    .reuses = {BT_BIT(IN_QKV)},
    .unsplit = "md",
    .gradient = gradient,
    .run = run,
};

bt_value bt_rope(bt_graph *g, bt_value qkv, bt_value positions, bt_rope_settings settings)
{
    bt_shape shape = bt_shape_of(g, qkv);
    int64_t width = shape.rank > 0 ? shape.dims[shape.rank - 1].size : 0;
    if (width % 2 != 0 || width > BT_MAX_HEAD_WIDTH)
        return bt_graph_fail(g, "RoPE needs an even head width of at most %d, not %lld",
                             BT_MAX_HEAD_WIDTH, (long long)width);
    bt_node node = {&bt_op_rope, .in = {qkv, positions},
                    .attributes = {{false},
                                   {.real = settings.base},
                                   {.real = settings.factor},
                                   {.real = settings.slow},
                                   {.real = settings.fast}}};
    return bt_emit(g, node).out[0];
}
