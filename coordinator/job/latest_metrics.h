/* The latest values of a running job's named metrics, for Prometheus. Names are users' text, so
 * their number and length are bounded. Where there are too many, those without a '/' are kept
 * first, then those of validation, then the rest in the step's order. */
#ifndef BT_COORDINATOR_JOB_LATEST_METRICS_H
#define BT_COORDINATOR_JOB_LATEST_METRICS_H

#include <jansson.h>

#include "proto/wire.h"

enum { BT_LATEST_METRICS_MAX = 256, BT_LATEST_METRIC_NAME_BYTES_MAX = 128 };

/* Start it as {0}. */
typedef struct {
    json_t *values;                /* an object, or NULL; the holder releases it */
    int64_t omitted;               /* for those limits */
    int64_t omitted_of_validation; /* the part of them that carries over to the next step */
} bt_latest_metrics;

/* Validation's metrics stay until the next step that is validated. */
void bt_latest_metrics_update(bt_latest_metrics *latest, const Bt__Step *step);

/* The same from the end of a run's metrics.jsonl, for a job whose reports do not arrive. */
void bt_latest_metrics_read(bt_latest_metrics *latest, const char *run);

#endif
