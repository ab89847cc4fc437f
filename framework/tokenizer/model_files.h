/* The files that come with a tokenizer.json and say how to use it, and our own tokenization.json,
 * in which a checkpoint keeps what the spec set. */
#ifndef BT_TOKENIZER_MODEL_FILES_H
#define BT_TOKENIZER_MODEL_FILES_H

#include <jansson.h>

#include "base/text.h"
#include "base/variant.h"

enum {
    BT_TOKENIZER_CONFIG,
    BT_SPECIAL_TOKENS_MAP,
    BT_GENERATION_CONFIG,
    BT_CHAT_TEMPLATE_JSON,
    BT_CHAT_TEMPLATE_JINJA,
    BT_MODEL_FILE_COUNT
};

/* Start it as {0}, and release it. */
typedef struct {
    bt_text texts[BT_MODEL_FILE_COUNT]; /* as they came, to be saved unchanged */
    bt_var parsed[BT_CHAT_TEMPLATE_JINJA];
    json_t *settings; /* tokenization.json, which docs/data.md describes */
    bt_bump_arena arena;
} bt_model_files;

/* With a NULL folder there are none, and the settings are empty. */
bt_status bt_model_files_read(const char *folder, bt_model_files *files, bt_error *err);
bt_status bt_model_files_save(const bt_model_files *files, const char *folder, bool with_settings,
                              bt_error *err);
void bt_model_files_release(bt_model_files *files);

/* What a spec or a command line sets. NULL, or a count of 0, leaves a setting as it is. */
typedef struct {
    const char *chat_template; /* a file, "chatml" or "llama3" */
    const char *const
        *template_arguments; /* NAME=VALUE, where a value that is not JSON is a string */
    size_t template_argument_count;
    const char *bos_token, *eos_token, *pad_token; /* a token's text, or "none" */
    const char *const *stop_tokens;
    size_t stop_token_count;
    bool legacy;     /* reads no model file but tokenizer.json, as the first release did */
    bool keeps_date; /* that templates see, as a resumed run must */
} bt_tokenizer_settings;

bt_status bt_model_files_configure(bt_model_files *files, const bt_tokenizer_settings *settings,
                                   bt_error *err);

/* Is this a checkpoint of the first release, whose run read no model file but tokenizer.json? */
bool bt_is_legacy_checkpoint(const char *folder);
bool bt_model_files_are_legacy(const bt_model_files *files);

/* A string of the settings, or undefined. */
bt_var bt_model_files_setting(const bt_model_files *files, const char *key);

/* The text of a special token such as "eos_token", or undefined. The setting "none" gives none. */
bt_var bt_model_files_token(const bt_model_files *files, const char *key);

/* The source of the chat template, or the name of a built-in one, or undefined. A model may have
 * another for chats with tools. */
bt_var bt_model_files_template(const bt_model_files *files, bool for_tools);

#endif
