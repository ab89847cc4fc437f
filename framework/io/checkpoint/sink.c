#include "io/checkpoint/sink.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/activity.h"
#include "base/array.h"

enum { BLOCK_BYTES = 8 << 20, ALIGNMENT = 64 << 10 };

bt_status bt_sink_open(const char *path, bt_sink *sink, bt_error *err)
{
    *sink = (bt_sink){path, -1, XXH3_createState(), aligned_alloc(ALIGNMENT, BLOCK_BYTES), 0};
    if (!sink->hash || !sink->block)
        return BT_OUT_OF_MEMORY(err);
    XXH3_64bits_reset(sink->hash);
    sink->descriptor = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return sink->descriptor >= 0 ? BT_OK : BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
}

/* Writes the block with O_DIRECT, and returns how much was written. An error shows again when the
 * caller writes the rest. */
static size_t write_directly(const bt_sink *sink)
{
    if (fcntl(sink->descriptor, F_SETFL, O_DIRECT) != 0)
        return 0;
    ssize_t written = write(sink->descriptor, sink->block, BLOCK_BYTES);
    fcntl(sink->descriptor, F_SETFL, 0);
    return written > 0 ? (size_t)written : 0;
}

static bt_status write_block(const bt_sink *sink, size_t size, bt_error *err)
{
    bt_activity_note("writing a checkpoint");
    XXH3_64bits_update(sink->hash, sink->block, size);
    size_t done = size == BLOCK_BYTES ? write_directly(sink) : 0;
    return bt_file_write_all(sink->descriptor, sink->block + done, size - done, sink->path, err);
}

bt_status bt_sink_append(bt_sink *sink, const void *bytes, size_t size, bt_error *err)
{
    for (size_t done = 0; done < size;) {
        size_t filled = sink->bytes % BLOCK_BYTES, part = BT_MIN(size - done, BLOCK_BYTES - filled);
        memcpy(sink->block + filled, (const char *)bytes + done, part);
        done += part;
        sink->bytes += part;
        if (filled + part == BLOCK_BYTES)
            BT_TRY(err, write_block(sink, BLOCK_BYTES, err));
    }
    return BT_OK;
}

bt_status bt_sink_finish(bt_sink *sink, bt_file_digest *digest, bt_error *err)
{
    BT_TRY(err, write_block(sink, sink->bytes % BLOCK_BYTES, err));
    if (fsync(sink->descriptor) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", sink->path);
    *digest = (bt_file_digest){sink->bytes, XXH3_64bits_digest(sink->hash)};
    return BT_OK;
}

void bt_sink_close(bt_sink *sink)
{
    if (sink->descriptor >= 0)
        close(sink->descriptor);
    XXH3_freeState(sink->hash);
    free(sink->block);
}
