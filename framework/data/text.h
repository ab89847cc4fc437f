/* Text files as people save them, read as UTF-8 with no byte-order mark and with '\n' line ends. */
#ifndef BT_DATA_TEXT_H
#define BT_DATA_TEXT_H

#include <stdint.h>

#include "base/array.h"
#include "data/stream.h"

typedef BT_ARRAY(char) bt_text;

typedef enum { BT_TEXT_UTF8, BT_TEXT_UTF16_LITTLE, BT_TEXT_UTF16_BIG } bt_text_encoding;

typedef struct {
    const char *path; /* borrowed */
    bt_stream *stream;
    bt_text_encoding encoding;
    bt_text raw; /* read, and not yet a whole character */
    int64_t line, blocks;
    bool after_return; /* so a line feed here ends no further line */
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

/* By the byte-order mark. */
bt_text_encoding bt_text_encoding_of(const void *bytes, size_t size);

/* The length of the UTF-8 character at `text`, or 0 if there is no valid one. */
size_t bt_utf8_next(const char *text, size_t length, int32_t *character);

/* How many bytes come before the first that is not part of a valid character. */
size_t bt_utf8_valid_length(const char *text, size_t length);

#endif
