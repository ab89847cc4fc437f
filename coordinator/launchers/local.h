/* The local launcher runs jobs on the coordinator's machine, first come first served, each on cores
 * or GPUs of its own. */
#ifndef BT_COORDINATOR_LAUNCHERS_LOCAL_H
#define BT_COORDINATOR_LAUNCHERS_LOCAL_H

#include "coordinator/job/active_job.h"
#include "spec/spec.h"

bt_status bt_local_admit(Bt__Job *job, const bt_spec *spec, const Bt__Submission *submission,
                         bt_error *err);

/* Gives a queued job its GPUs if it can start now, and otherwise its reason for waiting. */
bool bt_local_place(bt_active_job *job, const bt_queue *queue);

#endif
