/* Mistral: Llama with a sliding window in every layer. */
#include "nn/transformer.h"
#include "nn/transformer_config.h"

static const bt_field fields[] = {
    {"intermediate_size", .fallback = "14336"},
    {"num_key_value_heads", .fallback = "8"},
    {"max_position_embeddings", .fallback = "131072"},
    BT_SLIDING_WINDOW_FIELD("4096"),
    {"layer_types", BT_FIELD_ANY, .flags = BT_FIELD_ONLY_DEFAULT}, /* which makes it Ministral */
    {0},
};

static bt_value block(bt_graph *g, const bt_model_config *c, int layer, bt_value x,
                      bt_value positions)
{
    bt_block_options options = bt_block_options_of(c, bt_rope_of(c));
    options.attention.attention.window = bt_layer_window(c->fields, layer, true);
    return bt_transformer_block(g, c, layer, x, positions, &options);
}

static bt_prediction build(bt_graph *g, const bt_model_config *c, bt_value tokens,
                           bt_value positions)
{
    return bt_transformer(g, c, tokens, positions, (bt_transformer_parts){.block = block});
}

const bt_family bt_family_mistral = {
    sizeof(bt_family),
    "mistral",
    build,
    .fields = {fields, bt_transformer_fields, bt_inert_fields},
    .settle = bt_transformer_settle,
    .huggingface_class = "MistralForCausalLM",
    .weights = {bt_transformer_weights},
    BT_TRANSFORMER_HOOKS,
    .write_config = bt_transformer_write_config,
};
