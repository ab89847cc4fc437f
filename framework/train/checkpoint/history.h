/* The checkpoints of a run folder. */
#ifndef BT_TRAIN_CHECKPOINT_HISTORY_H
#define BT_TRAIN_CHECKPOINT_HISTORY_H

#include "train/checkpoint/checkpoint.h"
#include "train/checkpoint/trash.h"

bt_path bt_checkpoint_path(const char *run, int64_t step);

/* The file that keeps a checkpoint for good. */
bt_path bt_checkpoint_pin_path(const char *run, int64_t step);

/* Newest first, damaged ones included. The caller frees the list either way. */
typedef BT_ARRAY(int64_t) bt_step_list;
bt_status bt_history_list(const char *run, bt_step_list *steps, bt_error *err);

/* Opens the newest whole checkpoint, warning of each damaged one on the way. A run with none
 * leaves checkpoint->manifest NULL; a run whose checkpoints are all damaged is an error. */
bt_status bt_history_open_newest(const char *run, bt_checkpoint *checkpoint, bt_error *err);

/* `name` is a checkpoint, a run folder that has one, or a Hugging Face folder or model. */
bt_status bt_history_open_model(const char *name, bt_checkpoint *checkpoint, bt_error *err);

/* Renames the checkpoints after `step`, which are damaged, so that the run can write those again.
 */
bt_status bt_history_set_aside_after(const char *run, int64_t step, int attempt, bt_error *err);

/* Throws away the checkpoints that the policy does not keep. */
bt_status bt_history_prune(const char *run, const bt_spec_checkpoint *policy, bt_trash *trash,
                           bt_error *err);

#endif
