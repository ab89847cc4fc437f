/* From layers of settings to a spec. */
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "spec/defaults.h"
#include "spec/fields.h"
#include "spec/hub.h"
#include "spec/lora.h"
#include "spec/origin.h"
#include "spec/pretrained.h"
#include "spec/registry.h"
#include "spec/relations.h"
#include "spec/types.h"

static bt_status read_field(const bt_settings *settings, const bt_spec_key *key,
                            bool looks_at_files, void *field, bt_error *err)
{
    const bt_setting *setting = bt_settings_get(settings, key->name);
    if (!setting)
        return BT_OK;
    const bt_spec_reading reading = {key, setting, looks_at_files && !setting->may_be_missing,
                                     bt_settings_get(settings, "model.library") != NULL};
    bt_status status = reading.setting->is_list && !key->type->takes_list
                           ? bt_spec_refuse(key, NULL, err)
                           : key->type->read(&reading, field, err);
    if (status != BT_OK)
        return bt_error_prefix(err, "%s: %s", reading.setting->origin, key->name);
    return BT_OK;
}

static bt_status read_components(bt_spec *spec, const bt_settings *settings, const char *source,
                                 bt_error *err)
{
    if (!spec->model.arch)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s: the model is missing; set model.preset (such as %s), model.from, or "
                       "model.arch with its sizes",
                       source, bt_preset_name(0));
    const bt_family *family = bt_family_find(spec->model.arch);
    family = spec->model.family = family ? family : bt_family_find(BT_LIBRARY_FAMILY);
    if (!spec->objective.name)
        BT_TRY(err, bt_spec_keep_text(family->objective ? family->objective : bt_objective_name(0),
                                      &spec->objective.name, err));
    for (int i = 0; i < BT_OPEN_SECTIONS; i++)
        BT_TRY(err, bt_component_read(settings, &bt_open_sections[i], spec, err));
    return BT_OK;
}

/* A run that has begun has a link to the model that it kept, whose original may have gone. */
static bt_status read_frozen_model(bt_spec *spec, const bt_settings *settings, bt_error *err)
{
    bt_spec_objective *objective = &spec->objective;
    const char *role = objective->teacher ? "teacher" : "reference";
    const char *path = objective->teacher ? objective->teacher : objective->reference;
    if (!path)
        return BT_OK;
    const bt_path key = bt_path_format("objective.%s", role);
    const bt_setting *setting = bt_settings_get(settings, key.text);
    const bt_path kept = bt_path_format("%s/frozen/%s", spec->output, role);
    const bool has_gone = !bt_folder_exists(path) && bt_folder_exists(kept.text);
    bt_status status = has_gone ? BT_OK : bt_hub_check(path, setting->words.items[0], err);
    if (status == BT_OK)
        status = bt_spec_load_pretrained(has_gone ? kept.text : path, &objective->frozen, err);
    if (status == BT_OK)
        status = bt_spec_check_layout(spec, spec->resources.ranks, err);
    return status == BT_OK ? BT_OK : bt_error_prefix(err, "%s: %s", setting->origin, key.text);
}

static bt_status fill_spec(bt_spec *spec, bt_settings *settings, const char *source,
                           bool looks_at_files, bt_error *err)
{
    BT_TRY(err, bt_defaults_fill(settings, err));
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++)
        BT_TRY(err, read_field(settings, key, looks_at_files, (char *)spec + key->offset, err));
    BT_TRY(err, read_components(spec, settings, source, err));
    BT_TRY(err, bt_spec_relate(spec, settings, source, err));
    if (!spec->name || !spec->output)
        return BT_FAIL(err, BT_BAD_INPUT, "%s lacks its name or output", source);
    return settings->reads_frozen_model ? read_frozen_model(spec, settings, err) : BT_OK;
}

/* Uses up the settings, whose gathering ended with `status`. */
static bt_status finish(bt_status status, bt_settings *settings, const char *source,
                        bool looks_at_files, bt_spec **out, bt_error *err)
{
    bt_spec *spec = calloc(1, sizeof *spec);
    if (status == BT_OK)
        status =
            spec ? fill_spec(spec, settings, source, looks_at_files, err) : BT_OUT_OF_MEMORY(err);
    bt_settings_clear(settings);
    *out = status == BT_OK ? spec : NULL;
    if (status != BT_OK)
        bt_spec_destroy(spec);
    return status;
}

/* True of a stored spec, which must load even after the checkpoint it began from has gone. The
 * first release stored no lists of modules. */
static bool model_is_complete(const bt_settings *settings)
{
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++)
        if (key->change == BT_CHANGE_REFUSED && key->type != &bt_spec_lines &&
            !bt_settings_get(settings, key->name))
            return false;
    bt_field_list fields;
    const bt_open_section *model = bt_open_section_of("model.");
    bt_open_section_fields(model, bt_settings_word(settings, "model.arch"), &fields);
    for (const bt_field *field = fields.items; field < fields.items + fields.count; field++)
        if (field->fallback && !(field->flags & BT_FIELD_ONLY_DEFAULT) &&
            !bt_field_setting(settings, model, field))
            return false;
    return true;
}

static bt_status inherit_model(bt_settings *settings, const char *name, bt_error *err)
{
    const bt_setting *from = bt_settings_get(settings, name);
    if (!from || from->may_be_missing || model_is_complete(settings))
        return BT_OK;
    char *folder = NULL;
    BT_TRY(err, read_field(settings, bt_spec_key_find(name), true, &folder, err));
    bt_status status = bt_hub_check(folder, from->words.items[0], err);
    if (status == BT_OK)
        status = bt_defaults_inherit_model(settings, folder, err);
    free(folder);
    return status == BT_OK ? BT_OK : bt_error_prefix(err, "%s: %s", from->origin, name);
}

static bt_status inherit_adapter(bt_settings *settings, bt_error *err)
{
    static const char name[] = "model.adapter";
    const bt_setting *adapter = bt_settings_get(settings, name);
    if (!adapter || adapter->may_be_missing || model_is_complete(settings))
        return BT_OK;
    char *folder = NULL;
    BT_TRY(err, read_field(settings, bt_spec_key_find(name), true, &folder, err));
    bt_status status = bt_hub_check(folder, adapter->words.items[0], err);
    if (status == BT_OK)
        status = bt_lora_inherit_adapter(settings, folder, err);
    free(folder);
    return status == BT_OK ? BT_OK : bt_error_prefix(err, "%s: %s", adapter->origin, name);
}

/* The reward program's arguments are relative to the file that gives them, as paths are. */
static bt_status place_reward(bt_settings *settings, bt_error *err)
{
    static const char name[] = "objective.reward_folder";
    const bt_setting *reward = bt_settings_get(settings, "objective.reward");
    if (!reward || reward->words.count == 0 || bt_settings_get(settings, name))
        return BT_OK;
    return bt_settings_put(settings, name, reward->folder ? reward->folder : ".", reward->origin,
                           err);
}

/* Makes the paths that were read from `copy` relative to the folder of `path`. */
static bt_status move_to_original(bt_settings *settings, const char *copy, const char *path,
                                  bt_error *err)
{
    bt_path original = bt_path_format("%s", path);
    const char *folder = dirname(original.text);
    for (bt_setting *s = settings->of_key; s < settings->of_key + BT_COUNT(settings->of_key); s++) {
        if (!s->origin || strncmp(s->origin, copy, strlen(copy)) != 0)
            continue;
        free(s->folder);
        if (!(s->folder = strdup(folder)))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

/* `copy` may be NULL. */
static bt_status gather_given(bt_settings *settings, const char *copy, const char *path,
                              const char *const *overrides, size_t override_count, bt_error *err)
{
    BT_TRY(err, bt_defaults_read_configs(settings, err));
    BT_TRY(err, bt_settings_read_file(settings, copy ? copy : path, err));
    if (copy)
        BT_TRY(err, move_to_original(settings, copy, path, err));
    for (size_t i = 0; i < override_count; i++)
        BT_TRY(err, bt_settings_assign(settings, overrides[i], err));
    return bt_defaults_name_run(settings, path, err);
}

static bt_status gather(bt_settings *settings, const char *copy, const char *path,
                        const char *const *overrides, size_t override_count, bt_error *err)
{
    BT_TRY(err, gather_given(settings, copy, path, overrides, override_count, err));
    BT_TRY(err, place_reward(settings, err));
    settings->reads_frozen_model = true;
    BT_TRY(err, bt_origin_recall(settings, err));
    BT_TRY(err, inherit_adapter(settings, err));
    BT_TRY(err, inherit_model(settings, "train.from", err));
    return inherit_model(settings, "model.from", err);
}

bt_status bt_spec_load(const char *path, const char *const *overrides, size_t override_count,
                       bt_spec **out, bt_error *err)
{
    return bt_spec_load_copy(NULL, path, overrides, override_count, out, err);
}

bt_status bt_spec_load_outline(const char *path, const char *const *overrides,
                               size_t override_count, bt_spec **out, bt_error *err)
{
    bt_settings settings = {0};
    bt_status status = gather_given(&settings, NULL, path, overrides, override_count, err);
    if (status != BT_OK ||
        (!bt_settings_get(&settings, "train.from") && !bt_settings_get(&settings, "model.from") &&
         !bt_settings_get(&settings, "model.adapter")))
        return finish(status, &settings, path, false, out, err);
    /* The model is not known yet, so each key is checked by itself. */
    status = (*out = calloc(1, sizeof **out)) ? BT_OK : BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < bt_spec_key_count && status == BT_OK; i++)
        status = read_field(&settings, &bt_spec_keys[i], false,
                            (char *)*out + bt_spec_keys[i].offset, err);
    bt_settings_clear(&settings);
    if (status != BT_OK) {
        bt_spec_destroy(*out);
        *out = NULL;
    }
    return status;
}

bt_status bt_spec_load_copy(const char *copy, const char *path, const char *const *overrides,
                            size_t override_count, bt_spec **out, bt_error *err)
{
    bt_settings settings = {0};
    bt_status status = gather(&settings, copy, path, overrides, override_count, err);
    return finish(status, &settings, path, true, out, err);
}

bt_status bt_spec_load_without_data(const char *path, const char *const *overrides,
                                    size_t override_count, bt_spec **out, bt_error *err)
{
    bt_settings settings = {0};
    bt_status status = gather(&settings, NULL, path, overrides, override_count, err);
    return finish(status, &settings, path, false, out, err);
}

bt_status bt_spec_load_stored(const char *path, bt_spec **out, bt_error *err)
{
    bt_settings settings = {0};
    bt_status status = bt_settings_read_file(&settings, path, err);
    return finish(status, &settings, path, false, out, err);
}

bt_status bt_spec_parse_stored(const char *text, size_t length, bt_spec **out, bt_error *err)
{
    bt_settings settings = {0};
    bt_status status = bt_settings_read_text(&settings, "the spec", text, length, err);
    return finish(status, &settings, "the spec", false, out, err);
}

static bt_status begin_model_alone(bt_settings *settings, const char *source, bt_error *err)
{
    static const char rest[] = "{name: pretrained, output: /, data: {train: /}, train: {steps: 1}}";
    return bt_settings_read_text(settings, source, rest, sizeof rest - 1, err);
}

bt_status bt_spec_load_pretrained(const char *folder, bt_spec **out, bt_error *err)
{
    bt_settings settings = {.is_for_inference = true};
    bt_status status = begin_model_alone(&settings, folder, err);
    if (status == BT_OK)
        status = bt_defaults_inherit_model(&settings, folder, err);
    return finish(status, &settings, folder, false, out, err);
}

bt_status bt_spec_of_config(const json_t *config, const char *source, bt_spec **out, bt_error *err)
{
    bt_settings settings = {.is_for_inference = true};
    bt_status status = begin_model_alone(&settings, source, err);
    if (status == BT_OK)
        status = bt_pretrained_inherit_config(&settings, config, source, err);
    return finish(status, &settings, source, false, out, err);
}

void bt_spec_destroy(bt_spec *spec)
{
    for (size_t i = 0; spec && i < bt_spec_key_count; i++)
        if (bt_spec_keys[i].type->release)
            bt_spec_keys[i].type->release((char *)spec + bt_spec_keys[i].offset);
    for (int i = 0; spec && i < BT_OPEN_SECTIONS; i++)
        bt_config_destroy(bt_spec_section_component(spec, &bt_open_sections[i])->fields);
    if (spec)
        bt_spec_destroy(spec->objective.frozen);
    free(spec);
}
