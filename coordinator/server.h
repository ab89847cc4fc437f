/* The coordinator's one event loop: requests, reports, signals and the passing of time. */
#ifndef BT_COORDINATOR_SERVER_H
#define BT_COORDINATOR_SERVER_H

#include "coordinator/ledger.h"

typedef struct {
    bt_home home;
    int lock, signals; /* descriptors */
    bt_ledger ledger;
    bt_wire wire;
    bool stopping;
} bt_server;

/* `lock` is left at -1 if the home has a coordinator already. The caller closes the server, even
 * after a failure. */
bt_status bt_server_open(bt_server *server, bt_error *err);
void bt_server_close(bt_server *server);

/* Returns when asked to, by a request, TERM or INT, or when its home has been removed. */
bt_status bt_server_run(bt_server *server, bt_error *err);

#endif
