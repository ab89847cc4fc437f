/* GPT-2: learned positions, layer norm, and a GELU network. */
#include <math.h>

#include "blutrain/model.h"
#include "blutrain/nn.h"

static const double deviation = 0.02;

/* Layers that write to the residual stream start smaller, so that its variance does not grow
 * with depth. */
static bt_linear_options residual(const bt_model_config *c)
{
    return (bt_linear_options){deviation / sqrt(2.0 * c->layers), c->bias};
}

static bt_value attend(bt_graph *g, const bt_model_config *c, bt_value x)
{
    bt_scope_begin(g, "attention");
    x = bt_layer_norm_layer(g, "norm", x, c->norm_epsilon, c->bias);
    x = bt_linear(g, "qkv", x, BT_DIMS(c->kv_heads, c->qkv, c->head),
                  (bt_linear_options){deviation, c->qkv_bias});
    x = bt_attention(g, x, BT_MASK_CAUSAL, c->dropout);
    x = bt_linear(g, "output", x, BT_DIMS(c->embed), residual(c));
    x = bt_dropout(g, "dropout", x, c->dropout);
    bt_scope_end(g);
    return x;
}

static bt_value feed_forward(bt_graph *g, const bt_model_config *c, bt_value x)
{
    bt_scope_begin(g, "ffn");
    x = bt_layer_norm_layer(g, "norm", x, c->norm_epsilon, c->bias);
    x = bt_activated_linear(g, "up", x, c->ffn, c->activation,
                            (bt_linear_options){deviation, c->bias});
    x = bt_linear(g, "down", x, BT_DIMS(c->embed), residual(c));
    x = bt_dropout(g, "dropout", x, c->dropout);
    bt_scope_end(g);
    return x;
}

bt_prediction bt_gpt2(bt_graph *g, const bt_model_config *c, bt_value tokens, bt_value positions)
{
    bt_value words = bt_table(g, "tokens", c->vocab, c->embed, deviation);
    bt_value places = bt_table(g, "positions", c->context, c->embed, deviation);
    bt_value x = bt_embedding(g, words, tokens);
    x = bt_add(g, x, bt_embedding(g, places, positions));
    x = bt_dropout(g, "dropout", x, c->dropout);
    for (int layer = 0; layer < c->layers; layer++) {
        bt_block_begin(g, "layer", layer);
        x = bt_add(g, x, attend(g, c, x));
        x = bt_add(g, x, feed_forward(g, c, x));
        bt_scope_end(g);
    }
    x = bt_layer_norm_layer(g, "norm", x, c->norm_epsilon, c->bias);
    return (bt_prediction){x, c->tied ? words : bt_table(g, "head", c->vocab, c->embed, deviation)};
}
