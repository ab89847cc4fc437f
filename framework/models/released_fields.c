#include <inttypes.h>
#include <math.h>
#include <stddef.h>
#include <string.h>

#include "models/released.h"

enum { LLAMA_INTERMEDIATE_MULTIPLE = 64 };

/* A family brings a field into its config.json by giving it a config_key. */
#define OWN BT_FIELD_NOT_IN_CONFIG

const bt_field bt_released_fields[] = {
    {"num_hidden_layers", BT_FIELD_INTEGER, NULL, "Transformer blocks, or LSTMs.", 1, 1024,
     .flags = OWN, .spec_key = "layers"},
    {"hidden_size", BT_FIELD_INTEGER, NULL,
     "The size of the residual stream, or the convolution's channels.", 1, 131072, .flags = OWN,
     .spec_key = "width"},
    {"num_attention_heads", BT_FIELD_INTEGER, NULL, "Query heads.", 1, 1024, .flags = OWN,
     .spec_key = "heads"},
    {"num_key_value_heads", BT_FIELD_INTEGER, NULL, "KV heads; fewer than the query heads is GQA.",
     1, 1024, .flags = OWN, .derived = "heads", .spec_key = "kv_heads"},
    {"head_dim", BT_FIELD_INTEGER, NULL, "The size of one head.", 1, 256, .flags = OWN,
     .derived = "width / heads", .spec_key = "head_width"},
    {"intermediate_size", BT_FIELD_INTEGER, NULL,
     "The size of the MLP or of each expert, or of each direction of an LSTM.", 1, 1048576,
     .flags = OWN, .derived = "gpt2: 4 x width; llama: 8/3 x width, rounded up to a multiple of 64",
     .spec_key = "hidden"},
    {"vocab_size", BT_FIELD_INTEGER, "auto", "The number of token ids; auto takes the tokenizer's.",
     1, 16777216, .flags = OWN | BT_FIELD_AUTO, .spec_key = "vocab"},
    {"max_position_embeddings", BT_FIELD_INTEGER, NULL,
     "The longest sequence that the model can read.", 1, 16777216, .flags = OWN,
     .derived = "data.sequence, else 1024", .spec_key = "context"},
    {"activation", BT_FIELD_WORD, NULL, "The MLP's activation; gelu is the exact form.",
     .choices = BT_ONE_OF("gelu_tanh", "gelu", "relu", "swiglu"), .flags = OWN,
     .derived = "gpt2: gelu_tanh; llama: swiglu"},
    {"bias", BT_FIELD_FLAG, NULL, "Whether linear layers and layer norms have biases.",
     .flags = OWN, .derived = "gpt2: true; llama: false"},
    {"qkv_bias", BT_FIELD_FLAG, NULL, "Whether queries, keys and values have biases, as in Qwen2.",
     .flags = OWN, .derived = "model.bias"},
    {"qk_norm", BT_FIELD_FLAG, "false", "Whether llama and moe have QK norm, as in Qwen3.",
     .flags = OWN},
    {"tie_word_embeddings", BT_FIELD_FLAG, NULL, "Whether the output head is the embedding.",
     .flags = OWN, .derived = "gpt2: true; llama: false", .spec_key = "tied"},
    {"dropout", BT_FIELD_REAL, "0", "The dropout rate in training.", 0, 1,
     .flags = OWN | BT_FIELD_BELOW_MOST},
    {"rms_norm_eps", BT_FIELD_REAL, "1e-5", "Added to the variance in each norm.", 1e-30, 1,
     .flags = OWN, .spec_key = "norm_eps"},
    {"initializer_range", BT_FIELD_REAL, NULL, "The standard deviation of fresh weights.", 0,
     INFINITY, .flags = BT_FIELD_FREE, .derived = "the imported config's, else 0.02",
     .spec_key = "init_std"},
    {"rope_theta", BT_FIELD_REAL, "10000", "The base of RoPE's frequencies.", 1, INFINITY,
     .flags = OWN, .spec_key = "rope_base"},
    {"rope_factor", BT_FIELD_REAL, "1", "Divides RoPE's frequencies, for a longer context.", 1,
     INFINITY, .flags = OWN},
    {"rope_context", BT_FIELD_INTEGER, "0",
     "Llama 3's original_max_position_embeddings; 0 scales every frequency alike.", 0, 16777216,
     .flags = OWN},
    {"rope_low", BT_FIELD_REAL, "1",
     "Llama 3's low_freq_factor: RoPE frequencies with fewer periods than this in rope_context "
     "are divided by rope_factor.",
     1e-3, INFINITY, .flags = OWN},
    {"rope_high", BT_FIELD_REAL, "4",
     "Llama 3's high_freq_factor: those with more periods than this are not scaled.", 1e-3,
     INFINITY, .flags = OWN},
    {"rope_parameters", BT_FIELD_MAPPING, NULL,
     "RoPE scaling as transformers writes it, such as YaRN, in place of the last four keys.",
     .flags = OWN | BT_FIELD_NULLABLE, .alias = "rope_scaling"},
    {"attention_bias", BT_FIELD_FLAG, NULL, "Whether attention's projections have biases.",
     .flags = OWN, .derived = "model.bias"},
    {"sliding_window", BT_FIELD_INTEGER, NULL,
     "The keys that a query of a sliding layer sees, with its own.", 1, 1 << 30,
     .flags = OWN | BT_FIELD_NULLABLE},
    {"use_sliding_window", BT_FIELD_FLAG, NULL, "qwen2 and qwen3 have windows only with this.",
     .flags = OWN},
    {"max_window_layers", BT_FIELD_INTEGER, NULL, "The first sliding layer.", 0, 1 << 30,
     .flags = OWN, .derived = "qwen2 and qwen3: 28; else 0"},
    {"layer_types", BT_FIELD_WORD, NULL, "Each layer's kind of attention, in place of that.",
     .choices = bt_layer_type_names, .flags = OWN | BT_FIELD_LIST | BT_FIELD_NULLABLE},
    {"num_local_experts", BT_FIELD_INTEGER, NULL, "The experts in each block of moe.", 0, 1024,
     .flags = OWN, .derived = "moe: 8; else 0", .spec_key = "experts"},
    {"num_experts_per_tok", BT_FIELD_INTEGER, "2", "The experts that each token goes to.", 1, 16,
     .flags = OWN, .spec_key = "top_k"},
    {"router_loss", BT_FIELD_REAL, "0.01",
     "The weight of moe's load-balancing loss, which counts in the training loss.", 0, INFINITY,
     .flags = OWN | BT_FIELD_GUARDED},
    {"kernel", BT_FIELD_INTEGER, "9", "The kernel size of cnn-bilstm's convolution.", 1, 4096,
     .flags = OWN},
    {"pool", BT_FIELD_INTEGER, "5", "The features that cnn-bilstm pools into one step of its LSTM.",
     1, 4096, .flags = OWN},
    {"features", BT_FIELD_INTEGER, "auto",
     "The numbers that a table's row is encoded as; auto takes the table's.", 1, 65536,
     .flags = OWN | BT_FIELD_AUTO},
    {"classes", BT_FIELD_INTEGER, "auto",
     "The different labels of a table; auto takes the table's.", 2, 1000,
     .flags = OWN | BT_FIELD_AUTO},
    {0},
};

void bt_set_default(bt_config *c, const char *field, const char *json)
{
    if (!bt_config_has(c, "%s", field))
        bt_config_set(c, field, "%s", json);
}

void bt_refuse_experts(const bt_config *c)
{
    if (bt_config_integer(c, "num_local_experts") > 0)
        bt_config_refuse(c, "num_local_experts",
                         "only model.arch moe has experts, and it needs some");
}

static void refuse_llama_keys(const bt_config *c)
{
    static const char *const keys[] = {"rope_parameters",    "attention_bias",    "sliding_window",
                                       "use_sliding_window", "max_window_layers", "layer_types"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        if (bt_config_has(c, "%s", keys[i]))
            bt_config_refuse(c, keys[i], "only llama and moe have it; leave it out");
    if (bt_config_flag(c, "qk_norm"))
        bt_config_refuse(c, "qk_norm", "only llama and moe have it; leave it out");
}

void bt_released_settle(bt_config *c, bool has_rope)
{
    static const char *const sizes[] = {"num_hidden_layers", "hidden_size", "num_attention_heads"};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        if (!bt_config_has(c, "%s", sizes[i]))
            bt_config_refuse(c, sizes[i], "this key is missing; set it, or choose a model.preset");
    bt_set_default(c, "num_local_experts", "0");
    if (!bt_config_has(c, "qkv_bias"))
        bt_config_copy(c, "qkv_bias", c,
                       bt_config_has(c, "attention_bias") ? "attention_bias" : "bias");
    if (bt_config_flag(c, "attention_bias") == bt_config_flag(c, "bias"))
        bt_config_set(c, "attention_bias", "null");
    if (!has_rope)
        refuse_llama_keys(c);
    if (bt_config_real(c, "rope_high") <= bt_config_real(c, "rope_low"))
        bt_config_refuse(c, "rope_high", "it must be above model.rope_low");
    bt_settle_heads(c);
    if (has_rope && bt_config_integer(c, "head_dim") % 2)
        bt_config_refuse(c, "head_dim", "rotary positions need an even size, not %" PRId64,
                         bt_config_integer(c, "head_dim"));
    const int64_t hidden = bt_config_integer(c, "hidden_size"), unit = LLAMA_INTERMEDIATE_MULTIPLE;
    if (!bt_config_has(c, "intermediate_size"))
        bt_config_set(c, "intermediate_size", "%" PRId64,
                      has_rope ? (8 * hidden + 3 * unit - 1) / (3 * unit) * unit : 4 * hidden);
}

bt_model_config bt_released_config(const bt_model_config *c)
{
    bt_model_config whole = {.init_std = 0.02};
    memcpy(&whole, c, offsetof(bt_model_config, fields));
    return whole;
}
