/* Where the server listens, and the key that it asks for. */
#ifndef BT_WORKER_SERVE_LISTENER_H
#define BT_WORKER_SERVE_LISTENER_H

#include <stdint.h>

#include "base/files.h"

typedef struct {
    int socket; /* or -1 */
    bool loopback;
    bt_path url;
} bt_door;

/* Port 0 takes any free one. The caller closes the socket either way. */
bt_status bt_door_open(const char *host, int64_t port, bt_door *door, bt_error *err);

/* Reads the key from a file. One that is missing is made first, for this account alone. */
bt_status bt_door_key(const char *path, bt_path *key, bt_error *err);

#endif
