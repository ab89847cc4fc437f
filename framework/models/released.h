/* What the first release's families share: gpt2, llama, moe, cnn-bilstm and library, and qwen2,
 * qwen3 and mixtral, which it stored as llama and moe. Its stored specs hold every one of these
 * keys, so each of those families accepts them all. New families start from
 * nn/transformer_config.h. */
#ifndef BT_MODELS_RELEASED_H
#define BT_MODELS_RELEASED_H

#include "nn/transformer.h"
#include "nn/transformer_config.h"

extern const bt_field bt_released_fields[];

/* Those of them that Llama's config.json has. */
extern const bt_field bt_llama_config_fields[];

void bt_set_default(bt_config *c, const char *field, const char *json);

/* After a family's own defaults: what all of them derive and check. */
void bt_released_settle(bt_config *c, bool has_rope);
void bt_refuse_experts(const bt_config *c);

/* A config as the first release's callers make it, completed. */
bt_model_config bt_released_config(const bt_model_config *c);

/* Llama, with the flags that the first release gave it. */
bt_architecture bt_llama_build;
void bt_llama_settle(bt_config *c);
void bt_moe_settle(bt_config *c);
void bt_qwen_settle(bt_config *c);
void bt_llama_read_config(const bt_config *file, bt_config *fields);
void bt_qwen_write_windows(const bt_config *config, bt_config *file);

/* What tells apart the model_types that llama and moe can be exported as. */
typedef struct {
    bool qk_norm, windows;
    bool biases, qkv_bias_alone;
} bt_llama_variant;

/* Refuses a model that the variant cannot hold. */
void bt_llama_write_variant(const bt_config *fields, bt_config *file, bt_llama_variant variant);

#define BT_LLAMA_MEMBERS                                                                           \
    .build = bt_llama_build, .weight_prefix = "model.", .ignored_tensors = "*.rotary_emb.inv_freq"

extern const bt_weight_rule bt_mixtral_weights[]; /* which name the modules of `moe` too */

#endif
