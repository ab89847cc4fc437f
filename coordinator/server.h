/* The coordinator's one event loop: requests, reports, signals and the passing of time. */
#ifndef BT_COORDINATOR_SERVER_H
#define BT_COORDINATOR_SERVER_H

#include "coordinator/lease.h"
#include "coordinator/ledger.h"
#include "coordinator/settings.h"

typedef struct {
    bt_home home;
    bt_coordinator_settings settings;
    int lock, signals; /* descriptors */
    bt_lease lease;
    bool holds_home;
    bt_ledger ledger;
    bt_wire wire;
    bool stopping;
} bt_server;

/* `holds_home` is left false if the home has a coordinator already. The caller closes the server,
 * even after a failure. */
bt_status bt_server_open(bt_server *server, bt_error *err);
void bt_server_close(bt_server *server);

/* Returns when asked to, by a request, TERM or INT, or when its home is removed or taken over. */
bt_status bt_server_run(bt_server *server, bt_error *err);

#endif
