/* Llama with a mixture of experts in every block. It is exported as Mixtral. */
#include <string.h>

#include "models/released.h"
#include "nn/transformer_config.h"

void bt_moe_settle(bt_config *c)
{
    bt_set_default(c, "num_local_experts", "8");
    bt_llama_settle(c);
    if (bt_config_integer(c, "num_local_experts") == 0)
        bt_config_refuse(c, "num_local_experts",
                         "only model.arch moe has experts, and it needs some");
    bt_settle_experts(c);
    bool bias = bt_config_flag(c, "bias");
    if (bias || strcmp(bt_config_word(c, "activation"), "swiglu") != 0)
        bt_config_refuse(c, bias ? "bias" : "activation",
                         "experts use swiglu and have no biases; leave this key out");
}

static const bt_preset presets[] = {
    {"moe-small", "vocab: 50257, context: 1024, layers: 12, width: 768, heads: 12, kv_heads: 4, "
                  "hidden: 2048"},
    {0},
};

const bt_family bt_family_moe = {
    sizeof(bt_family),
    "moe",
    bt_llama_build,
    .fields = {bt_llama_config_fields, bt_released_fields, bt_inert_fields},
    .settle = bt_moe_settle,
    .presets = presets,
    .weights = {bt_mixtral_weights, bt_transformer_weights},
};
