/* Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and optional sliding
 * windows in the later layers. */
#include "models/released.h"

static const bt_field fields[] = {
    {"qkv_bias", .fallback = "true"},
    {"rms_norm_eps", .fallback = "1e-6"},
    {"use_sliding_window", .config_key = "use_sliding_window"},
    {"sliding_window", .config_key = "sliding_window"},
    {"max_window_layers", .config_key = "max_window_layers"},
    {"layer_types", .config_key = "layer_types"},
    {0},
};

/* Published configs describe windows that they do not use. Such a model is stored without them. */
void bt_qwen_settle(bt_config *c)
{
    static const char *const keys[] = {"use_sliding_window", "sliding_window", "max_window_layers",
                                       "layer_types"};
    bool slides = bt_config_flag(c, "use_sliding_window");
    if (slides)
        bt_set_default(c, "max_window_layers", "28");
    else
        bt_config_set(c, "sliding_window", "null");
    if (slides && !bt_config_has(c, "sliding_window"))
        bt_config_refuse(c, "use_sliding_window", "there is no sliding_window; set that too");
    for (size_t layer = 0; layer < bt_config_length(c, "layer_types"); layer++)
        bt_layer_window(c, (int)layer, false);
    for (size_t i = 0; !slides && i < sizeof keys / sizeof *keys; i++)
        bt_config_set(c, keys[i], "null");
    bt_llama_settle(c);
    bt_refuse_experts(c);
}

void bt_qwen_write_windows(const bt_config *config, bt_config *file)
{
    bool slides = bt_config_has(config, "sliding_window");
    bt_config_set(file, "use_sliding_window", slides ? "true" : "false");
    bt_config_copy(file, "layer_types", config, "layer_types");
    if (slides)
        bt_set_default(file, "max_window_layers", "0");
}

static void write_config(const bt_config *config, bt_config *file)
{
    bt_llama_write_variant(config, file,
                           (bt_llama_variant){.qkv_bias_alone = true, .windows = true});
    bt_qwen_write_windows(config, file);
}

const bt_family bt_family_qwen2 = {
    sizeof(bt_family),
    "qwen2",
    BT_LLAMA_MEMBERS,
    .fields = {fields, bt_llama_config_fields, bt_released_fields, bt_inert_fields},
    .settle = bt_qwen_settle,
    .huggingface_class = "Qwen2ForCausalLM",
    .weights = {bt_transformer_weights},
    .read_config = bt_llama_read_config,
    .write_config = write_config,
    .released_as = "llama",
};
