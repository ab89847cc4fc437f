/* A metric that travels by name, beside a step's fixed ones. */
#ifndef BT_BASE_METRICS_H
#define BT_BASE_METRICS_H

typedef struct {
    const char *name;
    double value;
} bt_named_metric;

#endif
