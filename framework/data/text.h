/* Text files as people save them, read as UTF-8 with no byte-order mark and with '\n' line ends. */
#ifndef BT_DATA_TEXT_H
#define BT_DATA_TEXT_H

#include <stdint.h>

#include "base/array.h"
#include "base/files.h"

typedef BT_ARRAY(char) bt_text;

typedef enum { BT_TEXT_UTF8, BT_TEXT_UTF16_LITTLE, BT_TEXT_UTF16_BIG } bt_text_encoding;

typedef struct {
    const char *path; /* borrowed */
    bt_mapping file;
    bt_text_encoding encoding;
    size_t position; /* the file has ended when this is its size */
    int64_t line;
    bool after_return; /* so a line feed here ends no further line */
} bt_text_reader;

/* On success the caller closes the reader. */
bt_status bt_text_open(const char *path, bt_text_reader *reader, bt_error *err);
void bt_text_close(bt_text_reader *reader);

/* Appends the next few MiB of whole characters. */
bt_status bt_text_read(bt_text_reader *reader, bt_text *text, bt_error *err);

bt_text_encoding bt_text_encoding_of(const bt_mapping *file);

/* The length of the UTF-8 character at `text`, or 0 if there is no valid one. */
size_t bt_utf8_next(const char *text, size_t length, int32_t *character);

bt_status bt_utf8_check(const char *text, size_t length, bt_error *err);

#endif
