/* The attempt log: what an attempt writes into its run folder for dashboards, besides
 * metrics.jsonl.
 *
 *   logs/attempt-N.json   when it ran, over which steps, on what, and how it ended
 *   logs/ranks-N.json     where each rank's time went in its last few steps
 *   tensorboard/
 *
 * Training does not depend on any of it. Every rank begins and ends it, and rank 0 writes. */
#ifndef BT_WORKER_RANK_ATTEMPT_LOG_H
#define BT_WORKER_RANK_ATTEMPT_LOG_H

#include <jansson.h>

#include "train/job.h"
#include "worker/rank/tensorboard.h"

enum { BT_HOST_BYTES = 256 };

typedef struct {
    char text[BT_HOST_BYTES];
} bt_host_name;

/* Start it as {.started_at = the date}. */
typedef struct {
    double started_at;
    const bt_world *world;
    const char *run;
    int attempt;
    json_t *summary;
    int logs; /* with a summary: a handle, since another run may take the folder's path */
    bt_tensorboard board;
    double peak_tokens_per_s; /* or NaN */

    bt_host_name *hosts;  /* this and the next have an element for each rank */
    bt_rank_times *times; /* summed over the steps after `last_entry_step` */
    int64_t last_entry_step;
    double next_entry_at; /* by bt_clock_seconds() */
    double straggling;    /* the share of a step for which all other ranks wait for the slowest */
} bt_attempt_log;

/* The job's world and spec must outlive the attempt log. */
bt_status bt_attempt_log_begin(bt_attempt_log *attempt_log, const bt_job *job, int attempt,
                               bt_error *err);
void bt_attempt_log_step(bt_attempt_log *attempt_log, const bt_metrics *metrics);

/* Records the outcome, and releases the attempt log whether or not it had begun. */
void bt_attempt_log_end(bt_attempt_log *attempt_log, int64_t step, int exit_status,
                        const char *failure);

/* A step's MFU, or NaN where the GPUs' peak is not known. */
double bt_attempt_log_mfu(const bt_attempt_log *attempt_log, const bt_metrics *metrics);

#endif
