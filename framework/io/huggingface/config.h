/* The JSON files that describe a model to transformers. */
#ifndef BT_IO_HUGGINGFACE_CONFIG_H
#define BT_IO_HUGGINGFACE_CONFIG_H

#include <jansson.h>

#include "spec/spec.h"
#include "tokenizer/tokenizer.h"

/* The content of config.json, in the spellings of transformers 4 and 5 alike. Refuses a model that
 * none of their types can hold. The tokenizer may be NULL. The caller releases *out. */
bt_status bt_config_of(const bt_spec_model *model, const bt_tokenizer *tokenizer, const char *dtype,
                       json_t **out, bt_error *err);

/* Writes the tokenizer's files and generation_config.json, keeping what came with the tokenizer. */
bt_status bt_config_write_tokenizer(const bt_tokenizer *tokenizer, const char *folder,
                                    bt_error *err);

#endif
