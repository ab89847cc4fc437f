/* The checkpoints of a run folder. */
#ifndef BT_IO_CHECKPOINT_HISTORY_H
#define BT_IO_CHECKPOINT_HISTORY_H

#include "io/checkpoint/checkpoint.h"
#include "io/checkpoint/run_place.h"
#include "io/checkpoint/trash.h"

bt_path bt_checkpoint_path(const char *run, int64_t step);

/* The file that exempts a checkpoint from pruning. */
bt_path bt_checkpoint_pin_path(const char *run, int64_t step);

/* Lists the checkpoints' steps, newest first: damaged ones too, but no other folder or file that
 * has a checkpoint's name. The caller frees the list either way. */
typedef BT_ARRAY(int64_t) bt_step_list;
bt_status bt_history_list(const char *run, bt_step_list *steps, bt_error *err);

/* Opens the newest whole checkpoint, warning of each damaged one on the way. A run with none
 * leaves checkpoint->manifest NULL; a run whose checkpoints are all damaged is an error.
 * `helpers` is as for bt_checkpoint_open_verified. */
bt_status bt_history_open_newest(const char *run, const bt_world *helpers,
                                 bt_checkpoint *checkpoint, bt_error *err);

/* `name` is a checkpoint, a run folder that has one, or a Hugging Face folder or model. */
bt_status bt_history_open_model(const char *name, const bt_world *helpers,
                                bt_checkpoint *checkpoint, bt_error *err);

/* Makes way for the checkpoints after `step`. Those that are there are damaged, and are renamed.
 * Anything else with the name of one up to `end` is refused. */
bt_status bt_history_clear_after(const bt_run_place *place, int64_t step, int64_t end,
                                 bt_error *err);

/* Start it with the trash's path and the run's id. */
typedef struct {
    bt_trash trash;
    uint64_t run_id;
    bt_step_list spared; /* not this run's alone, and already warned of */
} bt_pruner;

/* Removes the checkpoints that the retention policy does not keep, if they hold only what this run
 * wrote. */
bt_status bt_history_prune(const char *run, const bt_spec_checkpoint *policy, int64_t newest,
                           bt_pruner *pruner, bt_error *err);
void bt_pruner_release(bt_pruner *pruner); /* waits for the trash */

#endif
