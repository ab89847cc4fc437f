/* Double-buffered standard output. The tokenizer takes a block of 4 MiB and then works on it, and a
 * pipe holds only 1 MiB, so without this it would wait for most of each block to be decoded. */
#ifndef BT_DATA_PARQUET_TOOL_OUTPUT_H
#define BT_DATA_PARQUET_TOOL_OUTPUT_H

#include <stddef.h>

#include "base/error.h"

bt_status bt_output_write(const char *bytes, size_t length, bt_error *err);

/* Writes UTF-8 as a JSON string. */
bt_status bt_output_quote(const char *text, size_t length, bt_error *err);

/* Returns once everything has been written. */
bt_status bt_output_finish(bt_error *err);

#endif
