/* The state of `bt serve`. It has one thread, which answers HTTP while the GPU runs a step. */
#ifndef BT_WORKER_SERVE_SERVER_H
#define BT_WORKER_SERVE_SERVER_H

#include "base/files.h"
#include "proto/http.h"
#include "worker/serve/metrics.h"

typedef struct {
    const char *name;
    bt_path key; /* empty for none */
    int64_t max_requests, created;
    bt_engine engine;
    struct MHD_Daemon *daemon;
    bt_connections connections;
    BT_ARRAY(struct bt_http_request *) uploads; /* requests whose body is held, oldest first */
    size_t upload_bytes;
    BT_ARRAY(struct bt_http_request *) requests; /* requests that were submitted to the engine */
    int64_t calls; /* callbacks from libmicrohttpd so far, which show whether it has had work */
    bool stopping;
    bt_serving_metrics metrics;
} bt_model_server;

#endif
