/* The output of --json. */
#ifndef BT_BASE_JSON_H
#define BT_BASE_JSON_H

#include <jansson.h>

#include "base/error.h"

/* Prints a value as one line of standard output, and releases it. NULL is an error. */
bt_status bt_print_json(json_t *value, bt_error *err);

#endif
