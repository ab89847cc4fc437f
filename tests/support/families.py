"""A tiny model of each family, with the settings that set it apart. tests/peers/families.py stores
what transformers makes of them."""

from tests.support.project import ROOT

GOLDEN = ROOT / "tests/models/golden/families"

SIZES = {"hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 64}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 5}
GQA = SIZES | {"num_key_value_heads": 2}
MOE = GQA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
WINDOW = {"sliding_window": 7}
BOTH_KINDS = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 40.0, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 16, "beta_fast": 2.0, "beta_slow": 0.5}
BY_KIND = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 9.0}}
GEMMA = GQA | BOTH_KINDS | {"head_dim": 8, "query_pre_attn_scalar": 3}
LONGROPE = {"rope_type": "longrope", "rope_theta": 30.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.2, 1.5], "long_factor": [1.5, 3.0, 7.0]}
GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
GROUPED |= {"moe_intermediate_size": 6, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5}
MLA = {"q_lora_rank": 10, "kv_lora_rank": 6, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4}
MLA |= {"v_head_dim": 8, "num_key_value_heads": 4, "attention_bias": True, "rms_norm_eps": 1e-2}
HYBRID = {"head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 12}
# DeltaNet's output norm magnifies rounding where a head's output is near 0, in transformers too.
HYBRID |= {"rms_norm_eps": 1e-3}
SHARED = {"shared_expert_intermediate_size": 14}

# The name's first part is the model_type.
CONFIGS = {
    "llama-yarn": GQA
    | {"head_dim": 12, "rope_parameters": YARN, "attention_bias": True, "pad_token_id": None},
    "qwen3-window": GQA
    | WINDOW
    | {
        "head_dim": 4,
        "use_sliding_window": True,
        "max_window_layers": 1,
        "attention_bias": True,
        "pad_token_id": None,
    },
    "mistral": GQA | WINDOW,
    "qwen3_moe": MOE | {"head_dim": 6, "mlp_only_layers": [0]},
    "qwen2_moe": MOE
    | WINDOW
    | {"shared_expert_intermediate_size": 14, "norm_topk_prob": True, "use_sliding_window": True},
    "olmo2": GQA,
    "olmo3": GQA | BOTH_KINDS | {"rope_parameters": BY_KIND},
    "smollm3": GQA
    | WINDOW
    | {"no_rope_layer_interval": 2, "use_sliding_window": True, "mlp_bias": True},
    "granite": GQA
    | {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.5,
    },
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"rope_parameters": BY_KIND},
    "gpt_neox": SIZES | {"num_attention_heads": 2, "rotary_pct": 0.5},
    "phi3": GQA
    | WINDOW
    | {"hidden_size": 32, "rope_parameters": LONGROPE, "original_max_position_embeddings": 5},
    "glm4_moe": GQA | GROUPED | {"head_dim": 8, "use_qk_norm": True, "attention_bias": True},
    "deepseek_v3": SIZES
    | GROUPED
    | MLA
    | {"rope_parameters": YARN | {"mscale": 1.2, "mscale_all_dim": 0.8}, "n_shared_experts": 2},
    "gpt_oss": GQA
    | WINDOW
    | {"head_dim": 6, "intermediate_size": 10, "num_local_experts": 4, "num_experts_per_tok": 2}
    | {"rope_parameters": YARN | {"truncate": False}},
    "qwen3_next": MOE | HYBRID | SHARED | {"full_attention_interval": 2, "mlp_only_layers": [1]},
    "qwen3_5_text": GQA
    | HYBRID
    | {
        "layer_types": ["full_attention", "linear_attention"],
        "partial_rotary_factor": 0.5,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
    },
    "qwen3_5_moe_text": MOE
    | HYBRID
    | SHARED
    | {"full_attention_interval": 2, "linear_num_value_heads": 2},
}


def model_type(name):
    return name.split("-")[0]


# How tests/peers/routing.py balances the experts of glm4_moe, whose layer 1 has them.
BALANCING = {"router_loss": 0.5, "router_bias_rate": 0.03}
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
