/* Everything that a spec refers to, opened: its checkpoint, tokenizer, data and trainer.
 * Every rank makes the same calls, and gets the same errors. */
#ifndef BT_TRAIN_JOB_H
#define BT_TRAIN_JOB_H

#include "train/frozen_models.h"
#include "train/trainer.h"

/* Start it with the spec, the world and perhaps `chosen`, which are borrowed. */
typedef struct {
    bt_spec *spec;
    bt_world *world;
    const char *chosen;  /* a model to open, whatever the run folder and the spec hold; or NULL */
    bt_checkpoint start; /* where the weights come from; no manifest for fresh ones */
    bool resuming;       /* `start` is the run's own, not model.from's */
    bool branching;      /* or train.from's, which is resumed with any change allowed */
    bt_frozen_models frozen;
    bt_tokenizer *tokenizer;
    bt_encoding *encoding; /* in its place, for a table */
    bt_dataset *dataset;
    bt_device *device;
    bt_trainer *trainer;
    bt_spec_train asked; /* the spec's section before a trainer settled its `auto` keys */
    json_t *skipped; /* the batches that the run has passed over, as manifests list them; or NULL */
} bt_job;

/* Finds the checkpoint to start from, opens the tokenizer, and settles the vocabulary. */
bt_status bt_job_open_model(bt_job *job, bt_error *err);

/* Refuses to resume with a spec or data that would silently make it another run. Settles the
 * run's length, and the batch and the mixture weights of its next step. */
bt_status bt_job_open_data(bt_job *job, bool allow_change, bt_error *err);

/* Makes the trainer, with the weights that the job starts from. */
bt_status bt_job_open_trainer(bt_job *job, bool training, bt_error *err);

/* Moves on to the phase of the next step. The present step is saved in `checkpoint`. Another batch
 * means another trainer, so nothing may hold on to the old one. */
bt_status bt_job_enter_phase(bt_job *job, const char *checkpoint, bt_error *err);

/* Takes the weights and the optimizer state back to a checkpoint that this job has written, or with
 * NULL to those that it began with. */
bt_status bt_job_restore(bt_job *job, const char *checkpoint, bt_error *err);

void bt_job_close(bt_job *job);

#endif
