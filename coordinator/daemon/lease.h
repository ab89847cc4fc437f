/* Which of the login nodes that share a home has its coordinator. File locks may be local to a
 * node, so the holder is whoever made the highest number in BT_HOME/leases. It keeps that file's
 * time fresh, and once it has not, another may make the next number. */
#ifndef BT_COORDINATOR_DAEMON_LEASE_H
#define BT_COORDINATOR_DAEMON_LEASE_H

#include "coordinator/job/home.h"
#include "proto/record.h"

enum { BT_LEASE_SECONDS = 20 };

typedef struct {
    Bt__Lease *record; /* NULL if the home never had a coordinator; the holder of this frees it */
    int64_t number;
    double renewed_at;
    int failure; /* the errno of a transient error that hid the record, or 0 */
    bool is_lost;
} bt_lease;

bt_lease bt_lease_find(const bt_home *home);

/* True if it is fresh, and held from another machine. */
bool bt_lease_is_held_elsewhere(const bt_home *home, const bt_lease *lease);

/* Turns the last lease into the draft of ours, with keys if it had none. */
bt_status bt_lease_draft(const bt_home *home, bt_lease *lease, bt_error *err);

/* Publishes the draft. *taken is false if another coordinator was first. */
bt_status bt_lease_take(const bt_home *home, bt_lease *lease, bool *taken, bt_error *err);

/* Call it often, and before each change to the home. It fails, and sets `is_lost`, once the lease
 * is another's. A failure that leaves that unset may pass. */
bt_status bt_lease_keep(const bt_home *home, bt_lease *lease, bt_error *err);
void bt_lease_give_up(const bt_home *home, const bt_lease *lease);

#endif
