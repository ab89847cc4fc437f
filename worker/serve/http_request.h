/* An HTTP request to `bt serve`. While it has nothing to send, its connection is suspended. */
#ifndef BT_WORKER_SERVE_HTTP_REQUEST_H
#define BT_WORKER_SERVE_HTTP_REQUEST_H

#include "worker/serve/reply.h"
#include "worker/serve/server.h"

/* It lives from the request's headers to the end of its response. */
typedef struct bt_http_request {
    bt_model_server *server;
    struct MHD_Connection *connection;
    bt_text body, events; /* the body received; the server-sent events of a stream */
    size_t sent;          /* bytes of `events` */
    bool too_large, displaced, suspended, abandoned, has_token, ended;
    bt_request request;
    bt_stream_position *streamed; /* for each completion, once they are submitted */
    char id[32];
    int64_t created;
    double start;
} bt_http_request;

/* Both take ownership of the response or value. */
enum MHD_Result bt_http_request_respond(bt_http_request *x, unsigned status, const char *type,
                                        struct MHD_Response *response);
enum MHD_Result bt_http_request_respond_json(bt_http_request *x, unsigned status, json_t *value);

/* An error as OpenAI's clients expect it. */
enum MHD_Result bt_http_request_refuse(bt_http_request *x, unsigned status, const char *code,
                                       const char *format, ...) BT_PRINTF(4);

/* Called once the body is whole, and again whenever the connection is resumed with no response. */
enum MHD_Result bt_http_request_complete(bt_http_request *x, bool chat);

/* Call it after each decoding step. It resumes the connection if there is something to send. */
void bt_http_request_advance(bt_http_request *x);

/* Resumes the connection, to close it, if its client has gone or the server is stopping. */
void bt_http_request_watch(bt_http_request *x);

/* Adds to the body, and drops the oldest other bodies if all together grow too large. False when
 * memory runs out. */
bool bt_http_request_receive(bt_http_request *x, const char *bytes, size_t length);

void bt_http_request_destroy(bt_http_request *x);

#endif
