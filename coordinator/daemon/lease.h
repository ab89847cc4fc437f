/* Leader election among the login nodes that share a BT_HOME. File locks may be local to a node, so
 * the lease belongs to whoever created the highest number in BT_HOME/leases. The holder renews that
 * file's mtime; once it expires, another node may create the next number. */
#ifndef BT_COORDINATOR_DAEMON_LEASE_H
#define BT_COORDINATOR_DAEMON_LEASE_H

#include "coordinator/job/home.h"
#include "proto/record.h"

enum { BT_LEASE_SECONDS = 20 };

typedef struct {
    Bt__Lease
        *record; /* NULL if the home never had a coordinator; the owner of this struct frees it */
    int64_t number;
    double renewed_at;
    int failure; /* the errno of a transient error that hid the record, or 0 */
    bool is_lost;
} bt_lease;

bt_lease bt_lease_find(const bt_home *home);

/* True if the lease has not expired, and another machine holds it. */
bool bt_lease_is_held_elsewhere(const bt_home *home, const bt_lease *lease);

/* Prepares our lease from the last one, generating keys if there were none. */
bt_status bt_lease_prepare(const bt_home *home, bt_lease *lease, bt_error *err);

/* Publishes the prepared lease. *taken is false if another coordinator was first. */
bt_status bt_lease_take(const bt_home *home, bt_lease *lease, bool *taken, bt_error *err);

/* Call it often, and before each change to the home. It fails, and sets `is_lost`, once another
 * coordinator holds the lease. Any other failure may be transient. */
bt_status bt_lease_renew(const bt_home *home, bt_lease *lease, bt_error *err);
void bt_lease_release(const bt_home *home, const bt_lease *lease);

#endif
