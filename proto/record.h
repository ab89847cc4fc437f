/* Protobuf messages stored as files, which pass between machines on shared storage and outlive
 * their writers. */
#ifndef BT_PROTO_RECORD_H
#define BT_PROTO_RECORD_H

#include "base/files.h"
#include "proto/wire.h"

typedef enum {
    BT_RECORD_VOLATILE, /* not synced, so a power cut may lose it */
    BT_RECORD_DURABLE,
    BT_RECORD_EXCLUSIVE, /* durable, and only if the file does not exist yet */
} bt_record_kind;

/* A reader sees the old record or the new, never a part. Only this account can read it. */
bt_status bt_record_write(const char *path, const ProtobufCMessage *message, bt_record_kind kind,
                          bt_error *err);

/* Sees what another host has just written. NULL, with errno, if the file is missing, unreadable or
 * damaged (EINVAL). The caller frees it with bt_message_free(). */
void *bt_record_read(const char *path, const ProtobufCMessageDescriptor *type);

#endif
