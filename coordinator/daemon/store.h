/* The job database. A write is durable once it returns, or once its transaction is committed. */
#ifndef BT_COORDINATOR_DAEMON_STORE_H
#define BT_COORDINATOR_DAEMON_STORE_H

#include "base/array.h"
#include "coordinator/job/job.h"

typedef struct bt_job_store bt_job_store;

/* Creates the database or brings it up to date. The caller closes *out, even after a failure. */
bt_status bt_job_store_open(const char *path, bt_job_store **out, bt_error *err);
void bt_job_store_close(bt_job_store *store); /* accepts NULL */

/* Opens an existing database only to check it. The caller closes *out, even after a failure. */
bt_status bt_job_store_inspect(const char *path, bt_job_store **out, int64_t *last_id,
                               bt_error *err);

/* True once its file has proved damaged, or has been removed or replaced. */
bool bt_job_store_is_lost(const bt_job_store *store);

/* Whether a lack of space could explain its last failure. */
bool bt_job_store_may_be_full(const bt_job_store *store);

bt_status bt_job_store_last_id(bt_job_store *store, int64_t *id,
                               bt_error *err); /* 0 if it has no job */

bt_status bt_job_store_begin(bt_job_store *store, bt_error *err);
/* Commits if the transaction's work ended with BT_OK, and undoes it otherwise. */
bt_status bt_job_store_finish(bt_job_store *store, bt_status work, bt_error *err);

/* Gives an id to a job that has none. */
bt_status bt_job_store_save(bt_job_store *store, Bt__Job *job, bt_error *err);

/* Each appends to the list. The second takes the active jobs and the last `limit` to stop (all
 * of them if it is negative), by rising id. */
bt_status bt_job_store_find(bt_job_store *store, int64_t id, bt_job_list *jobs, bt_error *err);
bt_status bt_job_store_list(bt_job_store *store, int64_t limit, bt_job_list *jobs, bt_error *err);
bt_status bt_job_store_find_by_token(bt_job_store *store, const char *token, bt_job_list *jobs,
                                     bt_error *err);

/* A job's latest submission is kept until it succeeds or is cancelled. Its token is kept for good.
 */
bt_status bt_job_store_save_submission(bt_job_store *store, int64_t id,
                                       const Bt__Submission *submission, bt_error *err);
bt_status bt_job_store_load_submission(bt_job_store *store, int64_t id, Bt__Submission **out,
                                       bt_error *err);

#endif
