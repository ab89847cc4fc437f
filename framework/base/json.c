#include "base/json.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"

enum { FILE_BYTES_MAX = 64 << 20 };

bt_status bt_print_json(json_t *value, bt_error *err)
{
    if (!value)
        return BT_FAIL(err, BT_FAILED, "cannot make JSON: a name is not UTF-8, or memory ran out");
    bool printed = json_dumpf(value, stdout, JSON_REAL_PRECISION(15)) == 0 && puts("") != EOF &&
                   fflush(stdout) == 0;
    json_decref(value);
    return printed ? BT_OK : BT_FAIL(err, BT_FAILED, "cannot print the result: %m");
}

bt_status bt_json_read(const char *path, json_t **out, bt_error *err)
{
    bt_mapping file;
    BT_TRY(err, bt_file_map(path, &file, err));
    size_t mark = file.size >= 3 && memcmp(file.bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    const char *text = (const char *)file.bytes + mark;
    json_error_t problem = {.line = 1, .text = "it is empty, or above 64 MiB"};
    *out = NULL;
    if (file.size && file.size <= FILE_BYTES_MAX)
        *out = json_loadb(text, file.size - mark, 0, &problem);
    /* Tokenizers' files say 10^30 for "no limit". */
    if (!*out && json_error_code(&problem) == json_error_numeric_overflow)
        *out = json_loadb(text, file.size - mark, JSON_DECODE_INT_AS_REAL, &problem);
    bt_file_unmap(&file);
    if (json_is_object(*out))
        return BT_OK;
    bt_status status = BT_FAIL(
        err, BT_BAD_INPUT, "%s:%d: this is not a JSON object (%s); correct it, or fetch it again",
        path, *out ? 1 : problem.line, *out ? "it is a list" : problem.text);
    json_decref(*out);
    *out = NULL;
    return status;
}

bt_status bt_json_write(const char *path, json_t *value, bt_error *err)
{
    char *text = json_dumps(value, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    json_decref(value);
    bt_status status =
        text ? bt_file_replace(path, text, strlen(text), err) : BT_OUT_OF_MEMORY(err);
    free(text);
    return status;
}
