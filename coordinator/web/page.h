/* The dashboard's HTTP server. It has a thread of its own, since it reads long files. */
#ifndef BT_COORDINATOR_WEB_PAGE_H
#define BT_COORDINATOR_WEB_PAGE_H

#include "coordinator/web/backend.h"
#include "proto/listener.h"

typedef struct bt_page bt_page;

/* On success it has taken the listener's socket, and the caller owns *out. */
bt_status bt_page_start(bt_web_backend backend, bt_listener *listener, size_t connections,
                        bt_page **out, bt_error *err);
void bt_page_stop(bt_page *page); /* accepts NULL */

#endif
