/* One rank's model on its device: takes training steps and measures the validation loss.
 * Every rank makes the same calls. */
#ifndef BT_TRAIN_TRAINER_H
#define BT_TRAIN_TRAINER_H

#include "io/checkpoint/checkpoint.h"
#include "train/prefetcher.h"
#include "train/stage.h"
#include "train/step_reduction.h"

typedef struct {
    bt_status (*call)(void *context, bt_error *err); /* or NULL */
    void *context;
} bt_hook;

/* What a rank has of a step's batch, which the ranks exchange where no earlier step has. */
typedef struct {
    double normalizer;
    int64_t first_micro_batch;
    bool has_failed, reward_failed;
} bt_batch_report;

typedef struct {
    const bt_spec *spec;
    bt_world *world;
    bt_groups groups;
    bt_plan plan;
    bt_stage stage;
    bt_rollouts rollouts; /* only for an objective that reads prompts */
    bt_position position;
    bt_hook before_update;
    struct {
        bt_step_flags (*poll)(void *context); /* or NULL; called just before the step's reduction */
        void *context;
    } flags;
    bt_prefetcher *prefetcher;
    bool next_batch_is_agreed; /* every rank has the prefetcher's next, with this normalizer: */
    double next_normalizer;
    bt_batch_report *batch_reports; /* one for each rank */
    bt_step_reduction reduction;
    bool has_update_metrics; /* on this rank */
    bt_rank_times clock,
        unreported_times;       /* the last reading, and the time that no step has sent */
    bt_tensor checksums;        /* scratch for bt_trainer_checksums() */
    bt_tensor gradient_sum;     /* a running checksum of this rank's own gradients, */
    uint64_t last_gradient_sum; /* and its value after the last step */
    bt_named_metric set_losses[BT_SPEC_VALIDATION_SETS_MAX]; /* of the last validation */
} bt_trainer;

/* Settles the spec's micro_batch and recompute, and allocates everything. The weights are still
 * zero. All that it is given is borrowed, and only rollouts need the tokenizer. Without `training`
 * it ignores the layout.
 */
bt_status bt_trainer_create(bt_spec *spec, bt_world *world, bt_device *device,
                            const bt_tokenizer *tokenizer, bool training, bt_trainer **out,
                            bt_error *err);
void bt_trainer_destroy(bt_trainer *trainer); /* accepts NULL */

typedef struct {
    double loss;             /* the mean over all ranks' unmasked labels */
    int64_t unmasked_labels; /* or whatever else the objective normalises by */
    double grad_norm, lr;
    uint32_t fingerprint;         /* of this rank's own part of the loss and the gradients */
    bool updated;                 /* false if a loss that is not finite withheld the update */
    const bt_named_metric *named; /* the trainer's, until its next step */
    size_t named_count;
    const bt_rank_times *ranks; /* likewise: each rank's times since the step before was reduced */
    bt_step_flags flags;
} bt_outcome;

/* After a loss or gradient that is not finite, the state must be restored before another step. The
 * dataset must outlive the trainer, which goes on reading it up to the end of the phase. */
bt_status bt_trainer_step(bt_trainer *trainer, bt_dataset *dataset, bt_outcome *out, bt_error *err);

/* Zeroes the state and the activations, so that no NaN outlives a restore. */
bt_status bt_trainer_clear(const bt_trainer *trainer, bt_error *err);

/* The mean loss of the next step's batch, without a step. */
bt_status bt_trainer_peek(bt_trainer *trainer, bt_dataset *dataset, double *loss, bt_error *err);

/* A rank may call it alone. */
bt_status bt_trainer_checksums(const bt_trainer *trainer, bt_checksums *out, bt_error *err);

/* Over the first `batches` batches of each validation set, or all of it for 0. */
bt_status bt_trainer_validate(bt_trainer *trainer, const bt_dataset *dataset, int64_t batches,
                              bt_outcome *out, bt_error *err);

#endif
