/* Llama: rotary positions, grouped queries, RMS norm, and a SwiGLU network. */
#include "blutrain/model.h"
#include "blutrain/nn.h"

static const double deviation = 0.02;

static bt_value attend(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions)
{
    const bt_linear_options options = {deviation, c->bias};
    bt_scope_begin(g, "attention");
    x = bt_rms_norm_layer(g, "norm", x, c->norm_epsilon);
    x = bt_linear(g, "qkv", x, BT_DIMS(c->kv_heads, c->qkv, c->head), options);
    x = bt_rope(g, x, positions, c->rope_base);
    x = bt_attention(g, x, BT_MASK_CAUSAL, c->dropout);
    x = bt_linear(g, "output", x, BT_DIMS(c->embed), options);
    x = bt_dropout(g, "dropout", x, c->dropout);
    bt_scope_end(g);
    return x;
}

static bt_value feed_forward(bt_graph *g, const bt_model_config *c, bt_value x)
{
    const bt_linear_options options = {deviation, c->bias};
    bt_scope_begin(g, "ffn");
    x = bt_rms_norm_layer(g, "norm", x, c->norm_epsilon);
    x = bt_activated_linear(g, "up", x, c->ffn, c->activation, options);
    x = bt_linear(g, "down", x, BT_DIMS(c->embed), options);
    x = bt_dropout(g, "dropout", x, c->dropout);
    bt_scope_end(g);
    return x;
}

bt_prediction bt_llama(bt_graph *g, const bt_model_config *c, bt_value tokens, bt_value positions)
{
    bt_value words = bt_table(g, "tokens", c->vocab, c->embed, deviation);
    bt_value x = bt_embedding(g, words, tokens);
    for (int layer = 0; layer < c->layers; layer++) {
        bt_block_begin(g, "layer", layer);
        x = bt_add(g, x, attend(g, c, x, positions));
        x = bt_add(g, x, feed_forward(g, c, x));
        bt_scope_end(g);
    }
    x = bt_rms_norm_layer(g, "norm", x, c->norm_epsilon);
    return (bt_prediction){x, c->tied ? words : bt_table(g, "head", c->vocab, c->embed, deviation)};
}
