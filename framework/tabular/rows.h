/* The rows of some CSV files, with their columns matched to an encoding's: by name, or by place
 * where either has no header. */
#ifndef BT_TABULAR_ROWS_H
#define BT_TABULAR_ROWS_H

#include "base/files.h"
#include "tabular/csv_reader.h"
#include "tabular/encoding.h"

/* Start it with the first four, which are borrowed, and close it. */
typedef struct {
    const bt_encoding *encoding;
    const char *const *paths;
    size_t path_count;
    bool labelled; /* the files need the label, and rows without one are passed over */

    bt_csv_reader csv;
    BT_ARRAY(int64_t) places; /* of each column in the file, and then of the label */
    size_t paths_opened;
    bool ended;
    int64_t unlabelled, unseen; /* rows, and cells of categories, so far */
    bt_path first_unseen;
} bt_rows;

void bt_rows_close(bt_rows *rows);

/* Moves to the next row, or sets `ended`. */
bt_status bt_rows_next(bt_rows *rows, bt_error *err);

const char *bt_rows_cell(const bt_rows *rows, const bt_column *column);

/* Gives a value for each column, as bt_encoding_expand() takes them, and a hash of the cells. */
bt_status bt_rows_encode(bt_rows *rows, float *values, uint64_t *hash, bt_error *err);

/* Warns of the rows and cells that were not as the training rows are. */
void bt_rows_report(const bt_rows *rows);

/* Fails with that cell of a column of numbers. */
bt_status bt_rows_refuse_number(const bt_rows *rows, const bt_column *column, bt_error *err);

#endif
