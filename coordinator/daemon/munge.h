/* Proving an account to another machine with MUNGE. Its library is loaded when first needed, so
 * nothing else depends on it. BT_MUNGE_SOCKET names a daemon other than the system's. */
#ifndef BT_COORDINATOR_DAEMON_MUNGE_H
#define BT_COORDINATOR_DAEMON_MUNGE_H

#include <stdint.h>

#include "base/files.h"

/* A credential is valid once, and only for the `audience` that it was made for. */
bt_status bt_munge_sign(const char *audience, bt_path *credential, bt_error *err);
bt_status bt_munge_check(const char *credential, const char *audience, int64_t *uid, bt_error *err);

#endif
