/* What an attempt leaves in its run folder for dashboards, besides the metrics:
 *
 *   logs/attempt-N.json   when it ran, over which steps, on what, and how it ended
 *   logs/ranks-N.json     where each rank's time went in its last few steps
 *   tensorboard/
 *
 * Training does not depend on any of it. Every rank makes the calls, and the first writes. */
#ifndef BT_WORKER_RANK_ATTEMPT_LOG_H
#define BT_WORKER_RANK_ATTEMPT_LOG_H

#include <jansson.h>

#include "train/job.h"
#include "worker/rank/tensorboard.h"

enum { BT_HOST_BYTES = 256 };

typedef struct {
    char host[BT_HOST_BYTES];
    double step_ms, waiting_ms, data_ms;
} bt_rank_times;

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

    bt_rank_times own, *all; /* summed over the steps after `gathered_step` */
    int64_t gathered_step, next_gathering;
    double straggling; /* the share of a step by which every other rank outwaits one */
} bt_journal;

/* The job's world and spec must outlive the journal. */
bt_status bt_journal_begin(bt_journal *journal, const bt_job *job, int attempt, bt_error *err);
void bt_journal_step(bt_journal *journal, const bt_metrics *metrics);

/* Records the outcome, and releases the journal whether or not it had begun. */
void bt_journal_end(bt_journal *journal, int64_t step, int exit_status, const char *failure);

/* The share of the GPUs' peak that a step reached, or NaN where no peak is known. */
double bt_journal_utilisation(const bt_journal *journal, const bt_metrics *metrics);

#endif
