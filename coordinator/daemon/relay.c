#include "coordinator/daemon/relay.h"

#include <endian.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/array.h"
#include "proto/connections.h"
#include "proto/wire.h"

enum { BUFFER_BYTES = 64 << 10, COPIES_PER_TURN = 16, ACCEPTS_PER_TURN = 4, EVENTS_PER_TURN = 64 };
enum { ACCEPT_RETRY_MS = 10 };

/* ZMTP's greeting has 64 bytes. CURVE's WELCOME follows it only if the client has shown that it
 * knows the server's key, and until then the client has no reason to send much. */
enum { GREETING_BYTES = 64, WELCOMED_BYTES = GREETING_BYTES + 168, ANONYMOUS_BYTES_MAX = 4096 };

typedef struct {
    bt_connection client; /* first, so that the table's entry is the tunnel */
    int backend;          /* -1 until the client has sent something */
    size_t received, sent;
    bool is_named; /* the backend has been told the uid of this local client */
} tunnel;

struct bt_relay {
    int listener, events, stop;
    struct sockaddr_un backend;
    bt_connections tunnels;
    pthread_t thread;
    bool is_local, is_running;
    char buffer[BUFFER_BYTES];
};

static bool watch(const bt_relay *relay, int operation, int socket, tunnel *t)
{
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET, {.ptr = t}};
    return epoll_ctl(relay->events, operation, socket, &event) == 0;
}

/* A child between fork and exec shares the socket, so closing alone would leave it watched. */
static void close_socket(const bt_relay *relay, int socket)
{
    epoll_ctl(relay->events, EPOLL_CTL_DEL, socket, NULL);
    close(socket);
}

static void close_tunnel(bt_relay *relay, tunnel *t)
{
    bt_connections_remove(&relay->tunnels, &t->client);
    close_socket(relay, t->client.socket);
    if (t->backend >= 0)
        close_socket(relay, t->backend);
    free(t);
}

/* Bytes leave the sender's socket only once the receiver's has taken them, so a tunnel needs no
 * buffer. Returns false at the stream's end. */
static bool copy(bt_relay *relay, tunnel *t, int from, int to, size_t *count, size_t count_max)
{
    for (int i = 0; i < COPIES_PER_TURN; i++) {
        if (*count == count_max)
            return true;
        ssize_t size =
            recv(from, relay->buffer, BT_MIN(sizeof relay->buffer, count_max - *count), MSG_PEEK);
        if (size > 0)
            size = send(to, relay->buffer, (size_t)size, MSG_NOSIGNAL);
        if (size <= 0)
            return size < 0 && errno == EAGAIN;
        if (recv(from, relay->buffer, (size_t)size, 0) != size)
            return false;
        *count += (size_t)size;
    }
    return watch(relay, EPOLL_CTL_MOD, from, t); /* which reports the rest in the next turn */
}

static bool connect_backend(const bt_relay *relay, tunnel *t)
{
    t->backend = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return t->backend >= 0 &&
           connect(t->backend, (const struct sockaddr *)&relay->backend, sizeof relay->backend) ==
               0 &&
           watch(relay, EPOLL_CTL_ADD, t->backend, t);
}

/* After its greeting a local client sends ZMTP's READY command: flags, a size of 1 or 8 bytes, the
 * command's name, and properties. This puts the uid that the kernel reports before those. ZeroMQ
 * keeps the first property of a name, so a client cannot claim another. Returns false to refuse. */
static bool name_client(tunnel *t)
{
    enum { COMMAND = 4, LONG = 2, SIZE_BYTES = 8 };
    static const char ready[] = "\5READY", property[] = BT_WIRE_UID_PROPERTY;
    uint8_t head[1 + SIZE_BYTES + sizeof ready - 1];
    ssize_t peeked = recv(t->client.socket, head, sizeof head, MSG_PEEK);
    if (peeked < (ssize_t)sizeof head) /* a whole READY is longer */
        return peeked > 0 || (peeked < 0 && errno == EAGAIN);
    size_t name_at = head[0] & LONG ? 1 + SIZE_BYTES : 2, head_size = name_at + strlen(ready);
    uint64_t size = 0;
    for (size_t i = 1; i < name_at; i++)
        size = size << 8 | head[i];
    struct ucred peer;
    if ((head[0] & ~LONG) != COMMAND || size < strlen(ready) || size > ANONYMOUS_BYTES_MAX ||
        memcmp(head + name_at, ready, strlen(ready)) != 0 ||
        getsockopt(t->client.socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) !=
            0)
        return false;

    char uid[16], frame[64] = {COMMAND | LONG}, *name = frame + 1 + SIZE_BYTES;
    uint32_t digits = (uint32_t)snprintf(uid, sizeof uid, "%u", (unsigned)peer.uid);
    char *end = mempcpy(name, ready, strlen(ready));
    *end++ = sizeof property - 1;
    end = mempcpy(end, property, strlen(property));
    end = mempcpy(end, &(uint32_t){htobe32(digits)}, sizeof(uint32_t));
    end = mempcpy(end, uid, digits);
    memcpy(frame + 1, &(uint64_t){htobe64(size - strlen(ready) + (size_t)(end - name))},
           SIZE_BYTES);
    t->is_named = recv(t->client.socket, head, head_size, 0) == (ssize_t)head_size &&
                  send(t->backend, frame, (size_t)(end - frame), MSG_NOSIGNAL) == end - frame;
    return t->is_named;
}

static bool copy_from_client(bt_relay *relay, tunnel *t)
{
    if (relay->is_local && !t->is_named) {
        if (!copy(relay, t, t->client.socket, t->backend, &t->received, GREETING_BYTES) ||
            (t->received == GREETING_BYTES && !name_client(t)))
            return false;
        if (!t->is_named)
            return true;
    }
    return copy(relay, t, t->client.socket, t->backend, &t->received, SIZE_MAX);
}

/* Returns false if the tunnel has ended. */
static bool forward(bt_relay *relay, tunnel *t)
{
    if (t->client.state == BT_CONNECTION_EVICTED)
        return false;
    if (t->backend < 0) {
        ssize_t size = recv(t->client.socket, relay->buffer, 1, MSG_PEEK);
        if (size <= 0)
            return size < 0 && errno == EAGAIN;
        if (!connect_backend(relay, t))
            return false;
    }
    bool is_open = copy_from_client(relay, t) &&
                   copy(relay, t, t->backend, t->client.socket, &t->sent, SIZE_MAX);
    if (relay->is_local ? !t->is_named : t->sent < WELCOMED_BYTES)
        return is_open && t->received <= ANONYMOUS_BYTES_MAX;
    bt_connections_mark(&relay->tunnels, &t->client, BT_CONNECTION_AUTHENTICATED);
    return is_open;
}

static void accept_clients(bt_relay *relay)
{
    for (int i = 0;
         i < ACCEPTS_PER_TURN && bt_connections_count(&relay->tunnels) < relay->tunnels.limit;
         i++) {
        int client = accept4(relay->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (client < 0 && errno != EAGAIN)
            usleep(ACCEPT_RETRY_MS * 1000);
        if (client < 0)
            return;
        tunnel *t = calloc(1, sizeof *t);
        if (!t) {
            close(client);
            return;
        }
        t->backend = -1;
        if (!relay->is_local)
            setsockopt(client, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        bt_connections_add(&relay->tunnels, &t->client, client);
        if (!watch(relay, EPOLL_CTL_ADD, client, t))
            close_tunnel(relay, t);
    }
}

static void close_evicted(bt_relay *relay)
{
    for (bt_connection *next, *c = TAILQ_FIRST(&relay->tunnels.lists[BT_CONNECTION_EVICTED]); c;
         c = next) {
        next = TAILQ_NEXT(c, link);
        close_tunnel(relay, (tunnel *)c);
    }
}

/* A tunnel can have two events in a turn, so those that end are closed only after it. */
static void *run(void *opaque)
{
    bt_relay *relay = opaque;
    for (bool stops = false; !stops;) {
        struct epoll_event events[EVENTS_PER_TURN];
        int count = epoll_wait(relay->events, events, EVENTS_PER_TURN, -1);
        for (int i = 0; i < count; i++) {
            tunnel *t = events[i].data.ptr;
            if (events[i].data.ptr == &relay->stop)
                stops = true;
            else if (events[i].data.ptr == &relay->listener)
                accept_clients(relay);
            else if (!forward(relay, t))
                bt_connections_mark(&relay->tunnels, &t->client, BT_CONNECTION_EVICTED);
        }
        close_evicted(relay);
    }
    return NULL;
}

static bool watch_input(const bt_relay *relay, int *descriptor)
{
    struct epoll_event event = {EPOLLIN, {.ptr = descriptor}};
    return epoll_ctl(relay->events, EPOLL_CTL_ADD, *descriptor, &event) == 0;
}

bt_status bt_relay_start(int listener, bt_relay_options options, bt_relay **out, bt_error *err)
{
    bt_relay *relay = *out = calloc(1, sizeof *relay);
    if (!relay)
        return BT_OUT_OF_MEMORY(err);
    relay->listener = listener;
    relay->backend.sun_family = AF_UNIX;
    snprintf(relay->backend.sun_path, sizeof relay->backend.sun_path, "%s", options.backend_path);
    relay->is_local = options.is_local;
    bt_connections_init(&relay->tunnels, options.connections);
    relay->events = epoll_create1(EPOLL_CLOEXEC);
    relay->stop = eventfd(0, EFD_CLOEXEC);
    relay->is_running = watch_input(relay, &relay->listener) && watch_input(relay, &relay->stop) &&
                        (errno = pthread_create(&relay->thread, NULL, run, relay)) == 0;
    return relay->is_running ? BT_OK : BT_FAIL(err, BT_FAILED, "cannot accept connections: %m");
}

void bt_relay_stop(bt_relay *relay)
{
    if (!relay)
        return;
    if (relay->is_running && eventfd_write(relay->stop, 1) == 0)
        pthread_join(relay->thread, NULL);
    for (bt_connection_state state = 0; state < BT_CONNECTION_EVICTED; state++) {
        for (bt_connection *c; (c = TAILQ_FIRST(&relay->tunnels.lists[state]));) {
            tunnel *t = (tunnel *)c;
            if (t->backend >= 0)
                copy(relay, t, t->backend, c->socket, &t->sent, SIZE_MAX);
            bt_connections_mark(&relay->tunnels, c, BT_CONNECTION_EVICTED);
        }
    }
    close_evicted(relay);
    if (relay->events >= 0)
        close(relay->events);
    if (relay->stop >= 0)
        close(relay->stop);
    free(relay);
}
