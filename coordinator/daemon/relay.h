/* A connection limit in front of ZeroMQ, which accepts connections until the process has no
 * descriptors left, and then aborts. A relay's thread accepts them instead, and copies their bytes
 * to and from a private Unix socket of ZeroMQ's, the backend. CURVE still runs from end to end. */
#ifndef BT_COORDINATOR_DAEMON_RELAY_H
#define BT_COORDINATOR_DAEMON_RELAY_H

#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

enum { BT_RELAY_DESCRIPTORS = 3 }; /* for each connection, with ZeroMQ's */

typedef struct bt_relay bt_relay;

typedef struct {
    const char *backend_path;
    size_t connections; /* the most at once */
    bool is_local;      /* it serves a Unix socket, and tells the backend each client's uid */
} bt_relay_options;

/* Borrows a listening socket that does not block. The caller stops *out, even after a failure. */
bt_status bt_relay_start(int listener, bt_relay_options options, bt_relay **out, bt_error *err);

/* Passes on what the backend has already sent. Accepts NULL. */
void bt_relay_stop(bt_relay *relay);

#endif
