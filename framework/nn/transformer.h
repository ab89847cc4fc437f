/* The blocks of a decoder-only transformer, from which the built-in families are composed. Each
 * makes its parameters in the current scope, under the names that bt_transformer_weights maps. */
#ifndef BT_NN_TRANSFORMER_H
#define BT_NN_TRANSFORMER_H

#include "blutrain/model.h"
#include "blutrain/nn.h"

typedef enum {
    BT_QK_NORM_NONE,
    BT_QK_NORM_PER_HEAD,     /* over head_dim, as in Qwen3 */
    BT_QK_NORM_ACROSS_HEADS, /* over all heads together, as in OLMo 2 */
} bt_qk_norm;

typedef struct {
    bool qkv_bias, output_bias;
    bt_qk_norm qk_norm;
    bt_rope_table rope; /* of width 0 for no RoPE */
    bt_attention_options attention;
} bt_self_attention_options;

/* Causal attention with RoPE, and the config's attention_bias and attention_dropout. */
bt_self_attention_options bt_self_attention_options_of(const bt_model_config *c);

bt_value bt_self_attention(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions,
                           const bt_self_attention_options *options);

bt_value bt_mlp(bt_graph *g, const bt_model_config *c, bt_value x, bt_dim intermediate);

/* A router and its experts, with the load-balancing loss that the config asks for. */
bt_value bt_moe(bt_graph *g, const bt_model_config *c, bt_value x, bt_dim intermediate,
                bt_routing_options routing);

/* RMSNorm. With the config's zero_centred_norms it multiplies by 1 + weight. */
bt_value bt_model_norm(bt_graph *g, const bt_model_config *c, const char *name, bt_value x);

typedef bt_value bt_feed_forward(bt_graph *g, const bt_model_config *c, int layer, bt_value x);
bt_feed_forward bt_dense_feed_forward;

/* Llama's block: x + attention(norm(x)), and then x + feed_forward(norm(x)). */
bt_value bt_pre_norm_block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                           bt_value positions, const bt_self_attention_options *attention,
                           bt_feed_forward *feed_forward);

typedef bt_value bt_block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                          bt_value positions);

typedef struct {
    bt_block *block;
    double embedding_scale; /* 0 for none */
    bool trains_padding;    /* pad_token_id is a token like any other */
    bt_value (*final_norm)(bt_graph *g, const bt_model_config *c, const char *name, bt_value x);
} bt_transformer_parts;

/* The embedding, the blocks, the final norm (bt_model_norm if none is given) and the head. */
bt_prediction bt_transformer(bt_graph *g, const bt_model_config *c, bt_value tokens,
                             bt_value positions, bt_transformer_parts parts);

#endif
