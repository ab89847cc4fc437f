/* The spec's LoRA keys, and what a PEFT adapter_config.json says of them. */
#ifndef BT_SPEC_LORA_H
#define BT_SPEC_LORA_H

#include "spec/settings.h"
#include "spec/spec.h"

#define BT_ALL_LINEAR "all-linear"
#define BT_PEFT_CONFIG_FILE "adapter_config.json"
#define BT_PEFT_WEIGHTS_FILE "adapter_model.safetensors"

bool bt_lora_targets_all_linear(const bt_spec_model *model);

/* Whether it is a regular expression, and not the end of a module's name. */
bool bt_lora_target_is_pattern(const char *target);

/* Lays the adapter's rank, alpha, dropout, targets and base model beneath the settings. */
bt_status bt_lora_inherit_adapter(bt_settings *settings, const char *folder, bt_error *err);

#endif
