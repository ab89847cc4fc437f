/* What a run does about a number that is not finite, or about replicas that disagree: it has a
 * replay find the cause, and then stops with it or skips the batch. Every rank makes the call. */
#ifndef BT_TRAIN_RECOVERY_H
#define BT_TRAIN_RECOVERY_H

#include "train/checkpointer.h"

enum { BT_SKIPS_IN_A_ROW_MAX = 10 };

typedef struct {
    bool interrupted; /* by a request to stop, so that the trainer's state must not be saved */
    bool diverged;
    int culprit; /* or -1 */
} bt_recovery;

/* BT_OK, unless interrupted, means that the trainer stands before the incident's step again, with
 * the next batch. `skips` is how many batches that step has already passed over. */
bt_status bt_recover(bt_checkpointer *checkpointer, bt_incident incident, int skips,
                     bt_recovery *recovery, bt_error *err);

#endif
