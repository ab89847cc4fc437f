/* A connection limit that idle or slow clients cannot exhaust: once the table is full, each new
 * connection evicts the oldest unauthenticated one. Not thread-safe. */
#ifndef BT_PROTO_CONNECTIONS_H
#define BT_PROTO_CONNECTIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/queue.h>

typedef enum {
    BT_CONNECTION_ANONYMOUS,
    BT_CONNECTION_AUTHENTICATED,
    BT_CONNECTION_BUSY,    /* being answered, and never evicted */
    BT_CONNECTION_EVICTED, /* shut down, and not yet closed by its owner */
    BT_CONNECTION_STATES,
} bt_connection_state;

typedef struct bt_connection {
    int socket;
    bt_connection_state state;
    TAILQ_ENTRY(bt_connection) link;
} bt_connection;

/* It must not move once it is initialised. */
typedef struct {
    size_t capacity;
    size_t limit; /* at which the owner stops accepting, until it has closed the evicted */
    size_t counts[BT_CONNECTION_STATES];
    TAILQ_HEAD(, bt_connection) lists[BT_CONNECTION_STATES]; /* least recently active first */
} bt_connections;

/* Raises the soft limit on descriptors, and returns how many are left beyond `reserved`. */
size_t bt_descriptors_available(size_t reserved);

void bt_connections_init(bt_connections *table, size_t limit);
size_t bt_connections_count(const bt_connections *table);

/* The caller owns the connection and its socket. An evicted one reads as closed by its peer. */
void bt_connections_add(bt_connections *table, bt_connection *connection, int socket);
void bt_connections_remove(bt_connections *table, bt_connection *connection);

/* Also makes it the most recently active. */
void bt_connections_mark(bt_connections *table, bt_connection *connection,
                         bt_connection_state state);

#endif
