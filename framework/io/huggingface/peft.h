/* LoRA adapters in PEFT's format: adapter_config.json and adapter_model.safetensors. */
#ifndef BT_IO_HUGGINGFACE_PEFT_H
#define BT_IO_HUGGINGFACE_PEFT_H

#include "io/checkpoint/checkpoint.h"

/* Refuses a folder that lacks a tensor of the model's adapters, or has one with no place. */
bt_status bt_peft_check(const char *folder, const bt_spec_model *model, bt_error *err);

/* Loads this rank's pieces of the adapters and of the modules that were trained in full, into the
 * trained model or into the objective's frozen copy of it. */
bt_status bt_peft_load(const char *folder, const bt_spec_model *model, const bt_store *store,
                       bool of_frozen_model, bt_error *err);

/* Into a folder that exists. The config comes last, so a folder that has one is whole. */
bt_status bt_peft_write(const bt_checkpoint *model, const char *folder, int64_t *parameters,
                        bt_error *err);

#endif
