/* Deterministic replay, which tells a hardware fault from divergence. A run repeats bit for bit, so
 * steps that give other bits when they are replayed from the last checkpoint met a fault, and steps
 * that give the same did not. Every rank makes the same calls, and gets the same verdict. */
#ifndef BT_TRAIN_REPLAY_H
#define BT_TRAIN_REPLAY_H

#include <signal.h>

#include "train/job.h"

typedef struct {
    uint32_t own;    /* of this rank's loss and gradients, before they are all-reduced */
    uint32_t common; /* of the gradient norm */
} bt_step_fingerprint;

typedef struct {
    bt_job *job;
    const volatile sig_atomic_t *stop_requested;
    bt_path checkpoint;   /* to replay from; empty for the weights that the job began with */
    bt_position position; /* there, but after any batch that has been skipped since */
    BT_ARRAY(bt_step_fingerprint) trail; /* of the steps from `trail_start` on */
    int64_t trail_start;
    bt_checksums *all_checksums; /* these three have an element for each rank */
    bool *suspects, *evidence;
} bt_replay;

/* The job has its trainer, and is borrowed. The caller releases the replay either way. */
bt_status bt_replay_init(bt_replay *replay, bt_job *job,
                         const volatile sig_atomic_t *stop_requested, bt_error *err);
void bt_replay_release(bt_replay *replay); /* accepts {0} */

/* Keeps the fingerprint of the step just taken. A rank may call it alone. */
void bt_replay_record(bt_replay *replay, const bt_outcome *outcome);

/* Later replays start from this checkpoint. */
void bt_replay_start_from(bt_replay *replay, const char *checkpoint, bt_position position);

/* Takes the trainer back to where replays start. */
bt_status bt_replay_rewind(bt_replay *replay, bt_error *err);

bool bt_replay_replicas_agree(bt_replay *replay, const bt_checksums *checksums);

typedef enum {
    BT_INCIDENT_NONE,
    BT_INCIDENT_LOSS, /* this and the next three were not finite */
    BT_INCIDENT_GRADIENT,
    BT_INCIDENT_VALIDATION,
    BT_INCIDENT_STATE,
    BT_INCIDENT_REPLICAS, /* their checksums differ */
} bt_incident_kind;

typedef struct {
    bt_incident_kind kind;
    int64_t step;
    /* Unless an update has spread NaN over every rank: the state after `checksums_step` updates. */
    bool has_checksums;
    int64_t checksums_step;
    bt_checksums checksums;
    bt_hook before_last_step; /* of the replay, if all steps before it have repeated */
} bt_incident;

typedef enum { BT_REPLAY_REPEATED, BT_REPLAY_DIFFERED, BT_REPLAY_INTERRUPTED } bt_replay_result;

typedef struct {
    bt_replay_result result;
    int64_t differing_step;
    bool by_majority; /* of the replicas, which made a replay needless */
    int culprit;      /* or -1 where the evidence leaves several ranks */
    char ranks[160];  /* the suspects, as in "rank 3" or "one of ranks 0, 2" */
} bt_replay_verdict;

/* Replays up to the incident, or to the first step that differs. It changes the trainer's state. */
bt_status bt_replay_judge(bt_replay *replay, const bt_incident *incident,
                          bt_replay_verdict *verdict, bt_error *err);

/* Such as "the loss is not finite at step 7". */
bt_path bt_incident_text(const bt_incident *incident);

#endif
