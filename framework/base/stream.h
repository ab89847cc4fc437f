/* The bytes of a file from start to end, decompressed if it is gzip or zstd. */
#ifndef BT_DATA_STREAM_H
#define BT_DATA_STREAM_H

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct bt_stream bt_stream;

/* The path is borrowed. The caller closes *out, even after a failure. */
bt_status bt_stream_open(const char *path, bt_stream **out, bt_error *err);
/* The output of a program that converts the file. If it exits with 2 or crashes, that is bad input,
 * and its standard error is the message. */
bt_status bt_stream_open_program(const char *path, char *const *arguments, bt_stream **out,
                                 bt_error *err);
void bt_stream_close(bt_stream *stream); /* accepts NULL */

/* Gives fewer than `size` bytes only at the end. `size` is below 2 GiB. */
bt_status bt_stream_read(bt_stream *stream, void *bytes, size_t size, size_t *got, bt_error *err);

const char *bt_stream_compression(const bt_stream *stream); /* "gzip", "zstd" or NULL */
int64_t bt_stream_consumed(const bt_stream *stream);        /* bytes of the file itself */

#endif
