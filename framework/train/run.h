/* The training loop, from a run's spec to its last checkpoint. Every rank calls it. */
#ifndef BT_TRAIN_RUN_H
#define BT_TRAIN_RUN_H

#include <signal.h>

#include "train/checkpointer.h"

typedef struct {
    int64_t stop_at; /* a step, or BT_NEVER */
    bool allow_change, profile;
    bool saves_nothing; /* so the spec may have no phases, and skip no batches */
    /* When any rank's is set, all finish the same step, save it, and return. */
    const volatile sig_atomic_t *stop_requested;

    /* Fills in spec->parallel, on the first rank, where that is left to the planner. */
    bt_status (*choose_layout)(bt_spec *spec, bt_error *err);

    /* Callbacks. on_begin is called on every rank, and the others on the first only. on_step may
     * wait for storage: another thread calls it, in order, and never during another callback. */
    bt_status (*on_begin)(void *listener, const bt_job *job, int attempt, bt_error *err);
    void (*on_step)(void *listener, const bt_metrics *metrics);
    void (*on_checkpoint)(void *listener, int64_t step);
    void *listener;
} bt_run_options;

typedef struct {
    int64_t step, end; /* the last step taken, and the last that this attempt is to take */
    bool interrupted;  /* by a request, before its end */
    bt_metrics last;   /* of this attempt; its step is 0 if it took none */
    bool diverged;     /* it failed, and would fail alike on any hardware */
    int culprit;       /* the rank whose hardware made it fail, or -1 */
} bt_run_result;

/* Resumes if the spec's folder has a checkpoint. It settles what the spec left to `auto`. */
bt_status bt_run(bt_spec *spec, bt_world *world, const bt_run_options *options,
                 bt_run_result *result, bt_error *err);

#endif
