/* All jobs: in the store, and the active ones in memory too. Each change of state is stored before
 * it is acted on or acknowledged, so the coordinator may be killed at any moment. The one exception
 * is stopping a job when the store cannot be written: that goes ahead, and is stored later.
 *
 *   submitted -> queued <-> running;  either -> succeeded, failed, paused or cancelled
 *   paused -> cancelled
 *   succeeded, failed or paused -> queued, when resumed
 */
#ifndef BT_COORDINATOR_DAEMON_JOB_TABLE_H
#define BT_COORDINATOR_DAEMON_JOB_TABLE_H

#include "coordinator/daemon/lease.h"
#include "coordinator/daemon/store.h"
#include "coordinator/launchers/slurm/poll.h"

typedef struct {
    const bt_home *home; /* borrowed */
    bt_lease *lease;     /* likewise */
    bt_store *store;
    bt_queue queue;      /* in order of arrival, and ahead of the store in progress and reasons */
    bt_job_list unsaved; /* records of stopping or stopped jobs that the store has yet to take */
    double save_at;
    bt_schema_infer survey;
} bt_ledger;

/* Takes over the home's active jobs. The caller closes the ledger, even after a failure. Closing
 * leaves running jobs running. */
bt_status bt_ledger_open(bt_ledger *ledger, const bt_home *home, bt_lease *lease, bt_error *err);
void bt_ledger_close(bt_ledger *ledger); /* accepts {0} */

/* Rebuilds a store that has been damaged or removed, and retries the unsaved records. */
bt_status bt_ledger_maintain(bt_ledger *ledger, bt_error *err);

/* Each fills an empty list with copies. `limit` is as in bt_store_list(). */
bt_status bt_ledger_find(bt_ledger *ledger, int64_t id, bt_job_list *jobs, bt_error *err);
bt_status bt_ledger_list(bt_ledger *ledger, int64_t limit, bt_job_list *jobs, bt_error *err);

bt_active_job *bt_ledger_find_active(const bt_ledger *ledger, int64_t id); /* or NULL */

bt_status bt_ledger_save(bt_ledger *ledger, Bt__Job *job, bt_error *err);

/* Call it once a transaction that stored the job has been committed. */
void bt_ledger_note_saved(bt_ledger *ledger, const Bt__Job *job);

/* Stores a record in its new state. If that fails, the job stays as it was. */
bt_status bt_ledger_move(bt_ledger *ledger, Bt__Job *job, Bt__State state, bt_error *err);

/* These move an active job to a stopped state: the one given, its supervisor's, or its owner's. */
bt_status bt_ledger_settle(bt_ledger *ledger, bt_active_job *job, Bt__State state, int exit_status,
                           const char *reason, bt_error *err);
bt_status bt_ledger_accept_ending(bt_ledger *ledger, bt_active_job *job, bt_error *err);
bt_status bt_ledger_grant_wish(bt_ledger *ledger, bt_active_job *job, bt_error *err);

/* Brings a stored job into the queue, and takes out those that have moved to a stopped state. */
bt_status bt_ledger_enqueue(bt_ledger *ledger, const Bt__Job *record, bt_error *err);
void bt_ledger_drop_stopped(bt_ledger *ledger);

#endif
