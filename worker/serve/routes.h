/* The HTTP daemon of `bt serve`: authentication, limits and paths. */
#ifndef BT_WORKER_SERVE_ROUTES_H
#define BT_WORKER_SERVE_ROUTES_H

#include "worker/serve/server.h"

/* Takes a listening socket, if it succeeds. */
bt_status bt_routes_start(bt_model_server *server, int listener, bt_error *err);

#endif
