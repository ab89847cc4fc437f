/* BT_HOME, where a coordinator keeps its state, and the paths of its sockets. */
#ifndef BT_COORDINATOR_JOB_HOME_H
#define BT_COORDINATOR_JOB_HOME_H

#include "base/files.h"

typedef struct {
    bt_path folder;          /* BT_HOME, made absolute */
    bt_path lock;            /* on local disk, held by the home's coordinator on this machine */
    bt_path socket, address; /* on local disk, and the same for each coordinator of the home */
    bt_path local_backend, network_backend; /* ZeroMQ's sockets beside it, behind the relays */
} bt_home;

/* Creates the state folder and the socket's folder, for this account alone, where missing. */
bt_status bt_home_prepare(bt_home *home, bt_error *err);

/* A lock lasts until every copy of its descriptor is closed, however its holders end.
 * *descriptor is -1 if someone else holds it. */
bt_status bt_lock_take(const char *path, int *descriptor, bt_error *err);
bool bt_lock_is_held(const char *path);

#endif
