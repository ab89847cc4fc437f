/* Specs as text: whole, and as the difference between two. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "spec/secrets.h"
#include "spec/types.h"

typedef struct {
    char text[96];
} short_value;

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

static bt_status value_of(const bt_spec *spec, const bt_spec_key *key, short_value *value,
                          bt_error *err)
{
    *value = (short_value){0};
    FILE *out = fmemopen(value->text, sizeof value->text - 1, "w");
    if (!out)
        return BT_OUT_OF_MEMORY(err);
    write_value(spec, key, out);
    fclose(out);
    return BT_OK;
}

/* Lists the changed keys of one class. `auto` stands for whatever was chosen. */
static bt_status list_changes(const bt_spec *before, const bt_spec *after, bt_spec_change class,
                              char *list, size_t size, bt_error *err)
{
    *list = '\0';
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++) {
        if (key->change != class)
            continue;
        short_value old, new;
        BT_TRY(err, value_of(before, key, &old, err));
        BT_TRY(err, value_of(after, key, &new, err));
        if (!strcmp(old.text, new.text) || !strcmp(old.text, "auto") || !strcmp(new.text, "auto"))
            continue;
        size_t used = strlen(list);
        snprintf(list + used, size - used, "%s%s was %s and is now %s", used ? "; " : "", key->name,
                 old.text, new.text);
    }
    return BT_OK;
}

bt_status bt_spec_check_resume(const bt_spec *before, const bt_spec *after, bool allow_change,
                               bt_error *err)
{
    char changes[BT_ERROR_MESSAGE_MAX / 2];
    BT_TRY(err, list_changes(before, after, BT_CHANGE_REFUSED, changes, sizeof changes, err));
    if (*changes)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s holds another model (%s); undo the change, or choose another output",
                       after->output, changes);
    BT_TRY(err, list_changes(before, after, BT_CHANGE_NEEDS_LEAVE, changes, sizeof changes, err));
    if (!allow_change && *changes)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the run in %s began with other settings (%s); pass --allow-change to go "
                       "on with these, or choose another output",
                       after->output, changes);
    return BT_OK;
}
