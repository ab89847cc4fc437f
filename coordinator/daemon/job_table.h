/* The job table: all jobs in the store, and the active ones in memory too. Each change of state is
 * stored before it is acted on or acknowledged, so the coordinator may be killed at any moment. The
 * one exception is stopping a job when the store cannot be written: that goes ahead, and is stored
 * later.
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
    bt_lease *lease;     /* borrowed */
    bt_job_store *store;
    bt_queue queue; /* active jobs in order of arrival; their progress and reasons are newer than
                       the store's */
    bt_job_list unsaved; /* records of stopping or stopped jobs that could not be stored yet */
    double save_at;
    bt_schema_infer poll;
} bt_job_table;

/* Takes over the home's active jobs. The caller closes the job table, even after a failure. Closing
 * leaves running jobs running. */
bt_status bt_job_table_open(bt_job_table *table, const bt_home *home, bt_lease *lease,
                            bt_error *err);
void bt_job_table_close(bt_job_table *table); /* accepts {0} */

/* Rebuilds a store that has been damaged or removed, and retries the unsaved records. */
bt_status bt_job_table_maintain(bt_job_table *table, bt_error *err);

/* Each fills an empty list with copies. `limit` is as in bt_job_store_list(). */
bt_status bt_job_table_find(bt_job_table *table, int64_t id, bt_job_list *jobs, bt_error *err);
bt_status bt_job_table_list(bt_job_table *table, int64_t limit, bt_job_list *jobs, bt_error *err);

bt_active_job *bt_job_table_find_active(const bt_job_table *table, int64_t id); /* or NULL */

bt_status bt_job_table_save(bt_job_table *table, Bt__Job *job, bt_error *err);

/* Call it once a transaction that stored the job has been committed. */
void bt_job_table_note_saved(bt_job_table *table, const Bt__Job *job);

/* Stores a record in its new state. If that fails, the job stays as it was. */
bt_status bt_job_table_set_state(bt_job_table *table, Bt__Job *job, Bt__State state, bt_error *err);

/* These stop an active job: in the given state, in the one that its supervisor recorded, or in the
 * one that its owner requested. */
bt_status bt_job_table_finish(bt_job_table *table, bt_active_job *job, Bt__State state,
                              int exit_status, const char *reason, bt_error *err);
bt_status bt_job_table_accept_final_status(bt_job_table *table, bt_active_job *job, bt_error *err);
bt_status bt_job_table_stop_as_requested(bt_job_table *table, bt_active_job *job, bt_error *err);

/* The first adds a stored job to the queue, and the second removes the jobs that have stopped. */
bt_status bt_job_table_enqueue(bt_job_table *table, const Bt__Job *record, bt_error *err);
void bt_job_table_drop_stopped(bt_job_table *table);

#endif
