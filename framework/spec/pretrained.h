/* A Hugging Face config.json, as the model keys of a spec, and back. */
#ifndef BT_SPEC_PRETRAINED_H
#define BT_SPEC_PRETRAINED_H

#include "spec/settings.h"
#include "spec/spec.h"

/* The quantization_config that `bt export --quantize mxfp4` writes. */
#define BT_MXFP4_CONFIG "{\"quant_method\": \"mxfp4\", \"layout\": \"blutrain\", \"version\": 1}"

/* Each fills unset model keys. A setting that we do not implement is refused by name. */
bt_status bt_pretrained_inherit(bt_settings *settings, const char *config_path, bt_error *err);
bt_status bt_pretrained_inherit_config(bt_settings *settings, const json_t *config,
                                       const char *source, bt_error *err);

/* The model's config.json, in the spellings of transformers 4 and 5 alike. What it imported comes
 * back as it was, except where the spec changed it. The caller releases *out either way. */
bt_status bt_pretrained_config_of(const bt_spec_model *model, json_t **out, bt_error *err);

#endif
