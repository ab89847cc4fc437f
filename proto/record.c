#include "proto/record.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/nfs.h"

enum { RECORD_BYTES_MAX = 32 << 10, READ_TRIES = 4 };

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
static ssize_t read_frame(const char *path, char frame[RECORD_BYTES_MAX])
{
    bt_nfs_revalidate_parent(path);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return -errno;
    ssize_t size = read(descriptor, frame, RECORD_BYTES_MAX);
    size = size < 0 ? -errno : size;
    close(descriptor);
    return size;
}

/* A record that another host replaces between the open and the read gives ESTALE. */
void *bt_record_read(const char *path, const ProtobufCMessageDescriptor *type)
{
    char frame[RECORD_BYTES_MAX];
    ssize_t size = read_frame(path, frame);
    for (int tries = 1; size < 0 && !bt_errno_is_lasting((int)-size) && tries < READ_TRIES; tries++)
        size = read_frame(path, frame);
    void *message = NULL;
    if (size > 0)
        bt_wire_decode(frame, (size_t)size, type, &message, &(bt_error){0});
    if (!message)
        errno = size < 0 ? (int)-size : EINVAL;
    return message;
}
