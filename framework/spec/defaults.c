#include "spec/defaults.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "spec/pretrained.h"
#include "spec/registry.h"

static bt_status fill_from_text(bt_settings *settings, const char *source, const char *text,
                                bt_error *err)
{
    bt_settings lower = {0};
    bt_status status = bt_settings_read_text(&lower, source, text, strlen(text), err);
    if (status == BT_OK)
        status = bt_settings_fill(settings, &lower, "", err);
    bt_settings_clear(&lower);
    return status;
}

bt_path bt_defaults_path(bt_defaults_file config)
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
    for (bt_defaults_file config = 0; config < BT_CONFIG_COUNT; config++)
        if (bt_file_exists(bt_defaults_path(config).text))
            BT_TRY(err, bt_settings_read_file(settings, bt_defaults_path(config).text, err));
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
    /* Without adapters, that was the dtype of its teacher. */
    if (bt_settings_word(&lower, "model.lora_rank") &&
        !strcmp(bt_settings_word(&lower, "model.lora_rank"), "0"))
        bt_settings_unset(&lower, "model.frozen_dtype");
    /* A library that only gave that run its objective or optimizer is no part of the model. */
    if (bt_family_is_built_in(bt_settings_word(&lower, "model.arch")))
        bt_settings_unset(&lower, "model.library");
    if (status == BT_OK)
        status = bt_settings_fill(settings, &lower, "model.", err);
    bt_settings_clear(&lower);
    return status;
}

static bool library_has_other_use(const bt_settings *settings)
{
    const char *objective = bt_settings_word(settings, "objective.name");
    const char *optimizer = bt_settings_word(settings, "optimizer.name");
    return (objective && !bt_objective_find(objective)) ||
           (optimizer && !bt_optimizer_find(optimizer));
}

/* A library is taken for the family's, unless it has another use and a preset names a family. */
static bt_status fill_model(bt_settings *settings, bt_error *err)
{
    const bt_family *family;
    const bt_preset *preset = bt_preset_find(bt_settings_word(settings, "model.preset"), &family);
    if (bt_settings_word(settings, "model.library") && !(preset && library_has_other_use(settings)))
        BT_TRY(err,
               fill_from_text(settings, "model.library", "model.arch: " BT_LIBRARY_FAMILY, err));
    if (!preset)
        return BT_OK;
    bt_path text = bt_path_format("model: {arch: %s, %s}", family->name, preset->fields);
    return fill_from_text(settings, preset->name, text.text, err);
}

bt_status bt_defaults_fill(bt_settings *settings, bt_error *err)
{
    BT_TRY(err, fill_model(settings, err));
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
    const char *name = bt_settings_word(settings, "name");
    if (bt_settings_get(settings, "output") || !name)
        return BT_OK;
    if (!realpath(dirname(copy.text), folder.text))
        return BT_FAIL_ERRNO(err, "cannot find the folder of %s: %m", spec_path);
    return bt_settings_put(settings, "output", bt_path_format("%s/runs/%s", folder.text, name).text,
                           spec_path, err);
}
