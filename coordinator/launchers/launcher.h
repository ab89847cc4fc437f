/* What finds room for a job and starts its supervisor. No call may wait, for the job or for Slurm.
 */
#ifndef BT_COORDINATOR_LAUNCHERS_LAUNCHER_H
#define BT_COORDINATOR_LAUNCHERS_LAUNCHER_H

#include "coordinator/daemon/job_table.h"
#include "spec/spec.h"

typedef struct {
    const char *name;
    bool leaves_machine; /* so that its jobs report over TCP */

    /* Records what the job needs, or refuses a job that could never run. */
    bt_status (*admit)(Bt__Job *job, const bt_spec *spec, const Bt__Submission *submission,
                       bt_error *err);

    /* Brings the job's record up to date, and takes the next step that is due. */
    bt_status (*advance)(bt_ledger *ledger, bt_active_job *job, bt_error *err);
} bt_launcher;

extern const bt_launcher bt_local_launcher, bt_slurm_launcher;

/* The launcher that a submission, or a job's record, names. */
const bt_launcher *bt_launcher_named(const char *name);

#endif
