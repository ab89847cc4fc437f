#include "base/json.h"

#include <stdbool.h>
#include <stdio.h>

bt_status bt_print_json(json_t *value, bt_error *err)
{
    if (!value)
        return BT_FAIL(err, BT_FAILED, "cannot make JSON: a name is not UTF-8, or memory ran out");
    bool printed = json_dumpf(value, stdout, JSON_REAL_PRECISION(15)) == 0 && puts("") != EOF &&
                   fflush(stdout) == 0;
    json_decref(value);
    return printed ? BT_OK : BT_FAIL(err, BT_FAILED, "cannot print the result: %m");
}
