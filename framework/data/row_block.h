/* Parses and tokenises a block of rows on all threads. */
#ifndef BT_DATA_ROW_BLOCK_H
#define BT_DATA_ROW_BLOCK_H

#include "data/row_encoder.h"
#include "data/row_splitter.h"

typedef struct {
    const char *path, *text;
    const bt_row_place *rows;
    size_t count;
    bool drops_nulls; /* at any depth: Parquet gives every object the keys of all the others */
} bt_row_block;

/* What is said once for a whole corpus. Start it as {0}. */
typedef struct {
    bool has_warned; /* of a role or a weight */
    struct {
        int64_t rows, first_line;
        const char *first_path;
    } ignored[BT_IGNORED_KINDS];
} bt_row_notes;

/* Appends the rows' documents. */
bt_status bt_row_block_encode(const bt_row_format *format, bt_row_block block, bt_encoded *out,
                              bt_row_notes *notes, bt_error *err);

/* Warns of what the chat template has left out, and starts counting again. */
void bt_row_notes_report(bt_row_notes *notes);

#endif
