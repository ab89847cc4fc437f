#include "proto/wire.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zmq.h>

#include "base/array.h"
#include "base/files.h"

enum { RECONNECT_MS = 20, RECONNECT_MAX_MS = 1000, LISTENER_LINGER_MS = 500, QUEUE_LENGTH = 100 };
enum { DECODED_REQUEST_BYTES_MAX = 48 << 20, ALLOCATION_OVERHEAD = 32 };

static const uint8_t header[BT_WIRE_HEADER_BYTES] = {'B', 'T', BT_WIRE_VERSION, 0};

static bool set_option(const bt_wire *wire, int option, int value)
{
    return zmq_setsockopt(wire->socket, option, &value, sizeof value) == 0;
}

static bool open_socket(bt_wire *wire, int type, int linger_ms)
{
    wire->context = zmq_ctx_new();
    wire->socket = wire->context ? zmq_socket(wire->context, type) : NULL;
    return wire->socket && set_option(wire, ZMQ_LINGER, linger_ms);
}

static bool set_key(const bt_wire *wire, int option, const char *key)
{
    uint8_t bytes[BT_KEY_BYTES];
    errno = EINVAL;
    return bt_key_decode(key, bytes) &&
           zmq_setsockopt(wire->socket, option, bytes, sizeof bytes) == 0;
}

static int64_t bound_port(const bt_wire *wire)
{
    bt_path address = {":0"};
    zmq_getsockopt(wire->socket, ZMQ_LAST_ENDPOINT, address.text, &(size_t){sizeof address.text});
    return strtoll(strrchr(address.text, ':') + 1, NULL, 10);
}

bt_status bt_wire_listen(bt_wire *wire, const char *address, const char *private_key, int64_t *port,
                         bt_error *err)
{
    const int64_t limit = BT_WIRE_REQUEST_BYTES_MAX;
    /* Each address keeps the options that were set when it was bound. */
    if ((!wire->socket && !open_socket(wire, ZMQ_ROUTER, LISTENER_LINGER_MS)) ||
        zmq_setsockopt(wire->socket, ZMQ_MAXMSGSIZE, &limit, sizeof limit) != 0 ||
        !set_option(wire, ZMQ_RCVHWM, QUEUE_LENGTH) ||
        (private_key && !set_key(wire, ZMQ_CURVE_SECRETKEY, private_key)) ||
        !set_option(wire, ZMQ_CURVE_SERVER, private_key != NULL) ||
        zmq_bind(wire->socket, address) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot listen at %s: %s", address, zmq_strerror(errno));
    if (port)
        *port = bound_port(wire);
    return BT_OK;
}

const char *bt_address_key(const char *address)
{
    static const char scheme[] = "tcp://";
    return strncmp(address, scheme, strlen(scheme)) == 0 ? strrchr(address, '/') + 1 : NULL;
}

/* The client's key pair is ephemeral and only encrypts: the client authenticates within its
 * messages. */
static bool trust_server(const bt_wire *wire, const char *server_key)
{
    bt_key own;
    return bt_key_generate(&own, &(bt_error){0}) == BT_OK &&
           set_key(wire, ZMQ_CURVE_SERVERKEY, server_key) &&
           set_key(wire, ZMQ_CURVE_SECRETKEY, own.text) &&
           set_key(wire, ZMQ_CURVE_PUBLICKEY, bt_key_public(own.text).text);
}

bt_status bt_wire_connect(bt_wire *wire, const char *address, int linger_ms, bt_error *err)
{
    const char *key = bt_address_key(address);
    int length = key ? (int)(key - 1 - address) : (int)strlen(address);
    if (!open_socket(wire, ZMQ_DEALER, linger_ms) || (key && !trust_server(wire, key)) ||
        !set_option(wire, ZMQ_SNDHWM, QUEUE_LENGTH) ||
        !set_option(wire, ZMQ_RECONNECT_IVL, RECONNECT_MS) ||
        !set_option(wire, ZMQ_RECONNECT_IVL_MAX, RECONNECT_MAX_MS) ||
        zmq_connect(wire->socket, bt_path_format("%.*s", length, address).text) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot connect to %s: %s", address, zmq_strerror(errno));
    return BT_OK;
}

void bt_wire_close(bt_wire *wire)
{
    if (wire->socket)
        zmq_close(wire->socket);
    while (wire->context && zmq_ctx_term(wire->context) != 0 && errno == EINTR)
        continue;
    *wire = (bt_wire){0};
}

void bt_wire_encode(const ProtobufCMessage *message, void *frame)
{
    protobuf_c_message_pack(message, mempcpy(frame, header, sizeof header));
}

bool bt_wire_send(bt_wire *wire, const bt_peer *peer, const ProtobufCMessage *message)
{
    zmq_msg_t frame;
    if (zmq_msg_init_size(&frame, sizeof header + protobuf_c_message_get_packed_size(message)) != 0)
        return false;
    bt_wire_encode(message, zmq_msg_data(&frame));
    bool sent = (!peer || zmq_send(wire->socket, peer->bytes, peer->size,
                                   ZMQ_SNDMORE | ZMQ_DONTWAIT) >= 0) &&
                zmq_msg_send(&frame, wire->socket, ZMQ_DONTWAIT) >= 0;
    zmq_msg_close(&frame);
    return sent;
}

bool bt_wire_wait(bt_wire *wire, int timeout_ms)
{
    zmq_pollitem_t item = {.socket = wire->socket, .events = ZMQ_POLLIN};
    return zmq_poll(&item, 1, timeout_ms) > 0;
}

/* Caps the memory that decoding takes, since an item of 2 bytes takes about 70. */
static void *allocate_within(void *budget, size_t size)
{
    size_t *left = budget, cost = size + ALLOCATION_OVERHEAD;
    *left = cost < *left ? *left - cost : 0;
    return *left ? malloc(size) : NULL;
}

static void release(void *budget, void *memory)
{
    (void)budget;
    free(memory);
}

static bt_status decode(const void *frame, size_t size, const ProtobufCMessageDescriptor *type,
                        size_t budget, void *message, bt_error *err)
{
    ProtobufCAllocator allocator = {allocate_within, release, &budget};
    const uint8_t *bytes = frame;
    ProtobufCMessage *decoded = NULL;
    int version =
        size >= sizeof header && memcmp(bytes, header, 2) == 0 ? bytes[2] | bytes[3] << 8 : 0;
    if (version == BT_WIRE_VERSION)
        decoded = protobuf_c_message_unpack(type, &allocator, size - sizeof header,
                                            bytes + sizeof header);
    memcpy(message, &decoded, sizeof decoded);
    if (version > BT_WIRE_VERSION)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "a message of version %d reached a program that reads version %d; after an "
                       "upgrade, restart the coordinator with `bt coordinator stop`",
                       version, BT_WIRE_VERSION);
    if (!budget)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the request has too many items to decode in %d MiB; send less at once",
                       DECODED_REQUEST_BYTES_MAX >> 20);
    return decoded ? BT_OK
                   : BT_FAIL(err, BT_BAD_INPUT, "a message is damaged, or is not BluTrain's");
}

bt_status bt_wire_decode(const void *frame, size_t size, const ProtobufCMessageDescriptor *type,
                         void *message, bt_error *err)
{
    return decode(frame, size, type, SIZE_MAX, message, err);
}

/* ZeroMQ gives the peer of a Unix socket as localhost:UID:GID:PID, and that of TCP as a number. A
 * peer may send a property of the same name in its greeting, but ZeroMQ's own comes first. */
static int64_t sender_uid(const bt_wire *wire, const zmq_msg_t *frame)
{
    static const char local[] = "localhost:";
    const char *address = zmq_msg_gets(frame, "Peer-Address");
    if (wire->sender == BT_SENDER_UNKNOWN || !address ||
        strncmp(address, local, strlen(local)) != 0)
        return -1;
    int64_t peer = strtoll(address + strlen(local), NULL, 10);
    if (wire->sender == BT_SENDER_IS_PEER)
        return peer;
    const char *client = zmq_msg_gets(frame, BT_WIRE_UID_PROPERTY);
    return client && peer == geteuid() ? strtoll(client, NULL, 10) : -1;
}

bt_status bt_wire_receive(bt_wire *wire, bt_peer *peer, const ProtobufCMessageDescriptor *type,
                          void *message, bt_error *err)
{
    if (peer) {
        int size = zmq_recv(wire->socket, peer->bytes, sizeof peer->bytes, ZMQ_DONTWAIT);
        peer->size = BT_MIN((size_t)BT_MAX(size, 0), sizeof peer->bytes);
    }
    /* Only the last frame of a multipart message counts. All are read, so that none is taken for
     * the next message. */
    zmq_msg_t frame;
    zmq_msg_init(&frame);
    while (zmq_msg_recv(&frame, wire->socket, ZMQ_DONTWAIT) >= 0 && zmq_msg_more(&frame))
        continue;
    if (peer)
        peer->uid = sender_uid(wire, &frame);
    bt_status status = decode(zmq_msg_data(&frame), zmq_msg_size(&frame), type,
                              peer ? DECODED_REQUEST_BYTES_MAX : SIZE_MAX, message, err);
    zmq_msg_close(&frame);
    return status;
}

void *bt_message_copy(const ProtobufCMessage *message)
{
    uint8_t *packed = malloc(protobuf_c_message_get_packed_size(message) + 1);
    void *copy = packed
                     ? protobuf_c_message_unpack(message->descriptor, NULL,
                                                 protobuf_c_message_pack(message, packed), packed)
                     : NULL;
    free(packed);
    return copy;
}

void bt_message_free(void *message)
{
    protobuf_c_message_free_unpacked(message, NULL);
}
