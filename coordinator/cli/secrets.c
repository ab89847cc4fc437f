#include "coordinator/cli/secrets.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/json.h"
#include "base/log.h"
#include "base/private.h"
#include "spec/defaults.h"

static bt_path folder_of_values(void)
{
    return bt_path_format("%s/env", bt_state_folder().text);
}

static bt_path values_path(const char *run)
{
    return bt_path_format("%s/%016" PRIx64 ".json", folder_of_values().text,
                          XXH64(run, strlen(run), 0));
}

static void add_values(json_t *values, char *const *assignments, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const char *equals = strchr(assignments[i], '=');
        if (equals)
            json_object_setn_new(values, assignments[i], (size_t)(equals - assignments[i]),
                                 json_string(equals + 1));
    }
}

static bt_status write_values(const char *run, const json_t *values, bt_error *err)
{
    BT_TRY(err, bt_state_folder_create(err));
    BT_TRY(err, bt_private_folder_create(folder_of_values().text, err));
    char *text = json_dumps(values, 0);
    bt_status status =
        text ? bt_private_file_replace(values_path(run).text, text, strlen(text), false, err)
             : BT_OUT_OF_MEMORY(err);
    free(text);
    return status;
}

void bt_secrets_save(const bt_spec *spec)
{
    json_t *values = json_object();
    add_values(values, spec->resources.env.items, spec->resources.env.count);
    bt_error err = {0};
    if (json_object_size(values) && write_values(spec->output, values, &err) != BT_OK)
        bt_log(BT_LOG_WARNING, "%s; `bt resume` of the run folder will need resources.env again",
               err.message);
    json_decref(values);
}

static bt_status add_configured_values(json_t *values, bt_error *err)
{
    bt_settings settings = {0};
    bt_status status = bt_defaults_read_configs(&settings, err);
    const bt_setting *env = bt_settings_get(&settings, "resources.env");
    if (env)
        add_values(values, env->words.items, env->words.count);
    bt_settings_clear(&settings);
    return status;
}

/* A folder that was moved still has its old path in its spec, and the values are under that. */
static bt_status add_saved_values(json_t *values, const char *output, const char *path,
                                  bt_error *err)
{
    bt_spec *stored = NULL;
    bt_spec_load_stored(path, &stored, &(bt_error){0});
    bt_path file = values_path(stored ? stored->output : output);
    bt_spec_destroy(stored);
    bt_path_kind kind;
    BT_TRY(err, bt_path_probe(file.text, &kind, err));
    if (kind == BT_PATH_MISSING)
        return BT_OK;
    json_t *saved;
    BT_TRY(err, bt_json_read(file.text, &saved, err));
    json_object_update_new(values, saved);
    return BT_OK;
}

static bt_status fill_names(bt_spec *spec, const char *path, json_t *values, bt_error *err)
{
    BT_TRY(err, add_configured_values(values, err));
    BT_TRY(err, add_saved_values(values, spec->output, path, err));
    for (size_t i = 0; i < spec->resources.env.count; i++) {
        char **item = &spec->resources.env.items[i], *assignment;
        if (strchr(*item, '='))
            continue;
        const char *value = json_string_value(json_object_get(values, *item));
        if (!value && !(value = getenv(*item)))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "%s: resources.env names %s, and this BT_HOME has no value for it; "
                           "export it, or give the variables with --set resources.env=...",
                           path, *item);
        if (asprintf(&assignment, "%s=%s", *item, value) < 0)
            return BT_OUT_OF_MEMORY(err);
        free(*item);
        *item = assignment;
    }
    return BT_OK;
}

bt_status bt_secrets_restore(bt_spec *spec, const char *path, bt_error *err)
{
    bool has_bare_name = false;
    for (size_t i = 0; i < spec->resources.env.count; i++)
        has_bare_name |= !strchr(spec->resources.env.items[i], '=');
    if (!has_bare_name)
        return BT_OK;
    json_t *values = json_object();
    bt_status status = values ? fill_names(spec, path, values, err) : BT_OUT_OF_MEMORY(err);
    json_decref(values);
    return status;
}
