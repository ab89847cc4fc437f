/* A run's metrics, thinned for a chart. Each point stands for a stretch of steps and keeps their
 * least and greatest value, so no spike is lost. */
#ifndef BT_WEB_CURVES_H
#define BT_WEB_CURVES_H

#include <jansson.h>
#include <stdint.h>

/* Summaries of the runs last asked for. With them, only new lines of a run need reading. */
typedef struct bt_curves bt_curves;

bt_curves *bt_curves_create(void); /* NULL if memory runs out */
void bt_curves_destroy(bt_curves *curves);

typedef struct {
    int64_t from, to; /* steps, both included */
    int64_t points;   /* at most */
} bt_curve_range;

/* As docs/dashboards.md describes it. NULL if memory runs out. */
json_t *bt_curves_to_json(bt_curves *curves, const char *run, bt_curve_range range);

#endif
