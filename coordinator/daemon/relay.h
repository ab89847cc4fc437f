/* The coordinator's TCP port. ZeroMQ accepts every connection until the process has no descriptors
 * left, so this thread accepts them instead, within a limit, and copies their bytes to and from a
 * private Unix socket of ZeroMQ's. CURVE still runs from end to end. */
#ifndef BT_COORDINATOR_DAEMON_RELAY_H
#define BT_COORDINATOR_DAEMON_RELAY_H

#include <stddef.h>

#include "base/error.h"

enum { BT_RELAY_DESCRIPTORS = 3 }; /* for each connection, with ZeroMQ's */

typedef struct bt_relay bt_relay;

/* Borrows a listening socket that does not block. The caller stops *out, even after a failure. */
bt_status bt_relay_start(int listener, const char *backend_path, size_t connections, bt_relay **out,
                         bt_error *err);

/* Passes on what the backend has already sent. Accepts NULL. */
void bt_relay_stop(bt_relay *relay);

#endif
