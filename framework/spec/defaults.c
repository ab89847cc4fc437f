#include "spec/defaults.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "spec/pretrained.h"

typedef struct {
    const char *key, *value; /* when this key has this value, */
    const char *model;       /* these model keys follow */
} bundle;

#define GPT2 "arch: gpt2, vocab: 50257, context: 1024, "
#define LLAMA3 "arch: llama, vocab: 128256, heads: 32, kv_heads: 8, rope_base: 500000, "

/* Presets come first, since they choose the architecture. */
static const bundle bundles[] = {
    {"model.preset", "gpt2-tiny",
     "arch: gpt2, vocab: 512, context: 256, layers: 4, width: 256, heads: 4"},
    {"model.preset", "gpt2-124m", GPT2 "layers: 12, width: 768, heads: 12"},
    {"model.preset", "gpt2-355m", GPT2 "layers: 24, width: 1024, heads: 16"},
    {"model.preset", "gpt2-774m", GPT2 "layers: 36, width: 1280, heads: 20"},
    {"model.preset", "gpt2-1558m", GPT2 "layers: 48, width: 1600, heads: 25"},
    {"model.preset", "llama-1b",
     LLAMA3 "layers: 16, width: 2048, hidden: 8192, context: 2048, tied: true"},
    {"model.preset", "llama-8b", LLAMA3 "layers: 32, width: 4096, hidden: 14336, context: 8192"},
    {"model.preset", "moe-small",
     "arch: moe, vocab: 50257, context: 1024, layers: 12, width: 768, heads: 12, kv_heads: 4, "
     "hidden: 2048"},
    {"model.arch", "moe", "activation: swiglu, bias: false, tied: false, experts: 8"},
    {"model.arch", "gpt2", "activation: gelu_tanh, bias: true, tied: true"},
    {"model.arch", "llama", "activation: swiglu, bias: false, tied: false"},
    {"model.arch", "cnn-bilstm",
     "layers: 1, width: 64, hidden: 64, activation: relu, bias: true, tied: false, heads: 1, "
     "head_width: 1, context: 1"},
    {"model.arch", "library", "activation: swiglu, bias: false, tied: false"},
};

/* The key's one word; NULL if it is unset or a list. */
static const char *word_of(const bt_settings *settings, const char *name)
{
    const bt_setting *setting = bt_settings_get(settings, name);
    return setting && !setting->is_list ? setting->words.items[0] : NULL;
}

static bt_status fill_from_text(bt_settings *settings, const char *source, const char *text,
                                bt_error *err)
{
    bt_settings lower = {0};
    bt_status status = bt_settings_read_text(&lower, source, text, strlen(text), err);
    bt_settings_fill(settings, &lower, "");
    bt_settings_clear(&lower);
    return status;
}

bt_path bt_config_path(bt_config config)
{
    if (config == BT_CONFIG_USER)
        return bt_path_format("%s/config.yaml",
                              bt_user_folder("BT_CONFIG_HOME", "XDG_CONFIG_HOME", ".config").text);
    const char *site = getenv("BT_SITE_CONFIG");
    return bt_path_format("%s", site && *site ? site : "/etc/blutrain/config.yaml");
}

bt_status bt_defaults_read_configs(bt_settings *settings, bt_error *err)
{
    settings->skipped_section = BT_CONFIG_COORDINATOR_SECTION;
    for (bt_config config = 0; config < BT_CONFIG_COUNT; config++)
        if (bt_file_exists(bt_config_path(config).text))
            BT_TRY(err, bt_settings_read_file(settings, bt_config_path(config).text, err));
    settings->skipped_section = NULL;
    return BT_OK;
}

bt_status bt_defaults_inherit_model(bt_settings *settings, const char *folder, bt_error *err)
{
    bt_path path = bt_path_format("%s/spec.yaml", folder);
    bt_path config = bt_path_format("%s%s", folder, bt_folder_exists(folder) ? "/config.json" : "");
    if (!bt_file_exists(path.text) && bt_file_exists(config.text))
        return bt_pretrained_inherit(settings, config.text, err);
    if (!bt_file_exists(path.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "expected a run folder, a checkpoint or a Hugging Face model, but %s has no "
                       "spec.yaml or config.json",
                       folder);
    bt_settings lower = {0};
    bt_status status = bt_settings_read_file(&lower, path.text, err);
    bt_settings_unset(&lower, "model.preset");
    bt_settings_fill(settings, &lower, "model.");
    bt_settings_clear(&lower);
    return status;
}

bt_status bt_defaults_fill(bt_settings *settings, bt_error *err)
{
    if (word_of(settings, "model.library"))
        BT_TRY(err, fill_from_text(settings, "model.library", "model.arch: library", err));
    for (const bundle *b = bundles; b < bundles + BT_COUNT(bundles); b++) {
        const char *value = word_of(settings, b->key);
        if (value && strcasecmp(value, b->value) == 0)
            BT_TRY(err, fill_from_text(settings, b->value,
                                       bt_path_format("model: {%s}", b->model).text, err));
    }
    /* Only a list needs the YAML parser, which a sweep would start thousands of times. */
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++) {
        if (!key->fallback || bt_settings_get(settings, key->name))
            continue;
        if (*key->fallback != '[')
            BT_TRY(err, bt_settings_put(settings, key->name, key->fallback, "the default", err));
        else
            BT_TRY(err,
                   fill_from_text(settings, "the default",
                                  bt_path_format("%s: %s", key->name, key->fallback).text, err));
    }
    return BT_OK;
}

bt_status bt_defaults_name_run(bt_settings *settings, const char *spec_path, bt_error *err)
{
    bt_path copy = bt_path_format("%s", spec_path), folder;
    if (!bt_settings_get(settings, "name")) {
        const char *slash = strrchr(spec_path, '/'), *file = slash ? slash + 1 : spec_path;
        const char *dot = strrchr(file, '.');
        int length = (int)(dot && dot > file ? (size_t)(dot - file) : strlen(file));
        BT_TRY(err, bt_settings_put(settings, "name", bt_path_format("%.*s", length, file).text,
                                    spec_path, err));
    }
    const char *name = word_of(settings, "name");
    if (bt_settings_get(settings, "output") || !name)
        return BT_OK;
    if (!realpath(dirname(copy.text), folder.text))
        return BT_FAIL_ERRNO(err, "cannot find the folder of %s: %m", spec_path);
    return bt_settings_put(settings, "output", bt_path_format("%s/runs/%s", folder.text, name).text,
                           spec_path, err);
}
