/* An HTTP request to `bt serve`. While it has nothing to send, its connection is suspended. */
#ifndef BT_WORKER_SERVE_HTTP_REQUEST_H
#define BT_WORKER_SERVE_HTTP_REQUEST_H

#include "worker/serve/reply.h"
#include "worker/serve/server.h"

/* An HTTP request, from its headers to the end of its reply. */
typedef struct bt_exchange {
    bt_model_server *server;
    struct MHD_Connection *connection;
    bt_text body, events; /* received; and of a stream, not yet sent */
    size_t sent;          /* of the events */
    bool too_large, displaced, suspended, abandoned, has_token, ended;
    bt_request request;
    bt_told *told; /* for each completion, once they are submitted */
    char id[32];
    int64_t created;
    double start;
} bt_exchange;

/* Both take what they are given. */
enum MHD_Result bt_exchange_respond(bt_exchange *x, unsigned status, const char *type,
                                    struct MHD_Response *response);
enum MHD_Result bt_exchange_respond_json(bt_exchange *x, unsigned status, json_t *value);

/* An error as OpenAI's clients expect it. */
enum MHD_Result bt_exchange_refuse(bt_exchange *x, unsigned status, const char *code,
                                   const char *format, ...) BT_PRINTF(4);

/* Called once the body is whole, and again whenever the connection is resumed with no response. */
enum MHD_Result bt_exchange_complete(bt_exchange *x, bool chat);

/* After a step: wakes the connection if there is something to send. */
void bt_exchange_advance(bt_exchange *x);

/* Wakes it to be closed if its client has gone, or the server is stopping. */
void bt_exchange_watch(bt_exchange *x);

/* Adds to the body, and drops the oldest other bodies if all together grow too large. False when
 * memory runs out. */
bool bt_exchange_receive(bt_exchange *x, const char *bytes, size_t length);

void bt_exchange_destroy(bt_exchange *x);

#endif
