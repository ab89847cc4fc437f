/* A Hugging Face config.json, as the model keys of a spec. */
#ifndef BT_SPEC_PRETRAINED_H
#define BT_SPEC_PRETRAINED_H

#include "spec/settings.h"

/* The quantization_config that `bt export --quantize mxfp4` writes, and the only one that is read.
 */
#define BT_MXFP4_CONFIG "{\"quant_method\": \"mxfp4\", \"layout\": \"blutrain\", \"version\": 1}"

/* Fills unset model keys. A setting that we do not implement is refused by name. */
bt_status bt_pretrained_inherit(bt_settings *settings, const char *config_path, bt_error *err);

#endif
