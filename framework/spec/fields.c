#include "spec/fields.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "spec/tree.h"
#include "spec/types.h"

/* A scalar field is read and described as a key of the table is. */
static bt_spec_key key_of(const bt_field *field)
{
    static const bt_spec_type *const types[] = {[BT_FIELD_REAL] = &bt_spec_real,
                                                [BT_FIELD_INTEGER] = &bt_spec_integer,
                                                [BT_FIELD_FLAG] = &bt_spec_flag,
                                                [BT_FIELD_WORD] = &bt_spec_word};
    bool any = field->least == 0 && field->most == 0;
    double limit = field->type == BT_FIELD_INTEGER ? 0x1p53 : INFINITY;
    return (bt_spec_key){
        .name = field->name,
        .type =
            field->type == BT_FIELD_WORD && !field->choices ? &bt_spec_name : types[field->type],
        .least = any ? -limit : field->least,
        .most = any ? limit : fmin(field->most, limit),
        .excludes_most = field->flags & BT_FIELD_BELOW_MOST,
        .zero_word = field->flags & BT_FIELD_AUTO ? "auto" : NULL,
        .choices = field->choices,
    };
}

void bt_field_describe(const bt_field *field, FILE *out)
{
    if (field->flags & BT_FIELD_ONLY_DEFAULT) {
        fprintf(out, "only %s", field->fallback ? field->fallback : "null");
        return;
    }
    fputs(field->flags & BT_FIELD_LIST ? "a list, each " : "", out);
    if (field->type >= BT_FIELD_MAPPING) {
        fputs(field->type == BT_FIELD_MAPPING ? "a mapping" : "anything", out);
        return;
    }
    const bt_spec_key key = key_of(field);
    bt_spec_describe(&key, out);
}

void bt_field_write(const bt_field *field, const json_t *value, FILE *out)
{
    if (field->flags & BT_FIELD_AUTO && json_number_value(value) == 0)
        fputs("auto", out);
    else if (field->type == BT_FIELD_REAL && json_is_number(value))
        bt_spec_write_number(json_number_value(value), out);
    else if (field->choices && json_is_string(value))
        fputs(json_string_value(value), out);
    else
        bt_tree_write(value, out);
}

static bt_path word_of(const json_t *value)
{
    if (json_is_string(value))
        return bt_path_format("%.1000s", json_string_value(value));
    bt_path word = {""};
    if (json_dumpb(value, word.text, 1000, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15)) > 1000)
        return bt_path_format("...");
    return word;
}

static bt_status read_scalar(const bt_field *field, const json_t *given, json_t **out,
                             bt_error *err)
{
    const bt_spec_key key = key_of(field);
    bt_path word = word_of(given);
    if (json_is_array(given))
        return bt_spec_refuse(&key, NULL, err);
    const bt_setting setting = {.words = {&(char *){word.text}, 1, 1}};
    union {
        double real;
        int64_t integer;
        bool flag;
        char *word;
    } value = {0};
    BT_TRY(err, key.type->read(&(bt_spec_reading){.key = &key, .setting = &setting}, &value, err));
    *out = field->type == BT_FIELD_REAL      ? json_real(value.real)
           : field->type == BT_FIELD_INTEGER ? json_integer(value.integer)
           : field->type == BT_FIELD_FLAG    ? json_boolean(value.flag)
                                             : json_string(value.word);
    if (field->type == BT_FIELD_WORD)
        free(value.word);
    return *out ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status read_item(const bt_field *field, const json_t *given, json_t **out, bt_error *err)
{
    if (field->type < BT_FIELD_MAPPING)
        return read_scalar(field, given, out, err);
    if (field->type == BT_FIELD_MAPPING && !json_is_object(given))
        return BT_FAIL(err, BT_BAD_INPUT, "expected a mapping such as {NAME: VALUE}, not '%.80s'",
                       word_of(given).text);
    BT_TRY(err, bt_tree_check(given, err));
    *out =
        json_is_string(given) ? bt_tree_of_word(json_string_value(given)) : json_deep_copy(given);
    return *out ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* The caller releases *out either way. */
static bt_status read_value(const bt_field *field, const json_t *given, json_t **out, bt_error *err)
{
    *out = json_null();
    if (json_is_null(given))
        return BT_OK;
    if (!(field->flags & BT_FIELD_LIST))
        return read_item(field, given, out, err);
    if (!json_is_array(given))
        return BT_FAIL(err, BT_BAD_INPUT, "expected a list such as [A, B], not '%.80s'",
                       word_of(given).text);
    BT_TRY(err, bt_tree_check(given, err));
    *out = json_array();
    for (size_t i = 0; i < json_array_size(given); i++) {
        json_t *item = NULL;
        if (read_item(field, json_array_get(given, i), &item, err) != BT_OK)
            return bt_error_prefix(err, "item %zu", i + 1);
        if (json_array_append_new(*out, item) != 0)
            return BT_OUT_OF_MEMORY(err);
    }
    return *out ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* A list or mapping is JSON, and anything else one word. */
static json_t *parse_text(const char *text)
{
    json_t *tree = *text == '[' || *text == '{' ? json_loads(text, 0, NULL) : NULL;
    return tree ? tree : strcmp(text, "null") == 0 ? json_null() : json_string_nocheck(text);
}

json_t *bt_field_fallback(const bt_field *field)
{
    return parse_text(field->fallback ? field->fallback : "null");
}

/* Takes over `given`. */
static bt_status read_into(bt_config *config, const bt_field *field, json_t *given, bt_error *err)
{
    json_t *value = NULL;
    bt_status status = given ? read_value(field, given, &value, err) : BT_OUT_OF_MEMORY(err);
    json_decref(given);
    if (status == BT_OK && json_object_set(config->values, field->name, value) != 0)
        status = BT_OUT_OF_MEMORY(err);
    json_decref(value);
    return status;
}

static bt_status read_fallback(bt_config *config, const bt_field *field, bt_error *err)
{
    bool automatic = field->flags & BT_FIELD_AUTO;
    if (read_into(config, field, automatic ? json_string("auto") : bt_field_fallback(field), err) ==
        BT_OK)
        return BT_OK;
    return bt_error_prefix(err, "the default of %s", field->name);
}

/* What follows "SECTION." in the setting's name, or NULL if it is of another section. */
static const char *path_in(const bt_open_section *section, const bt_open_setting *setting)
{
    return bt_open_section_of(setting->name) == section ? setting->name + strlen(section->name) + 1
                                                        : NULL;
}

static bool sets_whole(const char *path, const bt_field *field)
{
    const char *names[] = {field->name, field->spec_key, field->config_key, field->alias};
    for (size_t i = 0; path && i < BT_COUNT(names); i++)
        if (names[i] && strcmp(names[i], path) == 0)
            return true;
    return false;
}

/* Within a layer a value beats null, as in `rope_scaling: null` beside `rope_parameters`. */
static const bt_open_setting *highest(const bt_settings *settings, const bt_open_section *section,
                                      const bt_field *field, int below)
{
    const bt_open_setting *best = NULL;
    BT_EACH(setting, settings->open)
        if (setting->layer < below && sets_whole(path_in(section, setting), field) &&
            (!best || setting->layer > best->layer ||
             (setting->layer == best->layer && json_is_null(best->value))))
            best = setting;
    return best;
}

/* Where null does not mean none, it unsets what the user's layers say, and leaves the defaults. */
const bt_open_setting *bt_field_setting(const bt_settings *settings, const bt_open_section *section,
                                        const bt_field *field)
{
    const bt_open_setting *setting = highest(settings, section, field, INT32_MAX);
    while (setting && json_is_null(setting->value) && !(field->flags & BT_FIELD_NULLABLE))
        setting = highest(settings, section, field, BT_MIN(setting->layer, 0));
    return setting;
}

bt_status bt_field_check_implemented(const bt_field *field, const json_t *value, bt_error *err)
{
    if (!value || !(field->flags & BT_FIELD_ONLY_DEFAULT))
        return BT_OK;
    json_t *fallback = bt_field_fallback(field), *usual = NULL;
    bt_status status = fallback ? read_value(field, fallback, &usual, err) : BT_OUT_OF_MEMORY(err);
    if (status == BT_OK && !bt_trees_equal(value, usual))
        status =
            BT_FAIL(err, BT_BAD_INPUT, "%.100s is not implemented; use a model in which it is %s",
                    word_of(value).text, field->fallback ? field->fallback : "null");
    json_decref(fallback);
    json_decref(usual);
    return status;
}

static bt_status read_field(const bt_settings *settings, const bt_open_section *section,
                            const bt_field *field, bt_config *config, bt_error *err)
{
    const bt_open_setting *given = bt_field_setting(settings, section, field);
    if (!given && field->flags & BT_FIELD_ONLY_DEFAULT)
        return read_into(config, field, json_null(), err);
    if (!given)
        return read_fallback(config, field, err);
    BT_EACH(other, settings->open)
        if (other != given && other->layer == given->layer && !json_is_null(other->value) &&
            sets_whole(path_in(section, other), field) &&
            (!bt_trees_equal(other->value, given->value) || !strcmp(other->name, given->name)))
            return BT_FAIL(err, BT_BAD_INPUT, "%s: %s is set twice%s%s; remove one", other->origin,
                           other->name, strcmp(other->name, given->name) ? ", also as " : "",
                           strcmp(other->name, given->name) ? given->name : "");
    if (read_into(config, field, json_incref(given->value), err) != BT_OK ||
        bt_field_check_implemented(field, bt_config_find(config, field->name), err) != BT_OK)
        return bt_error_prefix(err, "%s: %s", given->origin, given->name);
    /* Such a field says nothing about the model, so stored specs leave it out. */
    if (field->flags & BT_FIELD_ONLY_DEFAULT)
        json_object_set(config->values, field->name, json_null());
    return BT_OK;
}

/* As in --set model.rope_parameters.factor=4. */
static bt_status set_member(const bt_settings *settings, const bt_open_section *section,
                            const bt_field *field, const bt_open_setting *member, bt_config *config,
                            bt_error *err)
{
    const bt_open_setting *whole = bt_field_setting(settings, section, field);
    if (whole && whole->layer > member->layer)
        return BT_OK;
    const char *word = json_string_value(member->value);
    bt_path path = bt_path_format("%s%s", field->name, strchr(path_in(section, member), '.'));
    bt_config_put(config, path.text, word ? bt_tree_of_word(word) : json_deep_copy(member->value));
    BT_TRY(err, bt_config_status(config, section->name, err));
    return bt_tree_check(bt_config_find(config, field->name), err) == BT_OK
               ? BT_OK
               : bt_error_prefix(err, "%s: %.80s", member->origin, member->name);
}

static bt_status set_option(bt_spec_texts *options, const char *name,
                            const bt_open_setting *setting, bt_error *err)
{
    size_t length = strspn(name, BT_SPEC_NAME_CHARACTERS), kept = 0;
    if (!length || name[length])
        return BT_FAIL(err, BT_BAD_INPUT, "%s: '%.80s' cannot be an option's name", setting->origin,
                       name);
    for (size_t i = 0; i < options->count; i++) {
        char *item = options->items[i];
        if (strncmp(item, name, length) != 0 || item[length] != '=')
            options->items[kept++] = item;
        else
            free(item);
    }
    options->count = kept;
    if (json_is_null(setting->value))
        return BT_OK;
    bt_path value = word_of(setting->value);
    if (json_string_length(setting->value) > strlen(value.text) || !strcmp(value.text, "..."))
        return BT_FAIL(err, BT_BAD_INPUT, "%s: %.80s: an option takes up to 1,000 bytes",
                       setting->origin, setting->name);
    bt_path assignment = bt_path_format("%.200s=%s", name, value.text);
    return bt_spec_keep_texts(options, &(char *){assignment.text}, 1, err);
}

static int compare_options(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

bt_status bt_component_read(const bt_settings *settings, const bt_open_section *section,
                            bt_spec *spec, bt_error *err)
{
    static const char options[] = "options.";
    bt_field_list fields;
    bool built_in = bt_spec_section_fields(spec, section, &fields);
    bt_spec_component *component = bt_spec_section_component(spec, section);
    if (!(component->fields = bt_config_create(json_object())))
        return BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < fields.count; i++)
        BT_TRY(err, read_field(settings, section, &fields.items[i], component->fields, err));
    BT_EACH(setting, settings->open) {
        const char *path = path_in(section, setting);
        size_t length = path ? strcspn(path, ".") : 0;
        const bt_field *field = path ? bt_field_find(&fields, path, length) : NULL;
        if (!path || (field && !path[length]) ||
            (setting->layer < 0 && json_is_null(setting->value)))
            continue;
        if (field && field->type == BT_FIELD_MAPPING)
            BT_TRY(err, set_member(settings, section, field, setting, component->fields, err));
        else if (strncmp(path, options, strlen(options)) == 0)
            BT_TRY(err, set_option(&component->options, path + strlen(options), setting, err));
        else if (!built_in && !field)
            BT_TRY(err, set_option(&component->options, path, setting, err));
        else
            return bt_refuse_unknown_key(setting->name, setting->origin, section, &fields, err);
    }
    /* So that their order makes no other run of it. */
    if (component->options.count > 1)
        qsort(component->options.items, component->options.count, sizeof(char *), compare_options);
    return BT_OK;
}

static bt_status refuse_option(const bt_field_list *fields, const char *section, const char *option,
                               bt_error *err)
{
    bt_path known = {""};
    for (size_t i = 0; i < fields->count; i++)
        known = bt_path_format("%.600s%s%s", known.text, i ? ", " : "", fields->items[i].name);
    return BT_FAIL(err, BT_BAD_INPUT, "%s.options: the library has no option %.*s; it has %s",
                   section, (int)strcspn(option, "="), option, fields->count ? known.text : "none");
}

bt_status bt_fields_read_options(const bt_field_list *fields, bt_spec_texts options,
                                 const char *section, bt_config *config, bt_error *err)
{
    for (const bt_field *field = fields->items; field < fields->items + fields->count; field++) {
        if (field->type > BT_FIELD_ANY || json_object_get(config->values, field->name))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "the library's field %s has no bt_field_type, or has the name of a key "
                           "of the %s section: change it",
                           field->name, section);
        if (bt_spec_key_find(bt_path_format("%s.%s", section, field->name).text))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "the library's field %s hides the key %s.%s: rename it", field->name,
                           section, field->name);
        BT_TRY(err, read_fallback(config, field, err));
    }
    for (char **option = options.items; option && option < options.items + options.count;
         option++) {
        size_t length = strcspn(*option, "=");
        const bt_field *field = bt_field_find(fields, *option, length);
        if (!field)
            return refuse_option(fields, section, *option, err);
        if (read_into(config, field, parse_text(*option + length + 1), err) != BT_OK)
            return bt_error_prefix(err, "%s.options: %s", section, field->name);
    }
    return BT_OK;
}
