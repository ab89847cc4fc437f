/* The coordinator's event loop: requests, reports, signals and the scheduler's tick. */
#ifndef BT_COORDINATOR_DAEMON_SERVER_H
#define BT_COORDINATOR_DAEMON_SERVER_H

#include <pthread.h>

#include "coordinator/daemon/endpoints.h"
#include "coordinator/daemon/job_table.h"
#include "coordinator/daemon/lease.h"

typedef struct {
    bt_home home;
    bt_coordinator_settings settings;
    int lock, signals; /* descriptors */
    bt_lease lease;
    /* The dashboard's token is new for each process, since an open page goes on sending it to
     * whoever has the port. */
    bt_key page_token;
    bool holds_home;
    bt_job_table table;
    bt_endpoints endpoints;
    pthread_mutex_t mutex; /* held by the event loop, except while it polls */
    bool stopping;
} bt_server;

/* `holds_home` is left false if the home has a coordinator already. The caller closes the server,
 * even after a failure. */
bt_status bt_server_open(bt_server *server, bt_error *err);
void bt_server_close(bt_server *server);

/* Returns when asked to, by a request, TERM or INT, or when its home is removed or taken over. */
bt_status bt_server_run(bt_server *server, bt_error *err);

#endif
