/* Llama: rotary positions, grouped queries, RMS norm, and a SwiGLU network. Qwen adds biases or
 * norms to its queries and keys, and Mixtral has a mixture of such networks. */
#include "blutrain/model.h"
#include "blutrain/nn.h"

static const double deviation = 0.02;

static bt_value norm_queries_and_keys(bt_graph *g, const bt_model_config *c, bt_value qkv)
{
    const int members = -2;
    bt_parts queries = bt_cut(g, qkv, members, c->qkv.size - 2);
    bt_parts key = bt_cut(g, queries.rest, members, 1);
    bt_value q = bt_rms_norm_layer(g, "query_norm", queries.first, c->norm_epsilon);
    bt_value k = bt_rms_norm_layer(g, "key_norm", key.first, c->norm_epsilon);
    return bt_concatenate(g, q, bt_concatenate(g, k, key.rest, members), members);
}

static bt_value attend(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions)
{
    const bt_linear_options options = {deviation, c->bias};
    bt_scope_begin(g, "attention");
    x = bt_rms_norm_layer(g, "norm", x, c->norm_epsilon);
    x = bt_linear(g, "qkv", x, BT_DIMS(c->kv_heads, c->qkv, c->head),
                  (bt_linear_options){deviation, c->qkv_bias});
    if (c->qk_norm)
        x = norm_queries_and_keys(g, c, x);
    x = bt_rope(g, x, positions, c->rope);
    x = bt_attention(g, x, BT_MASK_CAUSAL, c->dropout);
    x = bt_linear(g, "output", x, BT_DIMS(c->embed), options);
    x = bt_dropout(g, "dropout", x, c->dropout);
    bt_scope_end(g);
    return x;
}

static bt_value dense(bt_graph *g, const bt_model_config *c, bt_value x)
{
    const bt_linear_options options = {deviation, c->bias};
    x = bt_activated_linear(g, "up", x, c->ffn, c->activation, options);
    return bt_linear(g, "down", x, BT_DIMS(c->embed), options);
}

static bt_value mixture(bt_graph *g, const bt_model_config *c, bt_value x)
{
    const bt_dim scores = {c->experts.size, BT_ROLE_NONE}, pair = {2, BT_ROLE_NONE};
    bt_value logits =
        bt_linear(g, "router", x, BT_DIMS(scores), (bt_linear_options){deviation, false});
    bt_routing routing = bt_route(g, logits, c->top_k);
    if (c->router_loss > 0)
        bt_add_to_loss(g, bt_times(g, routing.imbalance, c->router_loss / c->layers));
    bt_value up = bt_weight(g, "up.weight", BT_DIMS(c->experts, c->ffn, pair, c->embed), deviation);
    bt_value down = bt_weight(g, "down.weight", BT_DIMS(c->experts, c->embed, c->ffn), deviation);
    return bt_experts(g, x, routing, up, down);
}

static bt_value feed_forward(bt_graph *g, const bt_model_config *c, bt_value x)
{
    bt_scope_begin(g, "ffn");
    x = bt_rms_norm_layer(g, "norm", x, c->norm_epsilon);
    x = c->experts.size > 0 ? mixture(g, c, x) : dense(g, c, x);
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
