/* Everything that a spec refers to, opened: its checkpoint, tokenizer, data and trainer.
 * Every rank makes the same calls, and gets the same errors. */
#ifndef BT_TRAIN_JOB_H
#define BT_TRAIN_JOB_H

#include "train/checkpoint/checkpoint.h"

/* Start it with the spec and the world, which are borrowed. */
typedef struct {
    bt_spec *spec;
    bt_world *world;
    bt_checkpoint start; /* where the weights come from; no manifest for fresh ones */
    bool resuming;       /* `start` is the run's own, not model.from's */
    bool branching;      /* or train.from's, which is resumed with any change allowed */
    bt_tokenizer *tokenizer;
    bt_encoding *encoding; /* in its place, for a table */
    bt_dataset *dataset;
    bt_device *device;
    bt_trainer *trainer;
} bt_job;

/* Finds the checkpoint to start from, opens the tokenizer, and settles the vocabulary. */
bt_status bt_job_open_model(bt_job *job, bt_error *err);

/* Refuses to resume with a spec or data that would silently make it another run. */
bt_status bt_job_open_data(bt_job *job, bool allow_change, bt_error *err);

/* Makes the trainer, with the weights that the job starts from. */
bt_status bt_job_open_trainer(bt_job *job, bool training, bt_error *err);

void bt_job_close(bt_job *job);

#endif
