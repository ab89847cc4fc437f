#include "nn/gated_deltanet.h"

#include "blutrain/nn.h"

/* transformers draws each head's decay rate from U(0.01, 16). Its logarithm has these moments. */
static const double log_rate_mean = 1.78, log_rate_std = 0.98;

/* log(1 + exp(x)), without overflow. */
static bt_value softplus(bt_graph *g, bt_value x)
{
    bt_value tail = bt_log_e(g, bt_plus(g, bt_exp(g, bt_times(g, bt_abs(g, x), -1)), 1));
    return bt_add(g, bt_maximum(g, x, bt_constant(g, 0)), tail);
}

/* -exp(A_log) * softplus(a + dt_bias), as in Mamba 2. */
static bt_value log_decay_of(bt_graph *g, bt_value a, bt_shape heads)
{
    bt_value log_rate =
        bt_random_coefficients(g, "log_rate.gain", heads, log_rate_mean, log_rate_std);
    bt_value step = softplus(g, bt_add(g, a, bt_coefficients(g, "time_step.bias", heads, 1)));
    return bt_multiply(g, step, bt_times(g, bt_exp(g, log_rate), -1));
}

bt_value bt_gated_deltanet(bt_graph *g, const bt_model_config *c, bt_value x,
                           const bt_deltanet_options *options)
{
    const bt_linear_options plain = {c->init_std, false};
    const bt_shape input = bt_shape_of(g, x);
    const bt_dim heads = {options->key_heads, BT_ROLE_HEADS};
    const bt_dim group = {options->value_heads / options->key_heads, BT_ROLE_NONE};
    const bt_dim values = {group.size * options->value_dim, BT_ROLE_NONE};
    const bt_dim channels = {2 * options->key_dim + values.size, BT_ROLE_NONE};

    bt_value qkv, z;
    if (options->fused_gate) {
        const bt_dim all = {channels.size + values.size, BT_ROLE_NONE};
        bt_parts parts =
            bt_cut(g, bt_linear(g, "qkvz", x, BT_DIMS(heads, all), plain), -1, channels.size);
        qkv = parts.first;
        z = parts.rest;
    } else {
        qkv = bt_linear(g, "qkv", x, BT_DIMS(heads, channels), plain);
        z = bt_linear(g, "z", x, BT_DIMS(heads, values), plain);
    }
    const bt_dim taps = {options->conv_taps, BT_ROLE_NONE}, pair = {2, BT_ROLE_NONE};
    qkv = bt_causal_conv_silu(
        g, qkv, bt_weight(g, "conv.weight", BT_DIMS(heads, channels, taps), c->init_std));

    const bt_shape gates = BT_DIMS(input.dims[0], input.dims[1], heads, group);
    bt_parts ba = bt_cut(g, bt_linear(g, "ba", x, BT_DIMS(heads, pair, group), plain), -2, 1);
    bt_value beta = bt_sigmoid(g, bt_cast(g, bt_reshape(g, ba.first, gates), BT_F32));
    bt_value a = bt_cast(g, bt_reshape(g, ba.rest, gates), BT_F32);
    bt_value y = bt_gated_delta_rule(g, qkv, log_decay_of(g, a, BT_DIMS(heads, group)), beta,
                                     options->key_dim);

    y = bt_rms_norm_layer(g, "output_norm", y, c->norm_epsilon);
    z = bt_reshape(g, z, bt_shape_of(g, y));
    y = bt_multiply(g, y, bt_multiply(g, z, bt_sigmoid(g, z)));
    return bt_linear(g, "output", y, BT_DIMS(c->embed), plain);
}
