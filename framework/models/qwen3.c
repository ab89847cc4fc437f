/* Qwen3: Llama with QK norm, and optional sliding windows in the later layers. */
#include "models/released.h"

static const bt_field fields[] = {
    {"qk_norm", .fallback = "true"},
    {"head_dim", .fallback = "128"},
    {"attention_bias", .config_key = "attention_bias"},
    {"rms_norm_eps", .fallback = "1e-6"},
    {"use_sliding_window", .config_key = "use_sliding_window"},
    {"sliding_window", .config_key = "sliding_window"},
    {"max_window_layers", .config_key = "max_window_layers"},
    {"layer_types", .config_key = "layer_types"},
    {0},
};

static void write_config(const bt_config *config, bt_config *file)
{
    bt_llama_write_variant(config, file, (bt_llama_variant){.qk_norm = true, .windows = true});
    bt_qwen_write_windows(config, file);
}

const bt_family bt_family_qwen3 = {
    sizeof(bt_family),
    "qwen3",
    BT_LLAMA_MEMBERS,
    .fields = {fields, bt_llama_config_fields, bt_released_fields, bt_inert_fields},
    .settle = bt_qwen_settle,
    .huggingface_class = "Qwen3ForCausalLM",
    .weights = {bt_transformer_weights},
    .read_config = bt_llama_read_config,
    .write_config = write_config,
    .released_as = "llama",
};
