/* A run's event files for TensorBoard, one for each attempt. They only repeat metrics.jsonl, so a
 * failure to write them is a warning, after which the rest of the calls do nothing. */
#ifndef BT_WORKER_RANK_TENSORBOARD_H
#define BT_WORKER_RANK_TENSORBOARD_H

#include "train/run_folder.h"

typedef struct {
    FILE *file;
} bt_tensorboard;

/* Makes readers drop what earlier attempts recorded after `step`. */
bt_tensorboard bt_tensorboard_open(const char *run, int attempt, int64_t step);
void bt_tensorboard_close(bt_tensorboard *board); /* accepts {0} */

/* `mfu` may be NaN. */
void bt_tensorboard_record(bt_tensorboard *board, const bt_metrics *metrics, double mfu);
void bt_tensorboard_sync(const bt_tensorboard *board);

#endif
