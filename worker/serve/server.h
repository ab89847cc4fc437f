/* What the parts of `bt serve` share. One thread does it all, and answers HTTP while a GPU works.
 */
#ifndef BT_WORKER_SERVE_SERVER_H
#define BT_WORKER_SERVE_SERVER_H

#include "proto/http.h"
#include "worker/serve/metrics.h"
#include "worker/serve/reply.h"

/* An HTTP request, from its headers to the end of its reply. */
typedef struct {
    struct bt_model_server *server;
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

typedef struct bt_model_server {
    const char *name;
    bt_path key; /* empty for none */
    int64_t max_requests, created;
    bt_engine engine;
    struct MHD_Daemon *daemon;
    bt_connections connections;
    BT_ARRAY(bt_exchange *) uploads; /* those that hold a body, oldest first */
    size_t upload_bytes;
    BT_ARRAY(bt_exchange *) exchanges; /* those that were submitted */
    int64_t calls;                     /* from the daemon, which tell that it has had work */
    bool stopping;
    bt_serving_metrics metrics;
} bt_model_server;

/* Takes a listening socket, if it succeeds. */
bt_status bt_routes_start(bt_model_server *server, int listener, bt_error *err);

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
