/* The records of a CSV file, as libcsv splits them. */
#ifndef BT_TABULAR_RECORDS_H
#define BT_TABULAR_RECORDS_H

#include "base/text.h"

typedef struct {
    bt_text_reader reader;
    struct csv_parser *parser;
    bt_text block, bytes;
    size_t offset, record_bytes;
    int64_t lines_done;
    bool whole, lacks_memory;

    /* The record that was read last: where it begins, and its cells, trimmed and in NFC. None at
     * the end. */
    int64_t line;
    BT_ARRAY(const char *) cells;
    size_t filled; /* of them, those that are not empty */
} bt_records;

/* The path is borrowed. The caller closes the records either way. */
bt_status bt_records_open(const char *path, char delimiter, bt_records *records, bt_error *err);
void bt_records_close(bt_records *records); /* accepts {0} */

/* Passes over records whose cells are all empty. */
bt_status bt_records_next(bt_records *records, bt_error *err);

#endif
