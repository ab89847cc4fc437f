/* Messages over ZeroMQ. Each is one frame: "BT", a little-endian 16-bit version, then protobuf. */
#ifndef BT_PROTO_WIRE_H
#define BT_PROTO_WIRE_H

#include <stdbool.h>

#include "base/error.h"
#include "service.pb-c.h"

enum { BT_WIRE_VERSION = 1, BT_WIRE_HEADER_BYTES = 4, BT_WIRE_REQUEST_BYTES_MAX = 20 << 20 };

/* How a coordinator tells the workers that it launches where to report, and as whom. */
#define BT_REPORT_ADDRESS_VARIABLE "BT_REPORT_TO"
#define BT_REPORT_JOB_VARIABLE "BT_JOB"
#define BT_REPORT_ATTEMPT_VARIABLE "BT_JOB_ATTEMPT"

/* A request of one kind, as in BT_REQUEST(STOP, .stop = &stop). */
#define BT_REQUEST(KIND, ...)                                                                      \
    ((Bt__Request){PROTOBUF_C_MESSAGE_INIT(&bt__request__descriptor),                              \
                   .kind_case = BT__REQUEST__KIND_##KIND, __VA_ARGS__})

typedef struct {
    void *context, *socket;
} bt_wire;

/* The coordinator's end, and the end of a client or worker. Closing waits `linger_ms` at most for
 * unsent messages. The caller closes *wire, even after a failure. */
bt_status bt_wire_listen(bt_wire *wire, const char *address, int linger_ms, bt_error *err);
bt_status bt_wire_connect(bt_wire *wire, const char *address, int linger_ms, bt_error *err);
void bt_wire_close(bt_wire *wire); /* accepts {0} */

/* Who sent a message to a listening end, and so where its reply goes. */
typedef struct {
    unsigned char bytes[255];
    size_t size;
} bt_peer;

/* A connecting end passes no peer. Sending never waits: with the queue full, it is false. */
bool bt_wire_send(bt_wire *wire, const bt_peer *peer, const ProtobufCMessage *message);

/* True once a message has come, and false after `timeout_ms`. */
bool bt_wire_wait(bt_wire *wire, int timeout_ms);

/* Takes a message that has come. The caller frees *message, a pointer to a `type`. */
bt_status bt_wire_receive(bt_wire *wire, bt_peer *peer, const ProtobufCMessageDescriptor *type,
                          void *message, bt_error *err);
bt_status bt_wire_decode(const void *frame, size_t size, const ProtobufCMessageDescriptor *type,
                         void *message, bt_error *err);
void bt_message_free(void *message); /* accepts NULL */

#endif
