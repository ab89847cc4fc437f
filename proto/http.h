/* Puts the connections of a libmicrohttpd daemon into a table, which evicts the idle ones. */
#ifndef BT_PROTO_HTTP_H
#define BT_PROTO_HTTP_H

#include <microhttpd.h>

#include "proto/connections.h"

void bt_http_track(void *table, struct MHD_Connection *connection, void **context,
                   enum MHD_ConnectionNotificationCode event);

/* Options for MHD_start_daemon(). */
#define BT_HTTP_TRACKING(table)                                                                    \
    MHD_OPTION_CONNECTION_LIMIT, (unsigned)(table)->limit, MHD_OPTION_NOTIFY_CONNECTION,           \
        bt_http_track, (table)

void bt_http_mark(bt_connections *table, struct MHD_Connection *connection,
                  bt_connection_state state);

#endif
