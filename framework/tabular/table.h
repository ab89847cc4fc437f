/* A table's training and validation rows, in memory: 4 bytes a cell, and 16 a row. */
#ifndef BT_TABULAR_TABLE_H
#define BT_TABULAR_TABLE_H

#include "tabular/schema_inference.h"

typedef struct {
    uint64_t hash;
    int32_t class;
} bt_row_label;

/* Start it with the first three. The encoding is borrowed. */
typedef struct {
    const bt_encoding *encoding;
    bool shuffle;
    uint64_t seed;

    BT_ARRAY(float) values;
    BT_ARRAY(bt_row_label) rows; /* first those for training */
    int64_t train_rows, validation_rows;
    int64_t left_out; /* validation rows, whose class no training row has */
    float class_weights[BT_CATEGORIES_MAX];
    uint64_t fingerprint; /* of the training rows */
} bt_row_table;

/* Warns of validation rows that are training rows too. The caller releases the table either way. */
bt_status bt_row_table_read(bt_row_table *table, const bt_table_source *source, bt_error *err);
void bt_row_table_release(bt_row_table *table);

/* Classes weigh 1 until this is called. Each word is "balanced", or CLASS=WEIGHT. */
bt_status bt_row_table_weigh(bt_row_table *table, bt_names words, bt_error *err);

/* The row of a training sample, whose index counts training rows since the run began, across
 * epochs. */
int64_t bt_row_table_sample(const bt_row_table *table, int64_t sample_index);

/* Writes the row's features, and returns its class. */
int32_t bt_row_table_get(const bt_row_table *table, int64_t row, float *features);

#endif
