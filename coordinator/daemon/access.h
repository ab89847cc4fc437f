/* Authenticates a request, and checks its account against the allow list. */
#ifndef BT_COORDINATOR_DAEMON_ACCESS_H
#define BT_COORDINATOR_DAEMON_ACCESS_H

#include "coordinator/daemon/settings.h"
#include "proto/wire.h"

/* Succeeds for the coordinator's own account and for those in its allow list. */
bt_status bt_access_check(const bt_coordinator_settings *settings, const Bt__Lease *lease,
                          const bt_peer *peer, const char *credential, int64_t *uid, bt_error *err);

#endif
