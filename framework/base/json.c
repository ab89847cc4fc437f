#include "base/json.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/files.h"
#include "base/printable.h"

enum { FILE_BYTES_MAX = 64 << 20 };

/* JSON must escape only C0 controls, and a terminal obeys others too. All are within strings. */
static int print_escaped(const char *text, size_t length, void *unused)
{
    (void)unused;
    size_t printed = 0;
    for (size_t at = 0; at < length;) {
        int32_t character = (unsigned char)text[at];
        ssize_t size = character < 0x80 ? 1
                                        : utf8proc_iterate((const uint8_t *)text + at,
                                                           (ssize_t)(length - at), &character);
        if (size < 0)
            return -1;
        if (bt_is_control_character(character)) {
            fwrite(text + printed, 1, at - printed, stdout);
            printf("\\u%04X", (unsigned)character);
            printed = at + (size_t)size;
        }
        at += (size_t)size;
    }
    fwrite(text + printed, 1, length - printed, stdout);
    return ferror(stdout) ? -1 : 0;
}

bt_status bt_print_json(json_t *value, bt_error *err)
{
    if (!value)
        return BT_FAIL(err, BT_FAILED, "cannot make JSON: a name is not UTF-8, or memory ran out");
    bool printed = json_dump_callback(value, print_escaped, NULL, JSON_REAL_PRECISION(15)) == 0 &&
                   puts("") != EOF && fflush(stdout) == 0;
    json_decref(value);
    return printed ? BT_OK : BT_FAIL(err, BT_FAILED, "cannot print the result: %m");
}

json_t *bt_json_load(const char *text, size_t length, json_error_t *problem)
{
    json_t *value = json_loadb(text, length, 0, problem);
    /* Tokenizers' files say 10^30 for "no limit". */
    if (!value && json_error_code(problem) == json_error_numeric_overflow)
        value = json_loadb(text, length, JSON_DECODE_INT_AS_REAL, problem);
    return value;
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
        *out = bt_json_load(text, file.size - mark, &problem);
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

/* Whether every real in the value reads back the same from that many digits. */
static bool round_trips(json_t *value, int digits)
{
    char text[32];
    snprintf(text, sizeof text, "%.*g", digits, json_real_value(value));
    bool same = strtod(text, NULL) == json_real_value(value);
    const char *key;
    size_t index;
    json_t *child;
    json_array_foreach(value, index, child)
        same = same && round_trips(child, digits);
    json_object_foreach(value, key, child)
        same = same && round_trips(child, digits);
    return same;
}

bt_status bt_json_write(const char *path, json_t *value, bt_error *err)
{
    /* 17 digits always round-trip, but spell 0.1 as 0.10000000000000001. */
    const int digits = round_trips(value, 15) ? 15 : 17;
    char *text = json_dumps(value, JSON_INDENT(2) | JSON_REAL_PRECISION(digits));
    json_decref(value);
    bt_status status =
        text ? bt_file_replace(path, text, strlen(text), err) : BT_OUT_OF_MEMORY(err);
    free(text);
    return status;
}

bt_status bt_json_check_limits(const char *text, size_t length, bt_json_limits limits,
                               bt_error *err)
{
    size_t numbers = 0, others = 0, depth = 0;
    bool in_number = false;
    for (size_t at = 0; at < length; at++) {
        char byte = text[at];
        bool is_digit = byte >= '0' && byte <= '9';
        numbers += is_digit && !in_number;
        in_number = is_digit || (in_number && byte && strchr(".eE+-", byte));
        /* Of true, false and null, only the second lacks a 'u'. */
        others += byte && strchr("\"{[uf", byte);
        depth += byte == '{' || byte == '[';
        depth -= depth && (byte == '}' || byte == ']');
        if (byte == '"')
            while (++at < length && text[at] != '"')
                at += text[at] == '\\';
        if (depth > limits.depth)
            return BT_FAIL(err, BT_BAD_INPUT, "it nests deeper than the limit of %zu levels",
                           limits.depth);
        if (numbers > limits.numbers || others > limits.others)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "it passes the limit of %zu numbers, or of %zu other values and keys",
                           limits.numbers, limits.others);
    }
    return BT_OK;
}
