#include "nn/transformer_config.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "nn/rope_config.h"

const char *const bt_layer_type_names[] = {"full_attention", "sliding_attention", NULL};

const bt_field bt_transformer_fields[] = {
    {"num_hidden_layers", BT_FIELD_INTEGER, "32", "Transformer blocks.", 1, 1024,
     .alias = "layers"},
    {"hidden_size", BT_FIELD_INTEGER, "4096", "The size of the residual stream.", 1, 131072,
     .alias = "width"},
    {"num_attention_heads", BT_FIELD_INTEGER, "32", "Query heads.", 1, 1024, .alias = "heads"},
    {"num_key_value_heads", BT_FIELD_INTEGER, NULL, "KV heads; fewer than the query heads is GQA.",
     1, 1024, .flags = BT_FIELD_NULLABLE, .derived = "num_attention_heads", .alias = "kv_heads"},
    {"head_dim", BT_FIELD_INTEGER, NULL, "The size of one head.", 1, 256,
     .derived = "hidden_size / num_attention_heads", .alias = "head_width"},
    {"intermediate_size", BT_FIELD_INTEGER, "11008", "The size of a dense MLP.", 1, 1048576,
     .alias = "hidden"},
    {"vocab_size", BT_FIELD_INTEGER, "32000",
     "The number of token ids; auto takes the tokenizer's.", 1, 16777216, .flags = BT_FIELD_AUTO,
     .alias = "vocab"},
    {"max_position_embeddings", BT_FIELD_INTEGER, "2048", "The longest sequence that it can read.",
     1, 16777216, .alias = "context"},
    {"hidden_act", BT_FIELD_WORD, "silu", "The activation of the MLP's gate.",
     .choices = BT_ONE_OF("silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")},
    {"tie_word_embeddings", BT_FIELD_FLAG, "false", "Whether the output head is the embedding.",
     .alias = "tied"},
    {"rms_norm_eps", BT_FIELD_REAL, "1e-6", "Added to the variance in each norm.", 1e-30, 1,
     .alias = "norm_eps"},
    {"rope_theta", BT_FIELD_REAL, "10000", "The base of RoPE's frequencies.", 1, INFINITY,
     .alias = "rope_base"},
    {"rope_parameters", BT_FIELD_MAPPING, NULL,
     "RoPE scaling, with a rope_type of linear, llama3 or yarn. Also `rope_scaling`.",
     .flags = BT_FIELD_NULLABLE, .config_key = "rope_scaling"},
    {"partial_rotary_factor", BT_FIELD_REAL, "1", .flags = BT_FIELD_ONLY_DEFAULT},
    {"attention_dropout", BT_FIELD_REAL, "0", "Dropout on the attention probabilities.", 0, 1,
     .flags = BT_FIELD_BELOW_MOST},
    {"dropout", BT_FIELD_REAL, "0", "Dropout on each sublayer's output, and on those too.", 0, 1,
     .flags = BT_FIELD_BELOW_MOST | BT_FIELD_NOT_IN_CONFIG},
    {"pad_token_id", BT_FIELD_INTEGER, NULL, "The token whose embedding is not trained.", -16777216,
     16777216, .flags = BT_FIELD_NULLABLE | BT_FIELD_GUARDED},
    {"initializer_range", BT_FIELD_REAL, "0.02", "The standard deviation of fresh weights.", 0,
     INFINITY, .flags = BT_FIELD_FREE, .spec_key = "init_std"},
    {"router_loss", BT_FIELD_REAL, NULL, "The weight of an MoE's load-balancing loss.", 0, INFINITY,
     .flags = BT_FIELD_GUARDED | BT_FIELD_NOT_IN_CONFIG,
     .derived = "router_aux_loss_coef with output_router_logits, else 0"},
    {0},
};

const bt_field bt_moe_fields[] = {
    BT_ROUTER_FIELDS,
    BT_EXPERT_SIZE_FIELD,
    {"norm_topk_prob", BT_FIELD_FLAG, "false", .help = "Whether a token's gates sum to 1."},
    {0},
};

const bt_field bt_inert_fields[] = {
    BT_INERT_FIELD("bos_token_id"),   BT_INERT_FIELD("eos_token_id"),
    BT_INERT_FIELD("pad_token_id"),   BT_INERT_FIELD("use_cache"),
    BT_INERT_FIELD("pretraining_tp"), {0},
};

const bt_weight_rule bt_transformer_weights[] = {
    {"tokens", .tensor = "model.embed_tokens.*"},
    {BT_IN_LAYER("attention.norm", "input_layernorm.*")},
    {BT_IN_LAYER("attention.qkv", "self_attn.q_proj.*"), BT_QUERY_ROWS},
    {BT_IN_LAYER("attention.qkv", "self_attn.k_proj.*"), BT_KEY_ROWS},
    {BT_IN_LAYER("attention.qkv", "self_attn.v_proj.*"), BT_VALUE_ROWS},
    {BT_IN_LAYER("attention.query_norm", "self_attn.q_norm.*")},
    {BT_IN_LAYER("attention.key_norm", "self_attn.k_norm.*")},
    {BT_IN_LAYER("attention.output", "self_attn.o_proj.*")},
    {BT_IN_LAYER("ffn.norm", "post_attention_layernorm.*")},
    {BT_IN_LAYER("ffn.up", "mlp.gate_proj.*"), BT_GATE_ROWS},
    {BT_IN_LAYER("ffn.up", "mlp.up_proj.*"), BT_UP_ROWS},
    {BT_IN_LAYER("ffn.down", "mlp.down_proj.*")},
    {"norm", .tensor = "model.norm.*"},
    {"head", .tensor = "lm_head.*"},
    {0},
};

const bt_weight_rule bt_post_norm_weights[] = {
    {BT_IN_LAYER("attention.post_norm", "post_attention_layernorm.*")},
    {BT_IN_LAYER("ffn.norm", "pre_feedforward_layernorm.*")},
    {BT_IN_LAYER("ffn.post_norm", "post_feedforward_layernorm.*")},
    {0},
};

/* transformers 5 holds the experts in two tensors, and can save them so. */
const bt_weight_rule bt_moe_weights[] = {
    {BT_IN_LAYER("ffn.router", "mlp.gate.*")},
    {BT_IN_LAYER("ffn.up", "mlp.experts.@.gate_proj.*"), BT_GATE_ROWS, .of_experts = true},
    {BT_IN_LAYER("ffn.up", "mlp.experts.@.up_proj.*"), BT_UP_ROWS, .of_experts = true},
    {BT_IN_LAYER("ffn.down", "mlp.experts.@.down_proj.*"), .of_experts = true},
    {BT_IN_LAYER("ffn.up", "mlp.experts.gate_up_proj"), BT_GATE_UP_ROWS, .of_experts = true,
     .alternative = true},
    {BT_IN_LAYER("ffn.down", "mlp.experts.down_proj"), .of_experts = true, .alternative = true},
    {0},
};

void bt_settle_heads(bt_config *c)
{
    int64_t heads = bt_config_integer(c, "num_attention_heads");
    int64_t hidden = bt_config_integer(c, "hidden_size");
    if (!bt_config_has(c, "num_key_value_heads"))
        bt_config_set(c, "num_key_value_heads", "%" PRId64, heads);
    int64_t kv_heads = bt_config_integer(c, "num_key_value_heads");
    if (!heads)
        return;
    if (heads % kv_heads)
        bt_config_refuse(c, "num_key_value_heads", "%" PRId64 " must divide the %" PRId64 " heads",
                         kv_heads, heads);
    if (bt_config_has(c, "head_dim"))
        return;
    if (hidden % heads)
        bt_config_refuse(c, "num_attention_heads",
                         "%" PRId64 " does not divide the width of %" PRId64
                         "; change one, or set model.head_dim",
                         heads, hidden);
    if (hidden / heads > 2 * BT_ROPE_PAIRS_MAX)
        bt_config_refuse(c, "num_attention_heads",
                         "each head would be %" PRId64 " wide, and the limit is %d; use more heads",
                         hidden / heads, 2 * BT_ROPE_PAIRS_MAX);
    bt_config_set(c, "head_dim", "%" PRId64, hidden / heads);
}

void bt_settle_experts(bt_config *c)
{
    int64_t experts = bt_config_integer(c, "num_local_experts");
    if (bt_config_integer(c, "num_experts_per_tok") > experts)
        bt_config_refuse(c, "num_experts_per_tok", "there are only %" PRId64 " experts; lower it",
                         experts);
}

void bt_check_per_layer(const bt_config *c, const char *field)
{
    size_t layers = (size_t)bt_config_integer(c, "num_hidden_layers");
    if (bt_config_has(c, "%s", field) && bt_config_length(c, "%s", field) != layers)
        bt_config_refuse(c, field, "it has %zu values for %zu layers; give one for each, or null",
                         bt_config_length(c, "%s", field), layers);
}

int64_t bt_layer_window(const bt_config *c, int layer, bool slides)
{
    bool is_listed = bt_config_has(c, "layer_types");
    if (is_listed)
        slides = strcmp(bt_config_word(c, "layer_types.%d", layer), "sliding_attention") == 0;
    int64_t window = slides ? bt_config_integer(c, "sliding_window") : 0;
    if (is_listed && slides && !window)
        bt_config_refuse(c, "layer_types",
                         "it has sliding_attention, and there is no window; set "
                         "sliding_window, and use_sliding_window if there is one");
    return window;
}

bool bt_layer_has_experts(const bt_config *c, int layer)
{
    if (bt_config_has(c, "first_k_dense_replace"))
        return layer >= bt_config_integer(c, "first_k_dense_replace");
    if (!bt_config_has(c, "decoder_sparse_step"))
        return true;
    for (size_t i = 0; i < bt_config_length(c, "mlp_only_layers"); i++)
        if (bt_config_integer(c, "mlp_only_layers.%zu", i) == layer)
            return false;
    return (layer + 1) % bt_config_integer(c, "decoder_sparse_step") == 0;
}

/* Each of those layers asks, so counting them one by one would be quadratic. */
int64_t bt_layers_with_experts(const bt_config *c, int layers)
{
    if (bt_config_has(c, "first_k_dense_replace")) {
        const int64_t dense = bt_config_integer(c, "first_k_dense_replace");
        return dense < layers ? layers - dense : 0;
    }
    if (!bt_config_has(c, "decoder_sparse_step"))
        return layers;
    const int64_t step = bt_config_integer(c, "decoder_sparse_step");
    int64_t count = layers / step;
    for (size_t i = 0; i < bt_config_length(c, "mlp_only_layers"); i++) {
        const int64_t dense = bt_config_integer(c, "mlp_only_layers.%zu", i);
        size_t first = 0;
        while (bt_config_integer(c, "mlp_only_layers.%zu", first) != dense)
            first++;
        count -= first == i && dense >= 0 && dense < layers && (dense + 1) % step == 0;
    }
    return count;
}

void bt_transformer_settle(bt_config *c)
{
    bt_settle_heads(c);
    bt_check_per_layer(c, "layer_types");
    if (bt_config_has(c, "num_local_experts"))
        bt_settle_experts(c);
    bool balances =
        bt_config_has(c, "output_router_logits") && bt_config_flag(c, "output_router_logits");
    if (!bt_config_has(c, "router_loss"))
        bt_config_set(c, "router_loss", "%.17e",
                      balances ? bt_config_real(c, "router_aux_loss_coef") : 0);
}

void bt_transformer_read_config(const bt_config *file, bt_config *fields)
{
    (void)file;
    bt_rope_read_config(fields);
}

void bt_transformer_write_config(const bt_config *fields, bt_config *file)
{
    /* A family's default may lie past a vocabulary of the user's, which transformers refuses. */
    if (bt_config_integer(file, "pad_token_id") >= bt_config_integer(file, "vocab_size"))
        bt_config_set(file, "pad_token_id", "null");
    bt_rope_write_config(fields, file);
}

/* Such a family reads a plain mapping only under the older key. */
void bt_write_config_by_layer_type(const bt_config *fields, bt_config *file)
{
    bt_rope_write_config(fields, file);
    if (!bt_rope_is_by_layer_type(fields))
        bt_config_set(file, "rope_parameters", "null");
}
