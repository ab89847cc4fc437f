/* Reads a run's metrics.jsonl while the run writes it. It is read, not mapped, since a new attempt
 * replaces it, and on NFS touching a page of a replaced file kills the reader. */
#ifndef BT_COORDINATOR_JOB_METRICS_FILE_H
#define BT_COORDINATOR_JOB_METRICS_FILE_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* The fixed fields. */
typedef enum {
    BT_METRIC_STEP,
    BT_METRIC_TOKENS,
    BT_METRIC_LOSS, /* the fields from here on are charted */
    BT_METRIC_VALIDATION_LOSS,
    BT_METRIC_GRAD_NORM,
    BT_METRIC_LR,
    BT_METRIC_STEP_MS,
    BT_METRIC_TOKENS_PER_S,
    BT_METRIC_MEMORY_BYTES,
    BT_METRIC_COUNT
} bt_metric;

const char *bt_metric_name(bt_metric metric);

enum { BT_SELECTED_METRICS_MAX = 12 };

typedef struct {
    int64_t step;
    double values[BT_METRIC_COUNT];           /* NaN for those that the line lacks */
    double selected[BT_SELECTED_METRICS_MAX]; /* likewise, in the order of bt_metrics_select() */
    uint64_t names_hash;                      /* of its named metrics' names; 0 if it has none */
    off_t offset;                             /* of its first byte */
    const char *text;                         /* until the file's next call */
} bt_metric_line;

/* An object of the line's named metrics, or NULL. It is far slower than reading the line. */
json_t *bt_metric_line_named(const bt_metric_line *line);

typedef struct bt_metrics_file bt_metrics_file;

/* NULL if there is none yet, which the other calls take for an empty file. */
bt_metrics_file *bt_metrics_open(const char *run);
void bt_metrics_close(bt_metrics_file *file);

off_t bt_metrics_size(const bt_metrics_file *file);
double bt_metrics_changed_at(const bt_metrics_file *file);

/* Borrows the names of metrics, fixed or named, whose values each line then gives. */
void bt_metrics_select(bt_metrics_file *file, const char *const *selected, size_t count);

/* Goes back from the end by some dozens of lines, or hundreds of short ones. */
void bt_metrics_seek_tail(bt_metrics_file *file);

/* Any offset will do: partial lines, and lines without a step, are skipped. */
void bt_metrics_seek(bt_metrics_file *file, off_t offset);
bool bt_metrics_next(bt_metrics_file *file, bt_metric_line *line);

/* The loss at up to `most` evenly spaced places of a run, each the mean of a few steps. However
 * long the run, it reads little. Returns their number. */
int bt_metrics_sample_loss(const char *run, double *losses, int most);

#endif
