/* Specs as text: whole, and as the difference between two. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "spec/fields.h"
#include "spec/registry.h"
#include "spec/secrets.h"
#include "spec/tree.h"
#include "spec/types.h"

static void write_value(const bt_spec *spec, const bt_spec_key *key, FILE *out)
{
    key->type->write(key, (const char *)spec + key->offset, out);
}

static void write_names(const bt_spec_texts *assignments, FILE *out)
{
    fputc('[', out);
    for (size_t i = 0; i < assignments->count; i++)
        fprintf(out, "%s\"%.*s\"", i ? ", " : "", (int)strcspn(assignments->items[i], "="),
                assignments->items[i]);
    fputs(assignments->count ? "] # their values are withheld" : "]", out);
}

static void write_fields(const bt_spec *spec, const bt_open_section *section, FILE *out)
{
    bt_field_list fields;
    bt_spec_section_fields(spec, section, &fields);
    for (const bt_field *field = fields.items; field < fields.items + fields.count; field++) {
        const json_t *value =
            bt_config_find(bt_spec_section_component(spec, section)->fields, field->name);
        if (!value && (!field->fallback || field->flags & BT_FIELD_ONLY_DEFAULT))
            continue;
        fprintf(out, "  %s: ", bt_field_spec_key(field));
        bt_field_write(field, value, out);
        fputc('\n', out);
    }
}

static bt_status format(const bt_spec *spec, bool with_secrets, char **text, bt_error *err)
{
    size_t length;
    *text = NULL;
    errno = 0;
    FILE *out = open_memstream(text, &length);
    if (!out)
        return BT_OUT_OF_MEMORY(err);
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++) {
        const char *leaf = bt_spec_leaf(key->name);
        if (bt_spec_key_opens_section(key))
            fprintf(out, "%.*s:\n", (int)(leaf - key->name - 1), key->name);
        fprintf(out, "%s%s: ", leaf == key->name ? "" : "  ", leaf);
        if (key->offset == offsetof(bt_spec, resources.env) && !with_secrets)
            write_names(&spec->resources.env, out);
        else
            write_value(spec, key, out);
        fputc('\n', out);
        const bt_open_section *section = bt_open_section_of(key->name);
        if (section && strcmp(key->name, section->selector) == 0)
            write_fields(spec, section, out);
    }
    /* A memory stream that cannot grow drops the text, and says so only in errno. */
    if (fclose(out) == 0 && errno != ENOMEM && *text)
        return BT_OK;
    free(*text);
    *text = NULL;
    return BT_OUT_OF_MEMORY(err);
}

bt_status bt_spec_format(const bt_spec *spec, char **text, bt_error *err)
{
    return format(spec, false, text, err);
}

bt_status bt_spec_format_with_secrets(const bt_spec *spec, char **text, bt_error *err)
{
    return format(spec, true, text, err);
}

/* A key of the table, or else a field. */
typedef struct {
    const bt_spec_key *key;
    const bt_open_section *section;
    const bt_field *field;
} setting;

static bt_status text_of(const bt_spec *spec, setting s, char **text, bt_error *err)
{
    size_t length;
    errno = 0;
    FILE *out = open_memstream(text, &length);
    if (out && s.key)
        write_value(spec, s.key, out);
    else if (out)
        bt_field_write(
            s.field,
            bt_config_find(bt_spec_section_component(spec, s.section)->fields, s.field->name), out);
    return out && fclose(out) == 0 && errno != ENOMEM && *text ? BT_OK : BT_OUT_OF_MEMORY(err);
}

typedef struct {
    const bt_spec *before, *after;
    char text[BT_ERROR_MESSAGE_MAX / 2];
} change_list;

/* `auto` stands for whatever was chosen. */
static bt_status add_change(change_list *list, setting s, const char *name, bt_error *err)
{
    char *old = NULL, *new = NULL;
    bt_status status = text_of(list->before, s, &old, err);
    if (status == BT_OK)
        status = text_of(list->after, s, &new, err);
    /* A message is one line, and a list is written on several. */
    for (char **text = (char *[]){old, new, NULL}; status == BT_OK && *text; text++)
        for (char *line; (line = strstr(*text, "\n    "));)
            memmove(line, line + 4, strlen(line + 4) + 1);
    size_t used = strlen(list->text);
    if (status == BT_OK && strcmp(old, new) != 0 && strcmp(old, "auto") != 0 &&
        strcmp(new, "auto") != 0)
        snprintf(list->text + used, sizeof list->text - used, "%s%s was %.95s and is now %.95s",
                 used ? "; " : "", name, old, new);
    free(old);
    free(new);
    return status;
}

static bt_status add_changed_fields(change_list *list, const bt_open_section *section,
                                    bt_spec_change class, bt_error *err)
{
    bt_field_list fields;
    bt_spec_section_fields(list->after, section, &fields);
    const json_t *old = bt_spec_section_component(list->before, section)->fields->values;
    const json_t *new = bt_spec_section_component(list->after, section)->fields->values;
    for (const bt_field *field = fields.items; field < fields.items + fields.count; field++) {
        const json_t *was = json_object_get(old, field->name);
        if (was && bt_field_change(section, field) == class &&
            !bt_trees_equal(was, json_object_get(new, field->name)))
            BT_TRY(err,
                   add_change(list, (setting){NULL, section, field},
                              bt_path_format("%s.%s", section->name, bt_field_spec_key(field)).text,
                              err));
    }
    return BT_OK;
}

static bt_status list_changes(change_list *list, bt_spec_change class, bt_error *err)
{
    const bt_spec_model *before = &list->before->model, *after = &list->after->model;
    bool renamed =
        before->family != after->family && bt_families_are_alike(before->family, after->family);
    *list->text = '\0';
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++)
        if (key->change == class && !(renamed && key->offset == offsetof(bt_spec, model.arch)))
            BT_TRY(err, add_change(list, (setting){.key = key}, key->name, err));
    for (int i = 0; i < BT_OPEN_SECTIONS; i++)
        BT_TRY(err, add_changed_fields(list, &bt_open_sections[i], class, err));
    return BT_OK;
}

bt_status bt_spec_check_resume(const bt_spec *before, const bt_spec *after, bool allow_change,
                               bt_error *err)
{
    change_list list = {before, after, ""};
    const char *changes = list.text;
    BT_TRY(err, list_changes(&list, BT_CHANGE_REFUSED, err));
    if (*changes)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s holds another model, or another optimizer's state (%s); undo the "
                       "change, or choose another output",
                       after->output, changes);
    BT_TRY(err, list_changes(&list, BT_CHANGE_NEEDS_LEAVE, err));
    if (!allow_change && *changes)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the run in %s began with other settings (%s); pass --allow-change to go "
                       "on with these, or choose another output",
                       after->output, changes);
    return BT_OK;
}
