/* Messages over ZeroMQ. Each is one frame: "BT", a little-endian 16-bit version, then protobuf. */
#ifndef BT_PROTO_WIRE_H
#define BT_PROTO_WIRE_H

#include <stdbool.h>

#include "base/error.h"
#include "proto/keys.h"
#include "service.pb-c.h"

/* These messages keep their released names in service.proto. */
typedef Bt__Charter bt_job_info;
typedef Bt__Standing bt_job_status;
typedef Bt__Pulse bt_heartbeat;
typedef Bt__Ending bt_exit_record;

enum { BT_WIRE_VERSION = 1, BT_WIRE_HEADER_BYTES = 4, BT_WIRE_REQUEST_BYTES_MAX = 20 << 20 };

/* It rises when requests gain fields that must not be ignored. 1 added stop_at, after and command,
 * and 2 saves_nothing and measures_hardware. */
enum { BT_WIRE_REVISION = 2 };

/* A request of one kind, as in BT_REQUEST(STOP, .stop = &stop). */
#define BT_REQUEST(KIND, ...)                                                                      \
    ((Bt__Request){PROTOBUF_C_MESSAGE_INIT(&bt__request__descriptor),                              \
                   .kind_case = BT__REQUEST__KIND_##KIND, __VA_ARGS__})

/* The ZMTP property in which a relay gives the uid of its client. */
#define BT_WIRE_UID_PROPERTY "X-Client-Uid"

/* How a listening end learns the uid of a message's sender. */
typedef enum { BT_SENDER_IS_PEER, BT_SENDER_NAMED_BY_RELAY, BT_SENDER_UNKNOWN } bt_wire_sender;

typedef struct {
    void *context, *socket;
    bt_wire_sender sender;
} bt_wire;

/* Opens the coordinator's end, or adds an address to it. TCP is encrypted with CURVE, and so needs
 * a private key. Its address may end in "*" for any free port, which goes to *port. The caller
 * closes *wire, even after a failure. */
bt_status bt_wire_listen(bt_wire *wire, const char *address, const char *private_key, int64_t *port,
                         bt_error *err);

/* The end of a client or worker. An address is ipc://PATH or tcp://HOST:PORT/PUBLIC_KEY.
 * Closing waits `linger_ms` at most for unsent messages. */
bt_status bt_wire_connect(bt_wire *wire, const char *address, int linger_ms, bt_error *err);
void bt_wire_close(bt_wire *wire); /* accepts {0} */

/* The public key in an address, or NULL if it is not for TCP. */
const char *bt_address_key(const char *address);

/* Who sent a message to a listening end, and so where its reply goes. */
typedef struct {
    unsigned char bytes[255];
    size_t size;
    int64_t uid; /* as a Unix socket tells it, or -1 */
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

/* Writes a message as a frame, of BT_WIRE_HEADER_BYTES more than its packed size. */
void bt_wire_encode(const ProtobufCMessage *message, void *frame);
void *bt_message_copy(const ProtobufCMessage *message); /* NULL if memory runs out */
void bt_message_free(void *message);                    /* accepts NULL */

#endif
