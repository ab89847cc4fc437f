#include "tabular/rows.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/log.h"
#include "tabular/cell.h"

void bt_rows_close(bt_rows *rows)
{
    bt_csv_reader_close(&rows->csv);
    free(rows->places.items);
}

static bt_status place(bt_rows *rows, const bt_column *column, bt_error *err)
{
    const bt_encoding *encoding = rows->encoding;
    const bt_csv_reader *csv = &rows->csv;
    bool lacks_label = !rows->labelled && csv->width == encoding->width - 1;
    int64_t index =
        column->position - 1 - (lacks_label && column->position > encoding->label.position);
    if (encoding->has_header && csv->has_header)
        BT_TRY(err, bt_csv_reader_choose(csv, column->name, &index, err));
    else if ((csv->width != encoding->width && !lacks_label) || index >= csv->width)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has %lld columns and the training data %lld, which must agree unless "
                       "both have a header",
                       csv->path, (long long)csv->width, (long long)encoding->width);
    return BT_PUSH(rows->places, index) ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* A name that is a number could as well be a cell. */
static const char *telling_name(const bt_rows *rows)
{
    const bt_encoding *encoding = rows->encoding;
    if (rows->labelled && bt_cell_read(encoding->label.name, '.', &(double){0}) == BT_CELL_TEXT)
        return encoding->label.name;
    BT_EACH(column, encoding->columns)
        if (bt_cell_read(column->name, '.', &(double){0}) == BT_CELL_TEXT)
            return column->name;
    return NULL;
}

static bt_status open_next(bt_rows *rows, bt_error *err)
{
    bt_csv_reader_close(&rows->csv);
    BT_TRY(err, bt_csv_reader_open(rows->paths[rows->paths_opened++], telling_name(rows),
                                   &rows->csv, err));
    rows->places.count = 0;
    BT_EACH(column, rows->encoding->columns)
        BT_TRY(err, place(rows, column, err));
    return rows->labelled ? place(rows, &rows->encoding->label, err) : BT_OK;
}

const char *bt_rows_cell(const bt_rows *rows, const bt_column *column)
{
    const bt_encoding *encoding = rows->encoding;
    size_t index = column == &encoding->label ? encoding->columns.count
                                              : (size_t)(column - encoding->columns.items);
    return rows->csv.records.cells.items[rows->places.items[index]];
}

bt_status bt_rows_next(bt_rows *rows, bt_error *err)
{
    for (;;) {
        if (rows->paths_opened)
            BT_TRY(err, bt_csv_reader_next(&rows->csv, err));
        bool has_row = rows->csv.records.cells.count > 0;
        rows->ended = !has_row && rows->paths_opened == rows->path_count;
        if (rows->ended ||
            (has_row && (!rows->labelled || *bt_rows_cell(rows, &rows->encoding->label))))
            return BT_OK;
        rows->unlabelled += has_row;
        BT_TRY(err, has_row ? BT_OK : open_next(rows, err));
    }
}

bt_status bt_rows_refuse_number(const bt_rows *rows, const bt_column *column, bt_error *err)
{
    return BT_FAIL(
        err, BT_BAD_INPUT,
        "%s:%lld: '%.60s' in column %.100s is not a plain number, such as 1234.5 or "
        "1234,5; correct it, or train with the column in data.ignore or data.categorical",
        rows->csv.path, (long long)rows->csv.records.line, bt_rows_cell(rows, column),
        column->name);
}

bt_status bt_rows_encode(bt_rows *rows, float *values, uint64_t *hash, bt_error *err)
{
    *hash = 0;
    BT_EACH(column, rows->encoding->columns) {
        const char *cell = bt_rows_cell(rows, column);
        double number;
        if (!column->categories) {
            if (bt_cell_read(cell, rows->csv.decimal_mark, &number) > BT_CELL_MISSING)
                return bt_rows_refuse_number(rows, column, err);
            *values++ = bt_encoding_scale(rows->encoding, column, number);
            *hash = XXH3_64bits_withSeed(&number, sizeof number, *hash);
            continue;
        }
        int32_t category = bt_column_category(column, cell);
        if (category == BT_UNSEEN && !rows->unseen++)
            rows->first_unseen =
                bt_path_format("'%.60s' in column %.100s of %s:%lld", cell, column->name,
                               rows->csv.path, (long long)rows->csv.records.line);
        *values++ = (float)category;
        *hash = XXH3_64bits_withSeed(cell, strlen(cell), *hash);
    }
    return BT_OK;
}

void bt_rows_report(const bt_rows *rows)
{
    if (rows->unlabelled)
        bt_log(BT_LOG_WARNING, "%s%s: %lld rows have no label, and are left out", rows->paths[0],
               rows->path_count > 1 ? " and the files after it" : "", (long long)rows->unlabelled);
    if (rows->unseen)
        bt_log(BT_LOG_WARNING,
               "%lld cells have a category that no training row has, and count as none; the first "
               "is %s",
               (long long)rows->unseen, rows->first_unseen.text);
}
