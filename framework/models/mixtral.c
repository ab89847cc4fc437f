/* Mixtral: Llama with a softmax-routed mixture of experts, and an optional sliding window. */
#include "models/released.h"

static const bt_field fields[] = {
    {"num_key_value_heads", .fallback = "8"},
    {"rope_theta", .fallback = "1e6"},
    {"num_local_experts", .fallback = "8", .config_key = "num_local_experts"},
    {"num_experts_per_tok", .config_key = "num_experts_per_tok"},
    {"router_loss", .fallback = "0.001", .config_key = "router_aux_loss_coef"},
    {"sliding_window", .config_key = "sliding_window"},
    {"router_jitter_noise", BT_FIELD_REAL, "0", .flags = BT_FIELD_ONLY_DEFAULT},
    {"output_router_logits", BT_FIELD_ANY, .flags = BT_FIELD_FREE},
    {0},
};

const bt_weight_rule bt_mixtral_weights[] = {
    {BT_IN_LAYER("ffn.router", "block_sparse_moe.gate.*")},
    {BT_IN_LAYER("ffn.up", "block_sparse_moe.experts.@.w1.*"), BT_GATE_ROWS, .of_experts = true},
    {BT_IN_LAYER("ffn.up", "block_sparse_moe.experts.@.w3.*"), BT_UP_ROWS, .of_experts = true},
    {BT_IN_LAYER("ffn.down", "block_sparse_moe.experts.@.w2.*"), .of_experts = true},
    {BT_IN_LAYER("ffn.router", "mlp.gate.*"), .alternative = true},
    {BT_IN_LAYER("ffn.up", "mlp.experts.gate_up_proj"), BT_GATE_UP_ROWS, .of_experts = true,
     .alternative = true},
    {BT_IN_LAYER("ffn.down", "mlp.experts.down_proj"), .of_experts = true, .alternative = true},
    {0},
};

static void read_config(const bt_config *file, bt_config *config)
{
    /* A window that spans the context is none, as which the first release stored it. */
    if (bt_config_has(file, "max_position_embeddings") &&
        bt_config_real(file, "sliding_window") >= bt_config_real(file, "max_position_embeddings"))
        bt_config_set(config, "sliding_window", "null");
    bt_llama_read_config(file, config);
}

static void write_config(const bt_config *config, bt_config *file)
{
    bool all_slide =
        !bt_config_has(config, "layer_types") && !bt_config_integer(config, "max_window_layers");
    bt_llama_write_variant(config, file, (bt_llama_variant){.windows = all_slide});
    bt_config_copy(file, "sliding_window", config, "sliding_window");
}

const bt_family bt_family_mixtral = {
    sizeof(bt_family),
    "mixtral",
    BT_LLAMA_MEMBERS,
    .fields = {fields, bt_llama_config_fields, bt_released_fields, bt_inert_fields},
    .settle = bt_moe_settle,
    .huggingface_class = "MixtralForCausalLM",
    .weights = {bt_mixtral_weights, bt_transformer_weights},
    .read_config = read_config,
    .write_config = write_config,
    .released_as = "moe",
};
