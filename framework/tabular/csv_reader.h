/* A CSV file as people save it. Its first rows tell its delimiter, decimal mark and header. */
#ifndef BT_TABULAR_CSV_READER_H
#define BT_TABULAR_CSV_READER_H

#include <jansson.h>

#include "tabular/records.h"

enum { BT_NO_COLUMN = -1, BT_COLUMNS_MAX = 16384 };

typedef struct {
    const char *path;
    bt_records records; /* its cells are those of the row that was read last */
    char decimal_mark;
    bool has_header;
    int64_t width, first_line; /* of the header, or else of the first row */
    json_t *names;             /* each differs; a column with none has its number, from 1 */
    json_t *places;            /* column indices, by lowercased name */
} bt_csv_reader;

/* `known` is NULL, or a name that a header would have. The path is borrowed. The caller closes the
 * reader either way. */
bt_status bt_csv_reader_open(const char *path, const char *known, bt_csv_reader *csv,
                             bt_error *err);
void bt_csv_reader_close(bt_csv_reader *csv); /* accepts {0} */

/* Reads a row of at least `width` cells, or of none at the end. */
bt_status bt_csv_reader_next(bt_csv_reader *csv, bt_error *err);

/* The index of the column of that name, in any case, or BT_NO_COLUMN. */
int64_t bt_csv_reader_find(const bt_csv_reader *csv, const char *name);

/* The same for a name or a number that a user gave. */
bt_status bt_csv_reader_choose(const bt_csv_reader *csv, const char *name, int64_t *index,
                               bt_error *err);

#endif
