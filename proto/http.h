/* What the HTTP servers share on top of libmicrohttpd. */
#ifndef BT_PROTO_HTTP_H
#define BT_PROTO_HTTP_H

#include <microhttpd.h>

#include "proto/connections.h"

/* Whether the request has the header "Authorization: Bearer SECRET". */
bool bt_http_has_bearer(struct MHD_Connection *connection, const char *secret);

/* Takes text from malloc(). NULL if that is NULL, or memory runs out. */
struct MHD_Response *bt_http_text_response(char *text);

/* Adds the headers that every response has, queues it and releases it. Accepts NULL, and then has
 * the connection closed. */
enum MHD_Result bt_http_respond(struct MHD_Connection *connection, unsigned status,
                                const char *type, struct MHD_Response *response);

/* Puts a daemon's connections into a table, which evicts the idle ones. */
void bt_http_track(void *table, struct MHD_Connection *connection, void **context,
                   enum MHD_ConnectionNotificationCode event);

/* Options for MHD_start_daemon(). */
#define BT_HTTP_TRACKING(table)                                                                    \
    MHD_OPTION_CONNECTION_LIMIT, (unsigned)(table)->limit, MHD_OPTION_NOTIFY_CONNECTION,           \
        bt_http_track, (table)

void bt_http_mark(bt_connections *table, struct MHD_Connection *connection,
                  bt_connection_state state);

#endif
