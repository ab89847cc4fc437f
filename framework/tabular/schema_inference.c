#include "tabular/schema_inference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "tabular/cell.h"
#include "tabular/rows.h"

typedef enum { FEATURE, CATEGORICAL, IGNORED, LABEL } use;

typedef struct {
    int64_t kinds[BT_CELL_TEXT + 1], finite;
    double mean, squares, min, max; /* Welford's running mean and sum of squared deviations */
    json_t *distinct;               /* one more than may be categories, at most */
    bt_error *stray;                /* of the first cell that is no number */
} column_stats;

typedef struct {
    const bt_table_source *source;
    bt_csv_reader first;
    use *uses;           /* by index in the first file */
    bt_encoding *layout; /* with only names and positions */
    column_stats *stats; /* by column, and then the label's */
} inference;

int64_t bt_rows_for_training(const bt_table_source *source, int64_t rows)
{
    return (int64_t)((double)rows * (1 - source->validation_fraction));
}

static bt_status mark(inference *s, const char *key, bt_names names, use as, bt_error *err)
{
    for (size_t i = 0; i < names.count; i++) {
        int64_t index;
        if (bt_csv_reader_choose(&s->first, names.items[i], &index, err) != BT_OK)
            return bt_error_prefix(err, "%s", key);
        s->uses[index] = as;
    }
    return BT_OK;
}

/* Numbers within names count by their value, so that x2 comes before x10. */
static int by_name(const void *a, const void *b)
{
    return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

/* The keys of an object, in order. */
static json_t *sorted_keys(json_t *object)
{
    const char **keys = calloc(json_object_size(object) + 1, sizeof *keys), *key;
    json_t *list = keys ? json_array() : NULL, *value;
    size_t count = 0;
    json_object_foreach(list ? object : NULL, key, value)
        keys[count++] = key;
    if (count)
        qsort(keys, count, sizeof *keys, by_name);
    for (size_t i = 0; i < count; i++)
        json_array_append_new(list, json_string(keys[i]));
    free(keys);
    return list;
}

/* Columns go in the order of their names, so that their order in the file changes nothing. */
static json_t *layout_definition(const inference *s)
{
    json_t *order = sorted_keys(s->first.places), *columns = json_array(), *label = NULL, *key;
    size_t i;
    json_array_foreach(order, i, key) {
        int64_t index = bt_csv_reader_find(&s->first, json_string_value(key));
        if (s->uses[index] == IGNORED)
            continue;
        json_t *entry = json_pack("{sO sI}", "name", json_array_get(s->first.names, (size_t)index),
                                  "position", (json_int_t)index + 1);
        if (s->uses[index] == LABEL)
            label = entry;
        else
            json_array_append_new(columns, entry);
    }
    json_decref(order);
    return json_pack("{si sI sb ss so so}", "version", BT_ENCODING_VERSION, "width",
                     (json_int_t)s->first.width, "header", s->first.has_header, "scaling",
                     s->source->logarithmic ? "log" : "standard", "label", label, "columns",
                     columns);
}

static bt_status choose_columns(inference *s, bt_error *err)
{
    const bt_table_source *source = s->source;
    bool is_name = bt_cell_read(source->label, '.', &(double){0}) == BT_CELL_TEXT;
    BT_TRY(err, bt_csv_reader_open(source->train.items[0], is_name ? source->label : NULL,
                                   &s->first, err));
    s->uses = calloc((size_t)s->first.width + 1, sizeof *s->uses);
    s->stats = calloc((size_t)s->first.width + 1, sizeof *s->stats);
    if (!s->uses || !s->stats)
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, mark(s, "data.categorical", source->categorical, CATEGORICAL, err));
    BT_TRY(err, mark(s, "data.ignore", source->ignored, IGNORED, err));
    BT_TRY(err, mark(s, "data.label", (bt_names){&source->label, 1}, LABEL, err));
    for (int64_t i = 0; i < s->first.width; i++)
        if (s->uses[i] < IGNORED)
            return bt_encoding_create(layout_definition(s), &s->layout, err);
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s has no column to learn from, besides data.label and data.ignore",
                   s->first.path);
}

static bt_status count_cell(column_stats *t, const bt_rows *rows, const bt_column *column,
                            bt_error *err)
{
    const char *cell = bt_rows_cell(rows, column);
    t->distinct = t->distinct ? t->distinct : json_object();
    if (json_object_size(t->distinct) <= BT_CATEGORIES_MAX &&
        json_object_set(t->distinct, cell, json_null()) != 0)
        return BT_OUT_OF_MEMORY(err);
    double number;
    bt_cell_kind kind = bt_cell_read(cell, rows->csv.decimal_mark, &number);
    t->kinds[kind]++;
    if (kind > BT_CELL_MISSING && !t->stray) {
        if (!(t->stray = calloc(1, sizeof *t->stray)))
            return BT_OUT_OF_MEMORY(err);
        bt_rows_refuse_number(rows, column, t->stray);
    }
    if (!isfinite(number))
        return BT_OK;
    t->min = t->finite ? fmin(t->min, number) : number;
    t->max = t->finite ? fmax(t->max, number) : number;
    double x = bt_encoding_compress(rows->encoding, number), away = x - t->mean;
    t->mean += away / (double)++t->finite;
    t->squares += away * (x - t->mean);
    return BT_OK;
}

static bt_status count_row(const inference *s, const bt_rows *rows, bt_error *err)
{
    column_stats *t = s->stats;
    BT_EACH(column, s->layout->columns)
        BT_TRY(err, count_cell(t++, rows, column, err));
    return count_cell(t, rows, &s->layout->label, err);
}

/* Goes over up to *count rows, and leaves there how many it found. */
static bt_status pass_over(const inference *s, bool gathers_stats, int64_t *count, bt_error *err)
{
    bt_rows rows = {s->layout, s->source->train.items, s->source->train.count, .labelled = true};
    bt_status status = BT_OK;
    int64_t done = 0;
    while (status == BT_OK && done < *count && (status = bt_rows_next(&rows, err)) == BT_OK &&
           !rows.ended) {
        bt_activity_note("reading a table");
        status = gathers_stats ? count_row(s, &rows, err) : BT_OK;
        done++;
    }
    bt_rows_close(&rows);
    *count = done;
    return status;
}

static bt_status describe(const inference *s, const bt_column *column, const column_stats *t,
                          json_t *entry, bt_error *err)
{
    use as = s->uses[column->position - 1];
    bool of_text = as != FEATURE ||
                   t->kinds[BT_CELL_TEXT] > t->kinds[BT_CELL_NUMBER] + t->kinds[BT_CELL_FIGURES];
    if (!of_text && t->stray)
        return (*err = *t->stray).status;
    if (of_text && json_object_size(t->distinct) > BT_CATEGORIES_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "%s: column %.100s has over %d different values; %s",
                       s->first.path, column->name, BT_CATEGORIES_MAX,
                       as == LABEL ? "data.label must name a column of classes"
                                   : "add it to data.ignore");
    if (as == LABEL && json_object_size(t->distinct) < 2)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s: the training rows need at least two classes in column %.100s",
                       s->first.path, column->name);
    json_t *more = of_text ? json_pack("{so}", "categories", sorted_keys(t->distinct))
                           : json_pack("{sf sf sf sf}", "mean", t->mean, "deviation",
                                       sqrt(fmax(t->squares, 0) / (double)BT_MAX(t->finite, 1)),
                                       "least", t->min, "most", t->max);
    return json_object_update_new(entry, more) == 0 ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status run(inference *s, bt_encoding **out, bt_error *err)
{
    BT_TRY(err, choose_columns(s, err));
    int64_t rows = INT64_MAX;
    if (s->source->validation_fraction > 0) {
        BT_TRY(err, pass_over(s, false, &rows, err));
        rows = bt_rows_for_training(s->source, rows);
    }
    BT_TRY(err, pass_over(s, true, &rows, err));

    const bt_encoding *layout = s->layout;
    json_t *entries = json_object_get(layout->definition, "columns");
    BT_TRY(err, describe(s, &layout->label, &s->stats[layout->columns.count],
                         json_object_get(layout->definition, "label"), err));
    for (size_t i = 0; i < layout->columns.count; i++)
        BT_TRY(err, describe(s, &layout->columns.items[i], &s->stats[i], json_array_get(entries, i),
                             err));
    BT_TRY(err, bt_encoding_create(json_incref(layout->definition), out, err));
    if ((*out)->features > BT_FEATURES_MAX)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s gives over %d features; add columns of text to data.ignore",
                       s->first.path, BT_FEATURES_MAX);
    return BT_OK;
}

bt_status bt_schema_infer(const bt_table_source *source, bt_encoding **out, bt_error *err)
{
    *out = NULL;
    inference s = {.source = source};
    bt_status status = run(&s, out, err);
    for (int64_t i = 0; s.stats && i <= s.first.width; i++) {
        json_decref(s.stats[i].distinct);
        free(s.stats[i].stray);
    }
    bt_csv_reader_close(&s.first);
    bt_encoding_destroy(s.layout);
    free(s.uses);
    free(s.stats);
    return status;
}
