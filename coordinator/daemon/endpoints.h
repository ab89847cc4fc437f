/* The sockets that a coordinator listens on. Each has its own connection limit, so that a flood on
 * one neither exhausts the process's descriptors nor evicts the clients of another. */
#ifndef BT_COORDINATOR_DAEMON_ENDPOINTS_H
#define BT_COORDINATOR_DAEMON_ENDPOINTS_H

#include "coordinator/daemon/relay.h"
#include "coordinator/daemon/settings.h"
#include "coordinator/job/home.h"
#include "proto/listener.h"
#include "proto/wire.h"

typedef struct {
    bt_listener listener;
    bt_relay *relay;
} bt_endpoint;

typedef struct {
    bt_endpoint tcp, own,
        shared; /* the last two are Unix sockets: the account's, and coordinator.socket */
    bt_wire local, network; /* behind the relays of the Unix sockets, and of TCP */
    bt_listener page;
    size_t page_connections, unix_connections; /* the most at once, on one socket */
} bt_endpoints;

#define BT_NO_ENDPOINTS                                                                            \
    ((bt_endpoints){.tcp.listener.socket = -1,                                                     \
                    .own.listener.socket = -1,                                                     \
                    .shared.listener.socket = -1,                                                  \
                    .page.socket = -1})

/* Binds the TCP port and the page's, and writes them into the lease. Each is the last holder's if
 * that is free, so that running jobs and open pages reconnect. */
bt_status bt_endpoints_bind(bt_endpoints *endpoints, const bt_coordinator_settings *settings,
                            Bt__Lease *lease, bt_error *err);

/* Starts accepting requests. Call it again from time to time: it makes anew any Unix socket that a
 * cleaner of /tmp has removed. */
bt_status bt_endpoints_serve(bt_endpoints *endpoints, const bt_coordinator_settings *settings,
                             bt_home *home, const Bt__Lease *lease, bt_error *err);

/* Delivers the replies that are still on their way. */
void bt_endpoints_close(bt_endpoints *endpoints);

#endif
