#include "proto/record.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { RECORD_BYTES_MAX = 32 << 10 };

static bt_status fill_and_place(int descriptor, const char *draft, const char *path,
                                const ProtobufCMessage *message, bt_record_kind kind, bt_error *err)
{
    char frame[RECORD_BYTES_MAX];
    size_t size = BT_WIRE_HEADER_BYTES + protobuf_c_message_get_packed_size(message);
    if (size > sizeof frame)
        return BT_FAIL(err, BT_FAILED, "%s would pass the limit of %zu bytes", path, sizeof frame);
    bt_wire_encode(message, frame);
    BT_TRY(err, bt_file_write_all(descriptor, frame, size, path, err));
    if ((kind != BT_RECORD_FLEETING && fsync(descriptor) != 0) ||
        (kind == BT_RECORD_FIRST ? link : rename)(draft, path) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
    return BT_OK;
}

bt_status bt_record_write(const char *path, const ProtobufCMessage *message, bt_record_kind kind,
                          bt_error *err)
{
    bt_path draft = bt_path_format("%s.XXXXXX", path);
    int descriptor = mkostemp(draft.text, O_CLOEXEC);
    if (descriptor < 0)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
    bt_status status = fill_and_place(descriptor, draft.text, path, message, kind, err);
    close(descriptor);
    if (status != BT_OK || kind == BT_RECORD_FIRST)
        unlink(draft.text);
    BT_TRY(err, status);
    return kind == BT_RECORD_FLEETING ? BT_OK : bt_folder_sync(dirname(draft.text), err);
}

/* It is read, not mapped: on NFS, touching a page of a replaced file kills the reader. */
void *bt_record_read(const char *path, const ProtobufCMessageDescriptor *type)
{
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return NULL;
    char frame[RECORD_BYTES_MAX];
    ssize_t size = read(descriptor, frame, sizeof frame);
    close(descriptor);
    void *message = NULL;
    if (size > 0)
        bt_wire_decode(frame, (size_t)size, type, &message, &(bt_error){0});
    return message;
}
