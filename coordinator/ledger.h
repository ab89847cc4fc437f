/* All jobs: in the store, and the active ones in memory too. Each change of state is stored before
 * it is acted on or acknowledged, so the coordinator may be killed at any moment.
 *
 *   submitted -> queued <-> running;  either -> succeeded, failed, paused or cancelled
 *   paused -> cancelled
 *   succeeded, failed or paused -> queued, when resumed
 */
#ifndef BT_COORDINATOR_LEDGER_H
#define BT_COORDINATOR_LEDGER_H

#include "coordinator/home.h"
#include "coordinator/slurm/survey.h"
#include "coordinator/store.h"

typedef struct {
    const bt_home *home;         /* borrowed */
    const char *network_address; /* likewise */
    bt_store *store;
    bt_queue queue; /* in order of arrival, and ahead of the store in progress and reasons */
    bt_survey survey;
} bt_ledger;

/* Takes over the home's active jobs. The caller closes the ledger, even after a failure. Closing
 * leaves running jobs running. */
bt_status bt_ledger_open(bt_ledger *ledger, const bt_home *home, const char *network_address,
                         bt_error *err);
void bt_ledger_close(bt_ledger *ledger); /* accepts {0} */

/* Each fills an empty list with copies. `limit` is as in bt_store_list(). */
bt_status bt_ledger_find(bt_ledger *ledger, int64_t id, bt_job_list *jobs, bt_error *err);
bt_status bt_ledger_list(bt_ledger *ledger, int64_t limit, bt_job_list *jobs, bt_error *err);

bt_active_job *bt_ledger_find_active(const bt_ledger *ledger, int64_t id); /* or NULL */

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
