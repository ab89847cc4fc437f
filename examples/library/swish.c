/* A transformer with a norm and an activation of its own. Their gradients, their fused kernels and
 * every parallel mode follow from these lines. */
#include <blutrain/blutrain.h>

enum { SLOPE };

static const double deviation = 0.02;

/* RMS norm whose gain is kept as its distance from 1. */
static bt_value norm(bt_graph *g, const bt_model_config *c, const char *name, bt_value x)
{
    bt_value gain = bt_plus(g, bt_coefficients(g, name, BT_DIMS(c->embed), 0), 1);
    x = bt_cast(g, x, BT_F32);
    bt_value mean_square = bt_mean(g, bt_power(g, x, 2), -1, true);
    x = bt_multiply(g, x, bt_rsqrt(g, bt_plus(g, mean_square, c->norm_epsilon)));
    return bt_multiply(g, x, gain);
}

/* Swish, with a slope that each channel learns. */
static bt_value swish(bt_graph *g, const bt_model_config *c, bt_value x)
{
    bt_value slope = bt_coefficients(g, "slope", BT_DIMS(c->ffn), c->options[SLOPE]);
    return bt_multiply(g, x, bt_sigmoid(g, bt_multiply(g, x, slope)));
}

static bt_value block(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions)
{
    const bt_linear_options plain = {deviation, false};
    bt_value h = norm(g, c, "attention_gain", x);
    h = bt_linear(g, "qkv", h, BT_DIMS(c->kv_heads, c->qkv, c->head), plain);
    h = bt_attention(g, bt_rope(g, h, positions, c->rope), BT_MASK_CAUSAL, c->dropout);
    x = bt_add(g, x, bt_linear(g, "output", h, BT_DIMS(c->embed), plain));

    h = bt_linear(g, "up", norm(g, c, "ffn_gain", x), BT_DIMS(c->ffn), plain);
    return bt_add(g, x, bt_linear(g, "down", swish(g, c, h), BT_DIMS(c->embed), plain));
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    bt_value words = bt_table(g, "tokens", c->vocab, c->embed, deviation);
    bt_value x = bt_embedding(g, words, tokens);
    for (int layer = 0; layer < c->layers; layer++) {
        bt_block_begin(g, "layer", layer);
        x = block(g, c, x, positions);
        bt_scope_end(g);
    }
    return (bt_prediction){norm(g, c, "gain", x), words};
}

const bt_model_library bt_library = {BT_LIBRARY_VERSION, build, {[SLOPE] = {"slope", 1.702}}};
