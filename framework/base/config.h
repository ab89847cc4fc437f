/* The inside of a bt_config: a JSON object with a member for each field, null where it is unset. */
#ifndef BT_BASE_CONFIG_H
#define BT_BASE_CONFIG_H

#include <jansson.h>

#include "base/error.h"
#include "blutrain/config.h"

enum { BT_CONFIG_PATH_MAX = 160 };

struct bt_config {
    json_t *values;
    bool is_file; /* a config.json, in which any key may be missing */
    bool has_library_fields;
    bt_error error;
    char refused[BT_CONFIG_PATH_MAX]; /* the path that the error is about */
};

/* Takes over `values`. NULL, which may come in too, means that memory ran out. */
bt_config *bt_config_create(json_t *values);
void bt_config_destroy(bt_config *c); /* accepts NULL */

/* NULL where it is unset. */
json_t *bt_config_find(const bt_config *c, const char *path);

/* Takes over the value; NULL is recorded as a lack of memory. */
void bt_config_put(bt_config *c, const char *path, json_t *value);

/* Hands over the first mistake as "SECTION.PATH: cause", and forgets it. */
bt_status bt_config_status(const bt_config *c, const char *section, bt_error *err);

#endif
