/* What finds room for a job and starts its ranks. No call may wait for the job. A launcher keeps
 * nothing in memory: what it must remember is in the job's record or folder. */
#ifndef BT_COORDINATOR_LAUNCHER_H
#define BT_COORDINATOR_LAUNCHER_H

#include "coordinator/job.h"
#include "coordinator/ranks.h"
#include "spec/spec.h"

/* A job that is queued or running. */
typedef struct {
    Bt__Job *record;
    Bt__Submission *submission;
    bt_order order;     /* the strongest that this attempt was given, */
    double ordered_at;  /* and when */
    double retry_at;    /* after the disk has failed it */
    bool launched_here; /* by this coordinator, not by one before it */
} bt_active_job;

typedef BT_ARRAY(bt_active_job) bt_queue;

typedef struct {
    enum {
        BT_ATTEMPT_RUNNING,
        BT_ATTEMPT_EXITED,
        BT_ATTEMPT_LOST, /* it is gone, and left no exit status */
        BT_ATTEMPT_NEVER_STARTED,
    } kind;
    int exit_status;
} bt_outcome;

typedef struct {
    const char *name;

    /* Records what the job needs, or refuses a job that could never run. */
    bt_status (*admit)(Bt__Job *job, const bt_spec *spec, const Bt__Submission *submission,
                       bt_error *err);

    /* Assigns resources to one job of the queue, or sets the reason why it must wait. */
    bool (*place)(bt_active_job *job, const bt_queue *queue);

    /* These concern the job's latest attempt, whose ranks report to `address`. */
    bt_status (*start)(const bt_active_job *job, const char *address, bt_error *err);
    bt_status (*order)(const Bt__Job *job, bt_order order, bt_error *err);
    bt_outcome (*outcome)(const Bt__Job *job);
} bt_launcher;

extern const bt_launcher bt_local_launcher;

/* The launcher that a spec's resources.launcher, or a job's record, names. */
const bt_launcher *bt_launcher_named(const char *name);

#endif
