/* A new file that is hashed as it is written. Where the file system allows, it is written with
 * O_DIRECT: gigabytes in the page cache would evict the training data, and stall other writes while
 * flushed. */
#ifndef BT_IO_CHECKPOINT_SINK_H
#define BT_IO_CHECKPOINT_SINK_H

#include <stdint.h>
#include <xxhash.h>

#include "base/files.h"

typedef struct {
    uint64_t bytes, checksum; /* XXH3, 64 bits */
} bt_file_digest;

typedef struct {
    const char *path;
    int descriptor;
    XXH3_state_t *hash;
    char *block;
    uint64_t bytes; /* so far, with those that wait in the block */
} bt_sink;

/* The path is borrowed. The caller closes the sink either way. */
bt_status bt_sink_open(const char *path, bt_sink *sink, bt_error *err);
bt_status bt_sink_append(bt_sink *sink, const void *bytes, size_t size, bt_error *err);
bt_status bt_sink_finish(bt_sink *sink, bt_file_digest *digest, bt_error *err); /* durably */
void bt_sink_close(bt_sink *sink);

#endif
