#include "proto/http.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "proto/keys.h"

bool bt_http_has_bearer(struct MHD_Connection *connection, const char *secret)
{
    static const char scheme[] = "Bearer ";
    const char *header =
        MHD_lookup_connection_value(connection, MHD_HEADER_KIND, MHD_HTTP_HEADER_AUTHORIZATION);
    return header && strncasecmp(header, scheme, strlen(scheme)) == 0 &&
           bt_secret_matches(secret, header + strlen(scheme));
}

struct MHD_Response *bt_http_text_response(char *text)
{
    struct MHD_Response *response =
        text ? MHD_create_response_from_buffer(strlen(text), text, MHD_RESPMEM_MUST_FREE) : NULL;
    if (!response)
        free(text);
    return response;
}

enum MHD_Result bt_http_respond(struct MHD_Connection *connection, unsigned status,
                                const char *type, struct MHD_Response *response)
{
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, type);
    MHD_add_response_header(response, MHD_HTTP_HEADER_CACHE_CONTROL, "no-store");
    if (status == MHD_HTTP_TOO_MANY_REQUESTS)
        MHD_add_response_header(response, MHD_HTTP_HEADER_RETRY_AFTER, "1");
    if (status == MHD_HTTP_UNAUTHORIZED)
        MHD_add_response_header(response, MHD_HTTP_HEADER_WWW_AUTHENTICATE, "Bearer");
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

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
