#include "proto/record.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/nfs.h"
#include "base/private.h"

enum { RECORD_BYTES_MAX = 32 << 10, READ_TRIES = 4 };

bt_status bt_record_write(const char *path, const ProtobufCMessage *message, bt_record_kind kind,
                          bt_error *err)
{
    char frame[RECORD_BYTES_MAX];
    size_t size = BT_WIRE_HEADER_BYTES + protobuf_c_message_get_packed_size(message);
    if (size > sizeof frame)
        return BT_FAIL(err, BT_FAILED, "%s would pass the limit of %zu bytes", path, sizeof frame);
    bt_wire_encode(message, frame);
    if (kind == BT_RECORD_EXCLUSIVE)
        return bt_private_file_create(path, frame, size, err);
    return bt_private_file_replace(path, frame, size, kind == BT_RECORD_DURABLE, err);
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
