/* The blocks of a decoder-only transformer, from which the built-in families are composed. Each
 * makes its parameters in the current scope, under the names that bt_transformer_weights maps. */
#ifndef BT_NN_TRANSFORMER_H
#define BT_NN_TRANSFORMER_H

#include "blutrain/model.h"
#include "blutrain/nn.h"
#include "nn/rope_config.h"

/* Wherever one is asked for, NULL means RMSNorm. */
typedef bt_value bt_norm(bt_graph *g, const bt_model_config *c, const char *name, bt_value x);
bt_norm bt_zero_centred_norm; /* RMSNorm that multiplies by 1 + weight, as in Gemma */

typedef enum {
    BT_QK_NORM_NONE,
    BT_QK_NORM_PER_HEAD,     /* over head_dim, as in Qwen3 */
    BT_QK_NORM_ACROSS_HEADS, /* over all heads together, as in OLMo 2 */
} bt_qk_norm;

typedef struct {
    bool qkv_bias, output_bias;
    bool sinks; /* a learned one for each head */
    bt_qk_norm qk_norm;
    bt_norm *head_norm;          /* for BT_QK_NORM_PER_HEAD */
    bt_rope_table rope;          /* of width 0 for no RoPE */
    const bt_longrope *longrope; /* or NULL; it takes the place of `rope` */
    bt_attention_options attention;
} bt_self_attention_options;

typedef bt_value bt_token_mixer(bt_graph *g, const bt_model_config *c, bt_value x,
                                bt_value positions, const bt_self_attention_options *options);
bt_token_mixer bt_self_attention;

/* What lies between its two projections: QK norm, RoPE and attention, of a packed tensor. */
bt_value bt_attend_heads(bt_graph *g, const bt_model_config *c, bt_value x, bt_value positions,
                         const bt_self_attention_options *options);

bt_value bt_mlp(bt_graph *g, const bt_model_config *c, bt_value x, bt_dim intermediate);

/* A router and its experts, with the load-balancing loss that the config asks for. */
bt_value bt_moe(bt_graph *g, const bt_model_config *c, bt_value x, bt_dim intermediate,
                bt_routing_options routing);

typedef struct {
    bt_routing_options routing;
    bool biases;      /* of the router and of the experts */
    bool fp32_logits; /* the router's, whose rounding would tie many of hundreds of experts */
    double limit;     /* of clamped SwiGLU; 0 for the plain one */
} bt_moe_options;

bt_value bt_moe_with(bt_graph *g, const bt_model_config *c, bt_value x, bt_dim intermediate,
                     bt_moe_options options);

typedef bt_value bt_feed_forward(bt_graph *g, const bt_model_config *c, int layer, bt_value x);

typedef struct {
    bt_self_attention_options attention;
    bt_feed_forward *feed_forward; /* NULL for bt_mlp */
    bt_norm *norm;
    bool no_pre_norm, post_norm; /* of each sublayer's input, and of its output */
    double residual_scale;       /* of each sublayer's output; 0 for none */
    bt_token_mixer *token_mixer; /* NULL for bt_self_attention */
} bt_block_options;

/* Llama's block, with the config's attention_bias and attention_dropout. */
bt_block_options bt_block_options_of(const bt_model_config *c, bt_rope_table rope);
bt_rope_table bt_rope_of(const bt_model_config *c);

/* x + attention(norm(x)), and then x + feed_forward(norm(x)). */
bt_value bt_transformer_block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                              bt_value positions, const bt_block_options *options);

typedef bt_value bt_block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                          bt_value positions);

typedef struct {
    bt_block *block;
    double embedding_scale; /* 0 for none */
    bool trains_padding;    /* pad_token_id is a token like any other */
    bool drops_embedding;   /* dropout applies to it too */
    bt_norm *final_norm;
} bt_transformer_parts;

/* The embedding, the blocks, the final norm and the head. */
bt_prediction bt_transformer(bt_graph *g, const bt_model_config *c, bt_value tokens,
                             bt_value positions, bt_transformer_parts parts);

#endif
