/* Text files as people save them, read as UTF-8 with no byte-order mark and with '\n' line ends. */
#ifndef BT_DATA_TEXT_H
#define BT_DATA_TEXT_H

#include <iconv.h>
#include <stdint.h>

#include "base/array.h"
#include "base/stream.h"

typedef BT_ARRAY(char) bt_text;

typedef struct {
    const char *path; /* borrowed */
    bt_stream *stream;
    const char *encoding; /* iconv's name for it; NULL for UTF-8, which needs no conversion */
    iconv_t converter;
    bt_text raw; /* read, and not yet a whole character */
    int64_t line;
    bool after_return;  /* so a line feed here ends no further line */
    bool may_have_mark; /* nothing is decoded yet, and the file has no UTF-8 byte-order mark */
    bool ended;
} bt_text_reader;

/* The caller closes the reader, even after a failure. */
bt_status bt_text_open(const char *path, bt_text_reader *reader, bt_error *err);
void bt_text_close(bt_text_reader *reader); /* accepts {0} */

/* Appends the next few MiB of whole characters. */
bt_status bt_text_read(bt_text_reader *reader, bt_text *text, bt_error *err);

/* Appends a whole file, which may hold up to `limit_mib` MiB. */
bt_status bt_text_read_file(const char *path, size_t limit_mib, bt_text *text, bt_error *err);

/* False when memory runs out. */
bool bt_text_append(bt_text *text, const char *bytes, size_t length);

/* iconv's name for the encoding that a UTF-16 or UTF-32 byte-order mark announces, or NULL. */
const char *bt_text_encoding_of(const void *bytes, size_t size);

/* The length of the UTF-8 character at `text`, or 0 if there is no valid one. */
size_t bt_utf8_next(const char *text, size_t length, int32_t *character);

/* The start of the character before `at`, in valid UTF-8. */
size_t bt_utf8_previous(const char *text, size_t at);

/* Unicode's White_Space property. */
bool bt_is_whitespace(int32_t character);

/* How many bytes come before the first that is not part of a valid character. */
size_t bt_utf8_valid_length(const char *text, size_t length);

#endif
