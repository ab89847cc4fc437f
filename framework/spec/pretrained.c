#include "spec/pretrained.h"

#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "base/json.h"
#include "spec/fields.h"
#include "spec/registry.h"
#include "spec/tree.h"

enum { CONFIG_BYTES_MAX = 1 << 20 };

/* Settings that any config.json may have, and that would make it another kind of model. */
static const bt_field unsupported[] = {
    {"quantization_config", BT_FIELD_ANY, .flags = BT_FIELD_ONLY_DEFAULT},
    {"add_cross_attention", BT_FIELD_FLAG, "false", .flags = BT_FIELD_ONLY_DEFAULT},
    {"is_causal", BT_FIELD_FLAG, "true", .flags = BT_FIELD_ONLY_DEFAULT},
    {"pruned_heads", BT_FIELD_MAPPING, "{}", .flags = BT_FIELD_ONLY_DEFAULT},
    {"per_layer_config", BT_FIELD_MAPPING, "{}", .flags = BT_FIELD_ONLY_DEFAULT},
};

typedef struct {
    bt_settings *settings, lower;
    const char *source;
    const bt_family *family;
    bt_field_list fields;
    bt_config *file, *values;
} importing;

static bt_status find_family(importing *im, bt_error *err)
{
    const char *type = json_string_value(bt_config_find(im->file, "model_type"));
    bt_path known = {""};
    for (const bt_family *const *family = bt_families; *family; family++) {
        if (!(*family)->huggingface_class)
            continue;
        if (type && strcmp(type, (*family)->name) == 0)
            im->family = *family;
        known = bt_path_format("%s%s%s", known.text, *known.text ? ", " : "", (*family)->name);
    }
    if (!im->family)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s: model_type is %.80s, which is not implemented; use one of %s",
                       im->source, type ? type : "missing", known.text);
    bt_field_list_of_family(im->family, &im->fields);
    return BT_OK;
}

static bool says(const json_t *config, const char *key, const char *word)
{
    const char *given = json_string_value(json_object_get(config, key));
    return given && strcmp(given, word) == 0;
}

/* MXFP4, our own or as transformers has it, and block-scaled fp8 with unscaled activations. */
static bool is_readable(json_t *quantization)
{
    json_t *own = json_loads(BT_MXFP4_CONFIG, 0, NULL);
    const bool is_own = json_equal(own, quantization);
    json_decref(own);
    if (says(quantization, "quant_method", "mxfp4"))
        return is_own || !json_object_get(quantization, "layout");
    json_t *block = json_object_get(quantization, "weight_block_size");
    json_int_t rows = 0, columns = 0;
    return says(quantization, "quant_method", "fp8") &&
           !says(quantization, "activation_scheme", "static") &&
           (!block ||
            (json_unpack(block, "[II!]", &rows, &columns) == 0 && rows > 0 && columns > 0));
}

static bt_status check_supported(const importing *im, bt_error *err)
{
    /* That changes how the weights are stored, and nothing in the model. */
    if (is_readable(json_object_get(im->file->values, "quantization_config")))
        json_object_del(im->file->values, "quantization_config");
    for (const bt_field *field = unsupported; field < unsupported + BT_COUNT(unsupported); field++)
        if (bt_field_check_implemented(field, bt_config_find(im->file, field->name), err) != BT_OK)
            return bt_error_prefix(err, "%s: %s", im->source, field->name);
    return BT_OK;
}

/* NULL if the file leaves the field to its default. */
static json_t *value_in_file(const importing *im, const bt_field *field)
{
    const char *key = bt_field_config_key(field);
    json_t *value = key ? json_object_get(im->file->values, key) : NULL;
    bool is_empty =
        !value || json_is_null(value) || (json_is_object(value) && !json_object_size(value));
    if (key && is_empty && json_object_get(im->file->values, field->name))
        value = json_object_get(im->file->values, field->name);
    return json_is_null(value) && !(field->flags & BT_FIELD_NULLABLE) ? NULL : value;
}

static bt_status read_fields(importing *im, bt_error *err)
{
    const bt_open_section *model = bt_open_section_of("model.");
    const bt_field *first = im->fields.items, *end = first + im->fields.count;
    for (const bt_field *field = first; field < end; field++) {
        const json_t *value = value_in_file(im, field);
        bt_config_put(im->values, field->name,
                      value ? json_deep_copy(value) : bt_field_fallback(field));
    }
    if (im->family->read_config)
        im->family->read_config(im->file, im->values);
    BT_TRY(err, bt_config_status(im->file, "", err));
    /* A hook may leave a field for the spec to choose, which matters only for training. */
    const char *name = im->values->refused;
    const bt_field *open = bt_field_find(&im->fields, name, strlen(name));
    if (open && im->values->error.status == BT_BAD_INPUT &&
        (im->settings->is_for_inference || bt_field_setting(im->settings, model, open)))
        return BT_OK;
    return bt_config_status(im->values, "model", err);
}

static bt_status put_fields(importing *im, bt_error *err)
{
    for (const bt_field *field = im->fields.items; field < im->fields.items + im->fields.count;
         field++) {
        json_t *value = json_object_get(im->values->values, field->name);
        const char *key = bt_field_config_key(field);
        bt_path origin = bt_path_format("%s%s%s", im->source, key ? ": " : "", key ? key : "");
        /* Those that leave the model as it is travel in the imported config alone. */
        if (field->type != BT_FIELD_ANY || !(field->flags & BT_FIELD_FREE))
            BT_TRY(err, bt_settings_put_open(
                            &im->lower, bt_path_format("model.%s", bt_field_spec_key(field)).text,
                            json_incref(value), origin.text, err));
    }
    BT_TRY(err, bt_settings_put(&im->lower, "model.arch", im->family->name, im->source, err));
    char *text = json_dumps(im->file->values, JSON_COMPACT);
    bt_status status =
        !text ? BT_OUT_OF_MEMORY(err)
        : strlen(text) > CONFIG_BYTES_MAX
            ? BT_FAIL(err, BT_BAD_INPUT, "%s is over 1 MiB: is it a config.json?", im->source)
            : bt_settings_put(&im->lower, "model.imported_config", text, im->source, err);
    free(text);
    return status;
}

/* A multimodal config stands for its text_config, which lacks some keys that concern it. */
static bt_status take_text_config(bt_config *file, bt_error *err)
{
    static const char *const outer_keys[] = {"tie_word_embeddings", "quantization_config",
                                             "bos_token_id", "eos_token_id"};
    json_t *text = json_object_get(file->values, "text_config");
    if (!json_is_object(text))
        return BT_OK;
    const char *type = json_string_value(bt_config_find(file, "model_type"));
    int failures = 0;
    if (type && !json_object_get(text, "model_type"))
        failures += json_object_set_new(text, "model_type", json_sprintf("%s_text", type)) != 0;
    for (size_t i = 0; i < BT_COUNT(outer_keys); i++)
        if (bt_config_find(file, outer_keys[i]))
            failures +=
                json_object_set(text, outer_keys[i], bt_config_find(file, outer_keys[i])) != 0;
    json_incref(text);
    json_decref(file->values);
    file->values = text;
    return failures ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

/* In transformers, this key beside a RoPE scaling prevails over the one within it. */
static void take_original_context(bt_config *file)
{
    static const char key[] = "original_max_position_embeddings";
    static const char *const spellings[] = {"rope_parameters", "rope_scaling"};
    for (size_t i = 0; i < BT_COUNT(spellings) && bt_config_find(file, key); i++) {
        const json_t *rope = json_object_get(file->values, spellings[i]);
        const char *type = json_object_get(rope, "rope_type") ? "rope_type" : "type";
        if (json_object_get(rope, key) || says(rope, type, "yarn"))
            bt_config_copy(file, bt_path_format("%s.%s", spellings[i], key).text, file, key);
    }
}

static bt_status import(importing *im, bt_error *err)
{
    if (!im->file || !im->values)
        return BT_OUT_OF_MEMORY(err);
    im->file->is_file = true;
    BT_TRY(err, take_text_config(im->file, err));
    take_original_context(im->file);
    BT_TRY(err, find_family(im, err));
    BT_TRY(err, check_supported(im, err));
    if (read_fields(im, err) != BT_OK)
        return bt_error_prefix(err, "%s", im->source);
    BT_TRY(err, put_fields(im, err));
    return bt_settings_fill(im->settings, &im->lower, "model.", err);
}

bt_status bt_pretrained_inherit_config(bt_settings *settings, const json_t *config,
                                       const char *source, bt_error *err)
{
    importing im = {settings, .source = source, .file = bt_config_create(json_deep_copy(config)),
                    .values = bt_config_create(json_object())};
    bt_status status = import(&im, err);
    bt_settings_clear(&im.lower);
    bt_config_destroy(im.file);
    bt_config_destroy(im.values);
    return status;
}

bt_status bt_pretrained_inherit(bt_settings *settings, const char *config_path, bt_error *err)
{
    json_t *config;
    BT_TRY(err, bt_json_read(config_path, &config, err));
    bt_status status = bt_pretrained_inherit_config(settings, config, config_path, err);
    json_decref(config);
    return status;
}
