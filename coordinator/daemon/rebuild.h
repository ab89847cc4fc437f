/* The job database can be rebuilt from BT_HOME/jobs/ID, where each job has a copy of its rows:
 *
 *   submission   written before the job is stored; removed when it succeeds or is cancelled
 *   record       written after that, and after each change of state
 */
#ifndef BT_COORDINATOR_DAEMON_REBUILD_H
#define BT_COORDINATOR_DAEMON_REBUILD_H

#include "coordinator/daemon/store.h"
#include "coordinator/job/home.h"

/* BT_HOME/jobs/ID, which also holds the backups of a job whose own folder is elsewhere. */
bt_path bt_backup_folder(const bt_home *home, int64_t id);

bt_status bt_backup_submission(const bt_home *home, int64_t id, const Bt__Submission *submission,
                               bt_error *err);

/* Only a rebuild reads the backup, so a failure to write it is ignored. */
void bt_backup_record(const bt_home *home, const Bt__Job *job);

/* For an active job: makes the copies if they are missing, as after an upgrade. */
void bt_backup_ensure(const bt_home *home, const Bt__Job *job, const Bt__Submission *submission);

/* Opens the home's database. A damaged one is set aside and replaced, and jobs that only the
 * folders know are added. The caller closes *out, even after a failure. */
bt_status bt_rebuild_open_store(const bt_home *home, bt_job_store **out, bt_error *err);

/* Fails, with the remedy, if the database is damaged or lacks jobs. It changes nothing. */
bt_status bt_job_store_check(const bt_home *home, bt_error *err);

#endif
