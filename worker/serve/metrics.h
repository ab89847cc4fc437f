/* The server's Prometheus metrics. */
#ifndef BT_WORKER_SERVE_METRICS_H
#define BT_WORKER_SERVE_METRICS_H

#include "infer/engine.h"

enum { BT_HISTOGRAM_BOUNDS = 14, BT_HTTP_STATUSES = 600 };

typedef struct {
    int64_t within[BT_HISTOGRAM_BOUNDS], count;
    double sum;
} bt_histogram;

typedef struct {
    int64_t responses[BT_HTTP_STATUSES], cancelled;
    bt_histogram first_token, completion;
} bt_serving_metrics;

void bt_histogram_add(bt_histogram *histogram, double seconds);

/* The caller frees it. NULL when memory runs out. */
char *bt_serving_metrics_text(const bt_serving_metrics *metrics, const bt_engine *engine);

#endif
