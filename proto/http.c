#include "proto/http.h"

#include <stdlib.h>

void bt_http_track(void *table, struct MHD_Connection *connection, void **context,
                   enum MHD_ConnectionNotificationCode event)
{
    if (event == MHD_CONNECTION_NOTIFY_CLOSED) {
        if (*context)
            bt_connections_remove(table, *context);
        free(*context);
        *context = NULL;
        return;
    }
    int socket = MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
    if ((*context = malloc(sizeof(bt_connection))))
        bt_connections_add(table, *context, socket);
    else
        shutdown(socket, SHUT_RDWR);
}

void bt_http_mark(bt_connections *table, struct MHD_Connection *connection,
                  bt_connection_state state)
{
    bt_connection *tracked =
        MHD_get_connection_info(connection, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    if (tracked)
        bt_connections_mark(table, tracked, state);
}
