/* The addresses at which a coordinator listens. */
#ifndef BT_COORDINATOR_DAEMON_LISTEN_H
#define BT_COORDINATOR_DAEMON_LISTEN_H

#include "coordinator/daemon/server.h"

/* Listens on TCP, and writes the address into the lease. The port is the last holder's if that is
 * free, so that running jobs find their way back. */
bt_status bt_listen_on_network(bt_server *server, bt_error *err);

/* Opens the server's `page_socket`, likewise on the last port, so that open pages go on working. */
bt_status bt_listen_for_page(bt_server *server, bt_error *err);

/* Makes those of its Unix sockets that are missing, or with `anew` all of them. */
bt_status bt_listen_on_machine(bt_server *server, bool anew, bt_error *err);

#endif
