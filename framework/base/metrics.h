/* Metrics that travel as name and value, beside a step's fixed fields. A metric that is added to a
 * step's list reaches metrics.jsonl, TensorBoard, Prometheus and the dashboard by its name. */
#ifndef BT_BASE_METRICS_H
#define BT_BASE_METRICS_H

#include "base/array.h"
#include "base/error.h"

enum { BT_METRIC_NAME_BYTES_MAX = 255, BT_NAMED_METRICS_MAX = 16384 };

typedef struct {
    const char *name;
    double value;
} bt_named_metric;

/* It owns its names. Start it as {0}; clearing frees it and leaves it ready for more. */
typedef BT_ARRAY(bt_named_metric) bt_metric_list;

/* Appends copies of `count` metrics, each with `prefix` before its name. */
bt_status bt_metric_list_add(bt_metric_list *list, const char *prefix,
                             const bt_named_metric *metrics, size_t count, bt_error *err);
void bt_metric_list_clear(bt_metric_list *list);

/* Gives the metrics as members of a JSON object, without braces, in text that the caller frees. A
 * value that is not finite becomes null. Refuses a name that is empty, too long, not printable
 * UTF-8, repeated, or that of a fixed field of metrics.jsonl. */
bt_status bt_metric_list_to_json(const bt_metric_list *list, char **members, bt_error *err);

#endif
