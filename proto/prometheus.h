/* Prometheus' text exposition format. */
#ifndef BT_PROTO_PROMETHEUS_H
#define BT_PROTO_PROMETHEUS_H

#include <stdio.h>

#define BT_PROMETHEUS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* Every metric's name is `prefix` and then the name that a call gives. */
typedef struct {
    FILE *out;
    const char *prefix;
} bt_prometheus;

typedef struct {
    const char *name, *value; /* the value may be any text, and is escaped */
} bt_label;

/* Begins a metric family. With NULL for the type, a name that ends in _total makes it a counter,
 * and any other a gauge. */
void bt_prometheus_family(bt_prometheus writer, const char *name, const char *type,
                          const char *help);

/* `labels` ends with {0}, or is NULL. A value that is not finite writes nothing. */
void bt_prometheus_sample(bt_prometheus writer, const char *name, const bt_label *labels,
                          double value);

#endif
