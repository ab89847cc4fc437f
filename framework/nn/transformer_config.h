/* The fields, checks and Hugging Face weight names that most families share. A family lists its own
 * tables first, and these after them. */
#ifndef BT_NN_TRANSFORMER_CONFIG_H
#define BT_NN_TRANSFORMER_CONFIG_H

#include <math.h>

#include "blutrain/model.h"

extern const bt_field bt_transformer_fields[], bt_moe_fields[];

/* Keys of config.json that change nothing in training, so that a spec may have them too. */
extern const bt_field bt_inert_fields[];

#define BT_INERT_FIELD(key)                                                                        \
    {                                                                                              \
        key, BT_FIELD_ANY, .flags = BT_FIELD_FREE                                                  \
    }

/* Rows that several families' own tables have. */
#define BT_PARTIAL_ROPE_FIELD(fallback)                                                            \
    {                                                                                              \
        "partial_rotary_factor", BT_FIELD_REAL, fallback,                                          \
            "The share of a head that RoPE rotates.", .least = 0, .most = 1                        \
    }
#define BT_ATTENTION_BIAS_FIELD(fallback)                                                          \
    {                                                                                              \
        "attention_bias", BT_FIELD_FLAG, fallback,                                                 \
            .help = "Whether attention's projections have biases."                                 \
    }
#define BT_SLIDING_WINDOW_FIELD(fallback)                                                          \
    {                                                                                              \
        "sliding_window", BT_FIELD_INTEGER, fallback,                                              \
            "The keys that a query of a sliding layer sees, with its own; null for all.", 0,       \
            1 << 30, .flags = BT_FIELD_NULLABLE                                                    \
    }
/* clang-format off */
#define BT_ROUTER_FIELDS                                                                           \
    {"num_local_experts", BT_FIELD_INTEGER, "128", "The routed experts of each MoE layer.", 1,     \
     1024, .alias = "experts"},                                                                    \
    {"num_experts_per_tok", BT_FIELD_INTEGER, "8", "The experts that each token goes to.", 1, 16,  \
     .alias = "top_k"},                                                                            \
    {"output_router_logits", BT_FIELD_FLAG, "false",                                               \
     "It makes the next key router_loss's default.", .flags = BT_FIELD_FREE},                      \
    {"router_aux_loss_coef", BT_FIELD_REAL, "0.001", "See router_loss.", 0, INFINITY,              \
     .flags = BT_FIELD_FREE}
/* clang-format on */
#define BT_EXPERT_SIZE_FIELD                                                                       \
    {                                                                                              \
        "moe_intermediate_size", BT_FIELD_INTEGER, "1408", "The size of each expert.",             \
            .least = 1, .most = 1048576                                                            \
    }
extern const char *const bt_layer_type_names[];
#define BT_LAYER_TYPES_FIELD(rule)                                                                 \
    {                                                                                              \
        "layer_types", BT_FIELD_WORD, NULL, "Each layer's kind of attention.",                     \
            .choices = bt_layer_type_names, .flags = BT_FIELD_LIST | BT_FIELD_NULLABLE,            \
            .derived = (rule)                                                                      \
    }

/* Derives num_key_value_heads and head_dim, and checks them. */
void bt_settle_heads(bt_config *c);
void bt_settle_experts(bt_config *c);

/* A list must have a value for each layer, if it is set. */
void bt_check_per_layer(const bt_config *c, const char *field);

/* The config's window for that layer, or 0. Without layer_types, `slides` decides. */
int64_t bt_layer_window(const bt_config *c, int layer, bool slides);

/* By DeepSeek's first_k_dense_replace, or Qwen's decoder_sparse_step and mlp_only_layers. */
bool bt_layer_has_experts(const bt_config *c, int layer);
int64_t bt_layers_with_experts(const bt_config *c, int layers);

/* The hooks of a family whose fields are those of its config.json. */
void bt_transformer_settle(bt_config *c);
void bt_transformer_read_config(const bt_config *file, bt_config *fields);
void bt_transformer_write_config(const bt_config *fields, bt_config *file);

/* In place of the last, for a family that uses bt_rope_of_layer_type. */
void bt_write_config_by_layer_type(const bt_config *fields, bt_config *file);

#define BT_TRANSFORMER_HOOKS                                                                       \
    .weight_prefix = "model.", .ignored_tensors = "*.rotary_emb.inv_freq",                         \
    .read_config = bt_transformer_read_config

/* Llama's names; and those of Qwen's and DeepSeek's routers and experts. */
extern const bt_weight_rule bt_transformer_weights[], bt_moe_weights[];
extern const bt_weight_rule
    bt_post_norm_weights[]; /* of blocks that norm their sublayers' outputs */

/* For rules: a parameter and a tensor of each layer, and how the tensor lies in the parameter. */
#define BT_IN_LAYER(ours, theirs) .parameter = "layer.#." ours, .tensor = "model.layers.#." theirs
#define BT_QUERY_ROWS .output_dims = 3, .ranges = {{0, -2}}
#define BT_KEY_ROWS .output_dims = 3, .ranges = {{-2, -1}}
#define BT_VALUE_ROWS .output_dims = 3, .ranges = {{-1, 0}}
#define BT_QKV_ROWS .output_dims = 3, .ranges = {{0, -2}, {-2, -1}, {-1, 0}}
#define BT_GATE_ROWS .output_dims = 2, .ranges = {{0, 1}}
#define BT_UP_ROWS .output_dims = 2, .ranges = {{1, 2}}
#define BT_GATE_UP_ROWS .output_dims = 2, .ranges = {{0, 1}, {1, 2}}

#endif
