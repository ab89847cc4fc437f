/* A run's metrics, downsampled for a chart. Each point stands for a bucket of steps and keeps their
 * minimum and maximum, so no spike is lost. */
#ifndef BT_COORDINATOR_WEB_CURVES_H
#define BT_COORDINATOR_WEB_CURVES_H

#include "coordinator/job/metrics_file.h"

/* A cache of the summaries last asked for. With it, only a run's new lines need reading. */
typedef struct bt_curves bt_curves;

bt_curves *bt_curves_create(void); /* NULL if memory runs out */
void bt_curves_destroy(bt_curves *curves);

typedef struct {
    int64_t from, to;                             /* steps, both included */
    int64_t points;                               /* at most */
    const char *metrics[BT_SELECTED_METRICS_MAX]; /* or none, for the fixed fields */
    size_t metric_count;
} bt_curve_query;

/* As docs/dashboards.md describes it. NULL if memory runs out. */
json_t *bt_curves_to_json(bt_curves *curves, const char *run, const bt_curve_query *query);

#endif
