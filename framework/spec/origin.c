#include "spec/origin.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "spec/registry.h"
#include "spec/types.h"

/* A key's path without a look at the file. It is empty if the key is unset, or is wrong, which is
 * for the reading of the whole spec to report. */
static bt_status path_of(const bt_settings *settings, const char *name, bt_path *path,
                         bt_error *err)
{
    const bt_spec_reading reading = {.key = bt_spec_key_find(name),
                                     .setting = bt_settings_get(settings, name)};
    char *text = NULL;
    bt_status status = reading.setting && !reading.setting->is_list
                           ? reading.key->type->read(&reading, &text, err)
                           : BT_OK;
    *path = bt_path_format("%s", text ? text : "");
    free(text);
    return status == BT_BAD_INPUT ? BT_OK : status;
}

static bt_status is_missing(const bt_path *path, bool *answer, bt_error *err)
{
    bt_path_kind kind;
    bt_status status = bt_path_probe(path->text, &kind, err);
    *answer = kind == BT_PATH_MISSING;
    return status == BT_BAD_INPUT ? BT_OK : status;
}

/* Leaves `stored` empty for a folder without checkpoints. */
static bt_status read_stored(const bt_path *run, bt_settings *stored, bt_error *err)
{
    bt_names_list names = {0};
    bt_path checkpoints = bt_path_format("%s/checkpoints", run->text);
    bt_path_refresh(checkpoints.text);
    bt_status status = bt_folder_list(checkpoints.text, &names, err);
    bool has_checkpoint = false;
    BT_EACH(name, names)
        has_checkpoint |= fnmatch("step-+([0-9])", *name, FNM_EXTMATCH) == 0;
    bt_names_list_release(&names);
    if (status == BT_OK && has_checkpoint)
        status = bt_settings_read_file(stored, bt_path_format("%s/spec.yaml", run->text).text, err);
    if (status != BT_BAD_INPUT)
        return status;
    bt_settings_clear(stored);
    return BT_OK;
}

static void excuse(bt_settings *settings, const char *key)
{
    settings->of_key[bt_spec_key_find(key) - bt_spec_keys].may_be_missing = true;
}

/* An origin other than the stored one is still read, so that a change of model is noticed. */
static bt_status recall_model(bt_settings *settings, bt_settings *stored, bt_error *err)
{
    const char *key = bt_settings_get(settings, "train.from") ? "train.from" : "model.from";
    bt_path origin, stored_origin;
    bool has_gone;
    BT_TRY(err, path_of(settings, key, &origin, err));
    BT_TRY(err, path_of(stored, key, &stored_origin, err));
    BT_TRY(err, is_missing(&origin, &has_gone, err));
    if (!bt_settings_get(stored, "model.arch") || !*origin.text ||
        (!has_gone && strcmp(origin.text, stored_origin.text) != 0))
        return BT_OK;
    bt_settings_unset(stored, "model.preset");
    if (bt_family_is_built_in(bt_settings_word(stored, "model.arch")))
        bt_settings_unset(stored, "model.library");
    BT_TRY(err, bt_settings_fill(settings, stored, "model.", err));
    excuse(settings, "train.from");
    excuse(settings, "model.from");
    excuse(settings, "model.adapter");
    return BT_OK;
}

/* The stored path is the given file, a file in the given folder, or in a model's snapshot. */
static bt_status recall_tokenizer(bt_settings *settings, bt_settings *stored, bt_error *err)
{
    static const char key[] = "data.tokenizer";
    bt_path given, kept;
    bool has_gone;
    BT_TRY(err, path_of(settings, key, &given, err));
    BT_TRY(err, path_of(stored, key, &kept, err));
    BT_TRY(err, is_missing(&kept, &has_gone, err));
    if (*given.text != '/' || *kept.text != '/' || !has_gone)
        return BT_OK;
    bt_path snapshot = bt_path_format("-%s/snapshots/", strrchr(given.text, '/') + 1);
    if (strcmp(kept.text, given.text) != 0 && !strstr(kept.text, snapshot.text) &&
        strcmp(kept.text, bt_path_format("%s/tokenizer.json", given.text).text) != 0)
        return BT_OK;
    bt_settings_unset(settings, key);
    BT_TRY(err, bt_settings_fill(settings, stored, key, err));
    excuse(settings, key);
    return BT_OK;
}

bt_status bt_origin_recall(bt_settings *settings, bt_error *err)
{
    bt_path run;
    BT_TRY(err, path_of(settings, "output", &run, err));
    bt_settings stored = {0};
    bt_status status = *run.text ? read_stored(&run, &stored, err) : BT_OK;
    if (status == BT_OK)
        status = recall_model(settings, &stored, err);
    if (status == BT_OK)
        status = recall_tokenizer(settings, &stored, err);
    bt_settings_clear(&stored);
    return status;
}
