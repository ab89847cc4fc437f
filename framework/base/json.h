/* JSON files, and the output of --json. */
#ifndef BT_BASE_JSON_H
#define BT_BASE_JSON_H

#include <jansson.h>

#include "base/error.h"

/* Prints a value as one line of standard output, and releases it. NULL is an error. */
bt_status bt_print_json(json_t *value, bt_error *err);

/* Reads a file that holds an object, of up to 64 MiB. On success the caller releases *out. */
bt_status bt_json_read(const char *path, json_t **out, bt_error *err);

/* json_loadb(), which reads all integers as reals if one is beyond 64 bits. */
json_t *bt_json_load(const char *text, size_t length, json_error_t *problem);

/* Durably replaces a file with the exact value, and releases it. NULL is an error. */
bt_status bt_json_write(const char *path, json_t *value, bt_error *err);

typedef struct {
    size_t numbers, others, depth; /* the others are keys, strings, objects, lists and literals */
} bt_json_limits;

/* Call it before parsing: in memory, a value of 3 bytes can take over 200. */
bt_status bt_json_check_limits(const char *text, size_t length, bt_json_limits limits,
                               bt_error *err);

#endif
