/* A Hugging Face config.json, as the model keys of a spec. */
#ifndef BT_SPEC_PRETRAINED_H
#define BT_SPEC_PRETRAINED_H

#include "spec/settings.h"

/* Fills unset model keys. A setting that we do not implement is refused by name. */
bt_status bt_pretrained_inherit(bt_settings *settings, const char *config_path, bt_error *err);

#endif
