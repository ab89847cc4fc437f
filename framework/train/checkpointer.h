/* A run's asynchronous checkpoints: begins each, publishes it once it is durable and verified, and
 * prunes the old ones. Every rank makes the same calls. */
#ifndef BT_TRAIN_CHECKPOINTER_H
#define BT_TRAIN_CHECKPOINTER_H

#include "io/checkpoint/history.h"
#include "train/replay.h"
#include "train/run_folder.h"

enum { BT_NEVER = -1 };

/* Initialise the first five members, which are borrowed. */
typedef struct {
    bt_job *job;
    bt_run_folder *folder;
    bt_replay *replay;
    void (*on_saved)(void *listener, int64_t step); /* on the first rank */
    void *listener;

    bt_saver *saver;
    bt_pruner pruner;
    int64_t begun;                   /* checkpoints so far, which numbers the staging folders */
    int64_t saved_step, saving_step; /* each may be BT_NEVER */
    bt_position saving_position;
    double begun_at;
    bool has_spare;        /* one was published since the last pruning */
    bt_path restore_point; /* or empty */
} bt_checkpointer;

/* The job has its trainer. The caller closes the checkpointer either way, before the job. */
bt_status bt_checkpointer_open(bt_checkpointer *c, bt_error *err);
void bt_checkpointer_close(bt_checkpointer *c);

/* Calls bt_job_enter_phase(), once the present step has been saved. */
bt_status bt_checkpointer_enter_phase(bt_checkpointer *c, bt_error *err);

/* Begins to save the present step, in the background. No other save may be under way. */
bt_status bt_checkpointer_begin(bt_checkpointer *c, bt_error *err);

/* Waits for the save under way, if any. If its numbers are not finite, or replicas disagree on
 * them, it is discarded and `incident` says so. Otherwise it is published, and replays start from
 * it. */
bt_status bt_checkpointer_finish(bt_checkpointer *c, bt_incident *incident, bt_error *err);

/* Like bt_checkpointer_finish, but the checkpoint stays in the attempt's private folder, and only
 * until replays start from a later one. */
bt_status bt_checkpointer_finish_restore_point(bt_checkpointer *c, bt_incident *incident,
                                               bt_error *err);
void bt_checkpointer_discard(bt_checkpointer *c);

/* Until a step from the newest checkpoint has stayed finite, the one before it stays whatever the
 * policy. */
bt_status bt_checkpointer_prune(bt_checkpointer *c, bool newest_trains, bt_error *err);
bt_status bt_checkpointer_await_pruning(bt_checkpointer *c, bt_error *err);

#endif
