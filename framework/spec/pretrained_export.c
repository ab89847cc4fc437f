/* A spec's model as a config.json. */
#include <string.h>

#include "spec/field_list.h"
#include "spec/pretrained.h"
#include "spec/registry.h"
#include "spec/tree.h"

/* `imported` tells which spelling of a key is in use, and may be NULL. */
static bt_status write_as(const bt_family *family, const bt_config *fields, const json_t *imported,
                          json_t **out, bt_error *err)
{
    bt_config *file = bt_config_create(json_pack("{ss s[s]}", "model_type", family->name,
                                                 "architectures", family->huggingface_class));
    if (!file)
        return BT_OUT_OF_MEMORY(err);
    file->is_file = true;
    bt_field_list list;
    bt_field_list_of_family(family, &list);
    for (const bt_field *field = list.items; field < list.items + list.count; field++) {
        const char *key = bt_field_config_key(field);
        bool says_none = field->fallback && field->flags & BT_FIELD_NULLABLE;
        if (!key || (!bt_config_find(fields, field->name) && !says_none))
            continue;
        bt_config_copy(file, key, fields, field->name);
        if (json_object_get(imported, field->name))
            bt_config_copy(file, field->name, fields, field->name);
    }
    if (family->write_config)
        family->write_config(fields, file);
    bt_status status = bt_config_status(fields, "model", err);
    if (status == BT_OK)
        status = bt_config_status(file, "", err);
    *out = status == BT_OK ? json_incref(file->values) : NULL;
    bt_config_destroy(file);
    return status;
}

/* The first release chose the type by the model's flags, so its families try each that is alike. */
static bt_status write_any(const bt_spec_model *model, const json_t *imported, json_t **out,
                           bt_error *err)
{
    const bt_config *fields = model->config.fields;
    bt_status status = BT_BAD_INPUT;
    bt_error first = {0};
    if (model->family->huggingface_class)
        status = write_as(model->family, fields, imported, out, &first);
    for (const bt_family *const *other = bt_families; *other && status == BT_BAD_INPUT; other++)
        if ((*other)->huggingface_class && bt_families_are_alike(*other, model->family))
            status = write_as(*other, fields, imported, out, first.status ? err : &first);
    if (status == BT_OK)
        return BT_OK;
    if (status != BT_BAD_INPUT)
        return BT_OUT_OF_MEMORY(err);
    if (first.status)
        return BT_FAIL(err, BT_BAD_INPUT, "%s; keep using the checkpoint itself", first.message);
    return BT_FAIL(err, BT_BAD_INPUT, "transformers has no %s model; %s", model->arch,
                   bt_spec_reads_table(model) ? "use `bt predict`"
                                              : "keep using the checkpoint itself");
}

/* Gives `imported` what differs between `before`, which is how we would write the imported model,
 * and `after`. Keys that it lacks are added. */
static bt_status apply_changes(json_t *imported, json_t *before, json_t *after, bt_error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach(before, key, value)
        if (!json_object_get(after, key))
            json_object_del(imported, key);
    json_object_foreach(after, key, value)
        if ((!json_object_get(imported, key) || strcmp(key, "architectures") == 0 ||
             !bt_trees_equal(value, json_object_get(before, key))) &&
            json_object_set(imported, key, value) != 0)
            return BT_OUT_OF_MEMORY(err);
    return BT_OK;
}

static bt_status merge(json_t *imported, json_t **out, bt_error *err)
{
    bt_spec *original = NULL;
    json_t *before = NULL;
    bt_status status = bt_spec_of_config(imported, "model.imported_config", &original, err);
    if (status == BT_OK)
        status = write_any(&original->model, imported, &before, err);
    if (status == BT_OK)
        status = apply_changes(imported, before, *out, err);
    json_decref(before);
    bt_spec_destroy(original);
    json_decref(*out);
    *out = json_incref(imported);
    return status;
}

bt_status bt_pretrained_config_of(const bt_spec_model *model, json_t **out, bt_error *err)
{
    *out = NULL;
    json_t *imported = model->imported_config ? json_loads(model->imported_config, 0, NULL) : NULL;
    if (model->imported_config && !json_is_object(imported)) {
        json_decref(imported);
        return BT_FAIL(err, BT_BAD_INPUT, "model.imported_config is no JSON object: remove it");
    }
    bt_status status = write_any(model, imported, out, err);
    if (status == BT_OK &&
        json_equal(json_object_get(imported, "model_type"), json_object_get(*out, "model_type")))
        status = merge(imported, out, err);
    json_decref(imported);
    return status;
}
