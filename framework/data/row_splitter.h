/* Finds the rows in the text of a JSON Lines file or of a JSON array, as that text is read. */
#ifndef BT_DATA_ROW_SPLITTER_H
#define BT_DATA_ROW_SPLITTER_H

#include "base/json_data.h"
#include "base/text.h"

typedef struct {
    size_t start, end; /* in the text */
    int64_t line;
} bt_row_place;

/* Start it as {0} for each file, and release it. */
typedef struct {
    BT_ARRAY(bt_row_place) rows; /* found, and not yet taken */
    size_t done;                 /* the text before this holds only those rows */

    enum {
        BT_ROWS_UNKNOWN,
        BT_ROWS_LINES,
        BT_ROWS_FIRST,
        BT_ROWS_ELEMENT,
        BT_ROWS_IN_ELEMENT,
        BT_ROWS_COMMA,
        BT_ROWS_CLOSED
    } state;
    size_t scanned, checked; /* `checked` is of the open element, against the limits */
    int64_t lines_done;      /* before `done` */
    bt_json_parser *parser;
} bt_row_splitter;

/* Goes on in the text, which has grown. A message starts with the line, for the caller to put the
 * path before. */
bt_status bt_row_splitter_scan(bt_row_splitter *splitter, const bt_text *text, bool ended,
                               bt_error *err);

/* Forgets the rows, once the caller has dropped the text before `done`. */
void bt_row_splitter_take(bt_row_splitter *splitter);
void bt_row_splitter_release(bt_row_splitter *splitter);

#endif
