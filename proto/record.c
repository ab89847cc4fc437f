#include "proto/record.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/nfs.h"
#include "base/private.h"

/* Small records need no allocation, so that a rank that is out of memory can still say so. */
enum { STACK_BYTES = 32 << 10, READ_TRIES = 4 };

bt_status bt_record_write(const char *path, const ProtobufCMessage *message, bt_record_kind kind,
                          bt_error *err)
{
    char small[STACK_BYTES];
    size_t size = BT_WIRE_HEADER_BYTES + protobuf_c_message_get_packed_size(message);
    char *frame = size <= sizeof small ? small : malloc(size);
    if (!frame)
        return BT_OUT_OF_MEMORY(err);
    bt_wire_encode(message, frame);
    bt_status status =
        kind == BT_RECORD_EXCLUSIVE
            ? bt_private_file_create(path, frame, size, err)
            : bt_private_file_replace(path, frame, size, kind == BT_RECORD_DURABLE, err);
    if (frame != small)
        free(frame);
    return status;
}

/* Returns 0 or an errno. The file is read, not mapped: on NFS, touching a page of a replaced file
 * kills the reader. */
static int read_message(int descriptor, const ProtobufCMessageDescriptor *type, void **message)
{
    struct stat info;
    if (fstat(descriptor, &info) != 0)
        return errno;
    if (info.st_size > 2 * (off_t)BT_WIRE_REQUEST_BYTES_MAX)
        return EINVAL;
    char small[STACK_BYTES];
    size_t room = BT_MAX((size_t)info.st_size, sizeof small);
    char *frame = room == sizeof small ? small : malloc(room);
    ssize_t size = frame ? read(descriptor, frame, room) : -1;
    int failure = size < 0 ? errno : EINVAL;
    if (size > 0)
        bt_wire_decode(frame, (size_t)size, type, message, &(bt_error){0});
    if (frame != small)
        free(frame);
    return *message ? 0 : failure;
}

/* A record that another host replaces between the open and the read gives ESTALE, so transient
 * errors are retried. */
void *bt_record_read(const char *path, const ProtobufCMessageDescriptor *type)
{
    void *message = NULL;
    int failure = EAGAIN;
    for (int tries = 0;
         failure && failure != EINVAL && !bt_errno_is_lasting(failure) && tries < READ_TRIES;
         tries++) {
        bt_nfs_revalidate_parent(path);
        int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        failure = descriptor < 0 ? errno : read_message(descriptor, type, &message);
        if (descriptor >= 0)
            close(descriptor);
    }
    errno = failure;
    return message;
}
