/* The coordinator's HTTP server. It has a thread of its own, since it reads long files. */
#ifndef BT_WEB_PAGE_H
#define BT_WEB_PAGE_H

#include "coordinator/daemon/server.h"

typedef struct bt_page bt_page;

/* Takes over the server's `page_socket`. On success the caller owns *out. */
bt_status bt_page_start(bt_server *server, bt_page **out, bt_error *err);
void bt_page_stop(bt_page *page); /* accepts NULL */

#endif
