/* Listening sockets. They do not block, and children do not inherit them. */
#ifndef BT_PROTO_LISTENER_H
#define BT_PROTO_LISTENER_H

#include <netdb.h>
#include <stdint.h>

#include "base/error.h"

typedef struct {
    int socket; /* or -1 */
    int64_t port;
    char address[NI_MAXHOST]; /* numeric */
} bt_listener;

/* Listens on TCP at the first address of `host` in `family`, which may be AF_UNSPEC. Port 0 takes
 * any free one. A host without an address is BT_BAD_INPUT. The message gives no remedy. */
bt_status bt_listen_tcp(const char *host, int family, int64_t port, bt_listener *out,
                        bt_error *err);

/* Replaces an old socket at the path, and refuses to replace anything else with BT_BAD_INPUT. */
bt_status bt_listen_unix(const char *path, bt_listener *out, bt_error *err);

void bt_listener_close(bt_listener *listener);

#endif
