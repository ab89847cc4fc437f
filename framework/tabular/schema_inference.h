/* Schema inference: each column's type, categories and statistics, from a table's training rows. */
#ifndef BT_TABULAR_SCHEMA_INFERENCE_H
#define BT_TABULAR_SCHEMA_INFERENCE_H

#include "tabular/encoding.h"

typedef struct {
    const char *const *items;
    size_t count;
} bt_names;

typedef struct {
    bt_names train, validation;
    double validation_fraction; /* holds back the last of the training rows */
    const char *label;          /* columns are given by name, or by number from 1 */
    bt_names ignored, categorical;
    bool logarithmic;
} bt_table_source;

/* Of so many rows with a label. */
int64_t bt_rows_for_training(const bt_table_source *source, int64_t rows);

/* The caller destroys *out either way. */
bt_status bt_schema_infer(const bt_table_source *source, bt_encoding **out, bt_error *err);

#endif
