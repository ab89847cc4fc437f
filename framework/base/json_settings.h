/* Small JSON files of settings that Python wrote, such as tokenizer_config.json. */
#ifndef BT_BASE_JSON_SETTINGS_H
#define BT_BASE_JSON_SETTINGS_H

#include "base/error.h"
#include "base/variant.h"

/* Parses the text into the arena. It may have NaN and Infinity. */
bt_status bt_json_parse_settings(const char *text, size_t length, bt_bump_arena *arena, bt_var *out,
                                 bt_error *err);

#endif
