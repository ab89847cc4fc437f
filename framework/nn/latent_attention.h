/* Multi-head latent attention (MLA, arXiv:2405.04434), by the config's q_lora_rank, kv_lora_rank,
 * qk_nope_head_dim, qk_rope_head_dim and v_head_dim. */
#ifndef BT_NN_LATENT_ATTENTION_H
#define BT_NN_LATENT_ATTENTION_H

#include "nn/transformer.h"

/* The options' RoPE table is as wide as qk_rope_head_dim, and their scale must be set. */
bt_token_mixer bt_latent_attention;

#endif
