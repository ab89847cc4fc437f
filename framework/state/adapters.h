/* Which modules get LoRA adapters, and which are trained in full: model.lora_targets and
 * model.lora_train, matched as PEFT does against the names in the family's weight rules. */
#ifndef BT_STATE_ADAPTERS_H
#define BT_STATE_ADAPTERS_H

#include "passes/lora.h"
#include "spec/spec.h"

typedef struct {
    bt_lora_module module;
    const bt_weight_rule *rule; /* or NULL, for a weight that the family has no rule for */
    bt_name path;               /* as in transformers: "model.layers.0.self_attn.q_proj" */
} bt_adapter;

typedef struct {
    bt_adapter items[BT_LORA_MODULES_MAX];
    int count;
} bt_adapters;

/* Applies the spec's LoRA settings to the model that was traced from these indices on. */
void bt_adapters_add(bt_graph *g, const bt_spec_model *spec, const bt_family *family,
                     size_t first_node, size_t first_io);

/* The adapters that a weight has in a graph that bt_adapters_add() has seen, by the rules of the
 * spec's built-in family. */
bt_adapters bt_adapters_of(const bt_spec_model *spec, const bt_graph *g, const bt_graph_io *weight);

/* The adapter's parameter "lora_a" or "lora_b". */
const bt_graph_io *bt_adapter_parameter(const bt_graph *g, const bt_graph_io *weight,
                                        const bt_adapter *adapter, const char *leaf);

/* The row of B that changes a row of the weight, or -1 if none does. */
int64_t bt_adapter_row(const bt_adapter *adapter, const bt_graph_io *weight, int64_t row);

#endif
