#include "tabular/csv_reader.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/files.h"
#include "tabular/cell.h"

enum { SAMPLED_RECORDS = 200, NAME_BYTES_MAX = 1000 };

typedef struct {
    int64_t line;
    size_t cells, filled, numbers;
    bool has_known;
} record_shape;

/* The first records, as one delimiter splits them. */
typedef struct {
    char delimiter;
    record_shape records[SAMPLED_RECORDS];
    size_t count;
    size_t width, agreeing; /* the commonest number of cells above 1, and the records with it */
    int commas_over_points;
} sample;

static void add_shape(sample *s, const bt_records *records, const char *known)
{
    record_shape *o = &s->records[s->count++];
    *o = (record_shape){records->line, records->cells.count, .filled = records->filled};
    BT_EACH(cell, records->cells) {
        char mark = bt_cell_decimal_mark(*cell);
        s->commas_over_points += (mark == ',') - (mark == '.');
        bt_cell_kind kind = bt_cell_read(*cell, '.', &(double){0});
        o->numbers += kind == BT_CELL_NUMBER || kind == BT_CELL_FIGURES;
        o->has_known |= known && strcasecmp(*cell, known) == 0;
    }
    size_t agreeing = 0;
    for (size_t i = 0; i < s->count; i++)
        agreeing += o->cells > 1 && s->records[i].cells == o->cells;
    if (agreeing >= s->agreeing && agreeing > 0) {
        s->agreeing = agreeing;
        s->width = o->cells;
    }
}

/* An error only ends the sample: it may be the delimiter's fault, and is otherwise met again. */
static sample take_sample(const char *path, char delimiter, const char *known)
{
    sample s = {delimiter, .width = 1};
    bt_records records;
    bt_error ignored;
    bt_status status = bt_records_open(path, delimiter, &records, &ignored);
    while (status == BT_OK && s.count < SAMPLED_RECORDS &&
           bt_records_next(&records, &ignored) == BT_OK && records.cells.count)
        add_shape(&s, &records, known);
    bt_records_close(&records);
    return s;
}

/* A comma loses ties, since it may also be a decimal mark. */
static sample best_sample(const char *path, const char *known)
{
    sample best = take_sample(path, ',', known);
    for (const char *delimiter = "|;\t"; *delimiter; delimiter++) {
        sample s = take_sample(path, *delimiter, known);
        if (s.agreeing > 0 && s.agreeing >= best.agreeing)
            best = s;
    }
    return best;
}

/* A header has the known name, or else is the table's first row and has no number above rows that
 * do. What comes before it is a title. */
static void find_start(const sample *s, bt_csv_reader *csv)
{
    const record_shape *first = NULL, *end = s->records + s->count;
    for (const record_shape *o = s->records; o < end; o++) {
        bool full = o->cells + 1 >= s->width && o->filled >= BT_MIN(s->width, 2);
        if (full && o->has_known && 2 * o->filled >= s->width) {
            csv->has_header = true;
            csv->first_line = o->line;
            return;
        }
        first = first || !full ? first : o;
    }
    csv->first_line = first ? first->line : 0;
    for (const record_shape *o = first; first && !first->numbers && o < end; o++)
        csv->has_header |= o->numbers > 0;
}

static bt_path lowercased(const char *name)
{
    bt_path key = bt_path_format("%s", name);
    for (char *c = key.text; *c; c++)
        *c = (char)tolower((unsigned char)*c);
    return key;
}

int64_t bt_csv_reader_find(const bt_csv_reader *csv, const char *name)
{
    const json_t *place = json_object_get(csv->places, lowercased(name).text);
    return place ? json_integer_value(place) : BT_NO_COLUMN;
}

/* A name that is there already gets the column's number added. */
static bt_status name_column(bt_csv_reader *csv, const char *given, bt_error *err)
{
    long long index = (long long)json_array_size(csv->names);
    bt_path name = *given ? bt_path_format("%s", given) : bt_path_format("%lld", index + 1);
    if (bt_csv_reader_find(csv, name.text) != BT_NO_COLUMN)
        name = bt_path_format("%s.%lld", name.text, index + 1);
    if (strlen(given) > NAME_BYTES_MAX || bt_csv_reader_find(csv, name.text) != BT_NO_COLUMN)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s:%lld: column %lld needs a name of its own, of up to %d bytes", csv->path,
                       (long long)csv->first_line, index + 1, NAME_BYTES_MAX);
    if (json_array_append_new(csv->names, json_string(name.text)) != 0 ||
        json_object_set_new(csv->places, lowercased(name.text).text, json_integer(index)) != 0)
        return BT_OUT_OF_MEMORY(err);
    return BT_OK;
}

bt_status bt_csv_reader_open(const char *path, const char *known, bt_csv_reader *csv, bt_error *err)
{
    const sample s = best_sample(path, known);
    *csv =
        (bt_csv_reader){path, .decimal_mark = s.commas_over_points > 0 ? ',' : '.',
                        .width = (int64_t)s.width, .names = json_array(), .places = json_object()};
    find_start(&s, csv);
    bt_records *records = &csv->records;
    BT_TRY(err, bt_records_open(path, s.delimiter, records, err));
    if (!s.count)
        BT_TRY(err, bt_records_next(records, err));
    if (!csv->first_line)
        return BT_FAIL(err, BT_BAD_INPUT, "%s holds no table; save one as CSV", path);
    for (const record_shape *o = s.records;
         o < s.records + s.count && o->line < csv->first_line + csv->has_header; o++)
        BT_TRY(err, bt_records_next(records, err));

    if (csv->has_header)
        for (csv->width = (int64_t)records->cells.count;
             csv->width > 0 && !*records->cells.items[csv->width - 1];)
            csv->width--;
    if (csv->width > BT_COLUMNS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "%s has more than the limit of %d columns", path,
                       BT_COLUMNS_MAX);
    for (int64_t i = 0; i < csv->width; i++)
        BT_TRY(err, name_column(csv, csv->has_header ? records->cells.items[i] : "", err));
    return BT_OK;
}

void bt_csv_reader_close(bt_csv_reader *csv)
{
    bt_records_close(&csv->records);
    json_decref(csv->names);
    json_decref(csv->places);
    *csv = (bt_csv_reader){0};
}

static bt_status check_width(const bt_csv_reader *csv, bt_error *err)
{
    const bt_records *records = &csv->records;
    int64_t cells = (int64_t)records->cells.count;
    while (cells > csv->width && !*records->cells.items[cells - 1])
        cells--;
    if (cells == csv->width || cells == 0)
        return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s:%lld: this row has %lld cells, and the table %lld columns; correct or "
                   "remove it, or quote a cell that holds the delimiter",
                   csv->path, (long long)records->line, (long long)cells, (long long)csv->width);
}

/* As in files that were joined. The first cell may then begin with a byte-order mark. */
static bool repeats_header(const bt_csv_reader *csv)
{
    bool same = csv->has_header && csv->records.cells.count && csv->width > 1;
    for (int64_t i = 1; same && i < csv->width; i++)
        same = strcmp(csv->records.cells.items[i],
                      json_string_value(json_array_get(csv->names, i))) == 0;
    return same;
}

bt_status bt_csv_reader_next(bt_csv_reader *csv, bt_error *err)
{
    do {
        BT_TRY(err, bt_records_next(&csv->records, err));
        BT_TRY(err, check_width(csv, err));
    } while (repeats_header(csv));
    return BT_OK;
}

bt_status bt_csv_reader_choose(const bt_csv_reader *csv, const char *name, int64_t *index,
                               bt_error *err)
{
    char *end;
    long number = strtol(name, &end, 10);
    *index = bt_csv_reader_find(csv, name);
    if (*index == BT_NO_COLUMN && !*end && number >= 1 && number <= csv->width)
        *index = number - 1;
    if (*index != BT_NO_COLUMN)
        return BT_OK;
    if (!csv->has_header)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has no header with a column '%.100s'; add one, or give the column's "
                       "number, from 1 to %lld",
                       csv->path, name, (long long)csv->width);
    char *names = json_dumps(csv->names, 0);
    bt_status status =
        BT_FAIL(err, BT_BAD_INPUT, "%s:%lld: there is no column '%.100s' among %.600s", csv->path,
                (long long)csv->first_line, name, names ? names : "these");
    free(names);
    return status;
}
