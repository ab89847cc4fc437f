/* What the parts of `bt serve` share. One thread does it all, and answers HTTP while a GPU works.
 */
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
    BT_ARRAY(struct bt_exchange *) uploads; /* those that hold a body, oldest first */
    size_t upload_bytes;
    BT_ARRAY(struct bt_exchange *) exchanges; /* those that were submitted */
    int64_t calls;                            /* from the daemon, which tell that it has had work */
    bool stopping;
    bt_serving_metrics metrics;
} bt_model_server;

#endif
