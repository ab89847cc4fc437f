#include "base/config.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    char text[BT_CONFIG_PATH_MAX];
} path_text;

bt_config *bt_config_create(json_t *values)
{
    bt_config *c = values ? calloc(1, sizeof *c) : NULL;
    if (c)
        c->values = values;
    else
        json_decref(values);
    return c;
}

void bt_config_destroy(bt_config *c)
{
    if (c)
        json_decref(c->values);
    free(c);
}

void bt_config_refuse(const bt_config *c, const char *field, const char *format, ...)
{
    /* The values are what `const` protects: readers record their mistakes too. */
    bt_config *record = (bt_config *)c;
    if (!c || c->error.status != BT_OK)
        return;
    va_list arguments;
    va_start(arguments, format);
    bt_error_set_list(&record->error, BT_BAD_INPUT, format, arguments);
    va_end(arguments);
    snprintf(record->refused, sizeof record->refused, "%s", field);
}

bt_status bt_config_status(const bt_config *c, const char *section, bt_error *err)
{
    if (!c || c->error.status == BT_OK)
        return BT_OK;
    *err = c->error;
    ((bt_config *)c)->error = (bt_error){0};
    return bt_error_prefix(err, "%s%s%s", section, *section ? "." : "", c->refused);
}

json_t *bt_config_find(const bt_config *c, const char *path)
{
    json_t *value = c ? c->values : NULL;
    for (size_t length; value && *path; path += length + (path[length] == '.')) {
        length = strcspn(path, ".");
        value = json_is_array(value) && *path >= '0' && *path <= '9'
                    ? json_array_get(value, strtoul(path, NULL, 10))
                    : json_object_getn(value, path, length);
    }
    return json_is_null(value) ? NULL : value;
}

void bt_config_put(bt_config *c, const char *path, json_t *value)
{
    json_t *parent = c->values;
    for (const char *dot; parent && (dot = strchr(path, '.')); path = dot + 1) {
        size_t length = (size_t)(dot - path);
        if (!json_is_object(json_object_getn(parent, path, length)))
            json_object_setn_new(parent, path, length, json_object());
        parent = json_object_getn(parent, path, length);
    }
    if (parent != c->values && json_is_null(value))
        json_object_del(parent, path);
    else if (json_object_set_new(parent, path, value) != 0 && c->error.status == BT_OK)
        (void)BT_OUT_OF_MEMORY(&c->error);
}

void bt_config_set(bt_config *c, const char *path, const char *json, ...)
{
    char text[BT_ERROR_MESSAGE_MAX];
    va_list arguments;
    va_start(arguments, json);
    vsnprintf(text, sizeof text, json, arguments);
    va_end(arguments);
    errno = 0;
    json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
    if (!value && errno != ENOMEM)
        bt_config_refuse(c, path, "it cannot be set to %.80s, which is not JSON", text);
    bt_config_put(c, path, value);
}

void bt_config_copy(bt_config *c, const char *path, const bt_config *from, const char *from_path)
{
    const json_t *value = bt_config_find(from, from_path);
    bt_config_put(c, path, value ? json_deep_copy(value) : json_null());
}

#define FORMAT_PATH(name, format)                                                                  \
    path_text name;                                                                                \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    vsnprintf((name).text, sizeof(name).text, format, arguments);                                  \
    va_end(arguments)

static const json_t *declared(const bt_config *c, const path_text *path)
{
    if (c && !c->is_file && !json_object_getn(c->values, path->text, strcspn(path->text, ".")))
        bt_config_refuse(c, path->text, "it is read, but no field has that name; declare one");
    return bt_config_find(c, path->text);
}

static void expect(const bt_config *c, const path_text *path, const json_t *value, bool fits,
                   const char *wanted)
{
    if (value && !fits)
        bt_config_refuse(c, path->text, "expected %s", wanted);
}

bool bt_config_has(const bt_config *c, const char *path, ...)
{
    FORMAT_PATH(at, path);
    return bt_config_find(c, at.text) != NULL;
}

double bt_config_real(const bt_config *c, const char *path, ...)
{
    FORMAT_PATH(at, path);
    const json_t *value = declared(c, &at);
    expect(c, &at, value, json_is_number(value), "a number");
    return json_number_value(value);
}

int64_t bt_config_integer(const bt_config *c, const char *path, ...)
{
    FORMAT_PATH(at, path);
    const json_t *value = declared(c, &at);
    double number = json_number_value(value);
    bool whole = json_is_number(value) && number == floor(number) && fabs(number) <= 0x1p53;
    expect(c, &at, value, whole, "a whole number");
    return whole ? (int64_t)number : 0;
}

bool bt_config_flag(const bt_config *c, const char *path, ...)
{
    FORMAT_PATH(at, path);
    const json_t *value = declared(c, &at);
    expect(c, &at, value, json_is_boolean(value), "true or false");
    return json_is_true(value);
}

const char *bt_config_word(const bt_config *c, const char *path, ...)
{
    FORMAT_PATH(at, path);
    const json_t *value = declared(c, &at);
    expect(c, &at, value, json_is_string(value), "a word");
    return json_is_string(value) ? json_string_value(value) : "";
}

size_t bt_config_length(const bt_config *c, const char *path, ...)
{
    FORMAT_PATH(at, path);
    const json_t *value = declared(c, &at);
    expect(c, &at, value, json_is_array(value), "a list");
    return json_array_size(value);
}
