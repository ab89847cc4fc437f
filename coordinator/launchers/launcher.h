/* The two ways to run a job: on the coordinator's machine, or under Slurm. */
#ifndef BT_COORDINATOR_LAUNCHERS_LAUNCHER_H
#define BT_COORDINATOR_LAUNCHERS_LAUNCHER_H

#include "coordinator/job/job.h"
#include "spec/spec.h"

typedef struct {
    const char *name;
    bool leaves_machine; /* so that its jobs report over TCP */

    /* Records what the job needs, or refuses a job that could never run. */
    bt_status (*admit)(Bt__Job *job, const bt_spec *spec, const Bt__Submission *submission,
                       bt_error *err);

} bt_launcher;

extern const bt_launcher bt_local_launcher, bt_slurm_launcher;

/* The launcher that a submission, or a job's record, names. */
const bt_launcher *bt_launcher_named(const char *name);

#endif
