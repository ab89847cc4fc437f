#include "data/parquet_tool/output.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "base/array.h"

enum { BUFFER_BYTES = 4 << 20 };

typedef struct {
    char bytes[BUFFER_BYTES];
    size_t used;
    int problem; /* errno, after a failed write */
} buffer;

static buffer buffers[2];
static buffer *filling = buffers, *draining;
static pthread_t writer;

static void *drain(void *argument)
{
    buffer *full = argument;
    if (fwrite(full->bytes, 1, full->used, stdout) < full->used || fflush(stdout) != 0)
        full->problem = errno;
    full->used = 0;
    return NULL;
}

static bt_status check(int problem, bt_error *err)
{
    return problem ? BT_FAIL(err, BT_FAILED, "cannot print the rows: %s", strerror(problem))
                   : BT_OK;
}

static bt_status await_writer(bt_error *err)
{
    const buffer *written = draining;
    draining = NULL;
    if (written)
        pthread_join(writer, NULL);
    return check(written ? written->problem : 0, err);
}

static bt_status swap(bt_error *err)
{
    BT_TRY(err, await_writer(err));
    BT_TRY(err, check(pthread_create(&writer, NULL, drain, filling), err));
    draining = filling;
    filling = &buffers[filling == buffers];
    return BT_OK;
}

bt_status bt_output_write(const char *bytes, size_t length, bt_error *err)
{
    while (length) {
        size_t taken = BT_MIN(length, BUFFER_BYTES - filling->used);
        memcpy(filling->bytes + filling->used, bytes, taken);
        bytes += taken;
        length -= taken;
        if ((filling->used += taken) == BUFFER_BYTES)
            BT_TRY(err, swap(err));
    }
    return BT_OK;
}

static bool needs_escape(unsigned char c)
{
    return (c < ' ') | (c == '"') | (c == '\\');
}

static size_t plain_length(const char *text, size_t length)
{
    enum { VECTOR_BYTES = 16 };
    size_t at = 0;
    for (unsigned char any = 0; at + VECTOR_BYTES <= length; at += VECTOR_BYTES) {
        for (size_t i = 0; i < VECTOR_BYTES; i++)
            any |= needs_escape((unsigned char)text[at + i]);
        if (any)
            break;
    }
    while (at < length && !needs_escape((unsigned char)text[at]))
        at++;
    return at;
}

bt_status bt_output_quote(const char *text, size_t length, bt_error *err)
{
    BT_TRY(err, bt_output_write("\"", 1, err));
    for (const char *end = text + length; text < end; text++) {
        size_t plain = plain_length(text, (size_t)(end - text));
        BT_TRY(err, bt_output_write(text, plain, err));
        if ((text += plain) == end)
            break;
        const char pair[] = {'\\', *text == '\n' ? 'n' : *text};
        const char code[] = {
            '\\', 'u', '0', '0', "01"[*text >> 4 & 1], "0123456789abcdef"[*text & 15]};
        bool is_pair = pair[1] >= ' ';
        BT_TRY(err,
               bt_output_write(is_pair ? pair : code, is_pair ? sizeof pair : sizeof code, err));
    }
    return bt_output_write("\"", 1, err);
}

bt_status bt_output_finish(bt_error *err)
{
    BT_TRY(err, swap(err));
    return await_writer(err);
}
