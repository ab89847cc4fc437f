/* The metrics that programs accumulate on the device with bt_metric, and their sums over the ranks.
 */
#ifndef BT_TRAIN_METRIC_SUMS_H
#define BT_TRAIN_METRIC_SUMS_H

#include "base/metrics.h"
#include "comm/world.h"
#include "runtime/executable.h"

typedef BT_ARRAY(bt_name) bt_metric_names;

/* Adds the names of a traced graph's metrics that the list lacks. */
bt_status bt_metric_names_collect(bt_metric_names *names, const bt_graph *g, bt_error *err);

/* Start it as {0}. Without any names, every call does nothing. */
typedef struct {
    const bt_metric_names *names; /* borrowed */
    bt_tensor accumulators;
    float *staging;
    double *sums;
} bt_metric_sums;

bt_status bt_metric_sums_open(bt_metric_sums *m, const bt_metric_names *names, bt_device *device,
                              bt_error *err);
void bt_metric_sums_release(bt_metric_sums *m);
bt_status bt_metric_sums_bind(const bt_metric_sums *m, bt_executable *executable, bt_error *err);

/* `clear` zeroes the accumulators. `read` waits for the device, and adds them to the sums. */
bt_status bt_metric_sums_clear(const bt_metric_sums *m, bt_error *err);
bt_status bt_metric_sums_read(const bt_metric_sums *m, bt_error *err);
void bt_metric_sums_forget(const bt_metric_sums *m); /* zeroes the sums */

/* Every rank calls it. Turns `sums` into the sums over the ranks. */
void bt_metric_sums_reduce(const bt_metric_sums *m, const bt_world *world);

/* Writes each name's sum times `scale`, and zeroes the sums. */
size_t bt_metric_sums_finish(const bt_metric_sums *m, double scale, bt_named_metric *out);

#endif
