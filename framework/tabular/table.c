#include "tabular/table.h"

#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/log.h"
#include "base/permutation.h"
#include "tabular/rows.h"

static bt_status add_rows(bt_row_table *table, bt_rows *rows, bt_error *err)
{
    const bt_column *label = &table->encoding->label;
    const size_t width = table->encoding->columns.count;
    for (;;) {
        bt_activity_note("reading a table");
        BT_TRY(err, bt_rows_next(rows, err));
        if (rows->ended)
            break;
        bt_row_label row = {.class = bt_column_category(label, bt_rows_cell(rows, label))};
        if (!BT_RESERVE(table->values, (table->rows.count + 1) * width))
            return BT_OUT_OF_MEMORY(err);
        BT_TRY(err, bt_rows_encode(rows, table->values.items + table->rows.count * width, &row.hash,
                                   err));
        if (!BT_PUSH(table->rows, row))
            return BT_OUT_OF_MEMORY(err);
    }
    bt_rows_report(rows);
    return BT_OK;
}

static bt_status add_files(bt_row_table *table, bt_names paths, bt_error *err)
{
    bt_rows rows = {table->encoding, paths.items, paths.count, .labelled = true};
    bt_status status = add_rows(table, &rows, err);
    bt_rows_close(&rows);
    return status;
}

static void keep_known_classes(bt_row_table *table, int64_t for_training)
{
    const int64_t width = (int64_t)table->encoding->columns.count, all = (int64_t)table->rows.count;
    int64_t kept = 0;
    for (int64_t i = 0; i < all; i++) {
        const bt_row_label row = table->rows.items[i];
        table->left_out += row.class == BT_UNSEEN && i >= for_training;
        if (row.class == BT_UNSEEN)
            continue;
        memmove(table->values.items + kept * width, table->values.items + i * width,
                (size_t)width * sizeof(float));
        table->rows.items[kept++] = row;
        *(i < for_training ? &table->train_rows : &table->validation_rows) += 1;
        if (i < for_training)
            table->fingerprint = bt_keyed_hash(table->fingerprint ^ row.hash, (uint64_t)row.class);
    }
    table->rows.count = (size_t)kept;
    if (kept < all)
        bt_log(BT_LOG_WARNING,
               "%lld rows have a label that is none of the model's classes, and are left out",
               (long long)(all - kept));
}

static int compare_hashes(const void *a, const void *b)
{
    const uint64_t *first = a, *second = b;
    return (*first > *second) - (*first < *second);
}

static bt_status warn_of_overlap(const bt_row_table *table, bt_error *err)
{
    const size_t count = (size_t)table->train_rows;
    uint64_t *hashes = calloc(count, sizeof *hashes);
    if (!hashes)
        return BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < count; i++)
        hashes[i] = table->rows.items[i].hash;
    qsort(hashes, count, sizeof *hashes, compare_hashes);
    long long shared = 0;
    for (size_t i = count; i < table->rows.count; i++)
        shared += bsearch(&table->rows.items[i].hash, hashes, count, sizeof *hashes,
                          compare_hashes) != NULL;
    free(hashes);
    if (shared)
        bt_log(BT_LOG_WARNING,
               "%lld of the %lld validation rows also occur in the training data, so the scores "
               "will look better than they are",
               shared, (long long)table->validation_rows);
    return BT_OK;
}

bt_status bt_row_table_read(bt_row_table *table, const bt_table_source *source, bt_error *err)
{
    for (size_t i = 0; i < BT_COUNT(table->class_weights); i++)
        table->class_weights[i] = 1;
    BT_TRY(err, add_files(table, source->train, err));
    int64_t for_training = bt_rows_for_training(source, (int64_t)table->rows.count);
    BT_TRY(err, add_files(table, source->validation, err));
    keep_known_classes(table, for_training);
    bool validates = source->validation.count || source->validation_fraction > 0;
    if (!table->train_rows || (validates && !table->validation_rows))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "data.%s gives no row of the model's classes; check the labels, and shuffle "
                       "a file that is sorted by them",
                       table->train_rows ? "validation" : "train");
    return validates ? warn_of_overlap(table, err) : BT_OK;
}

void bt_row_table_release(bt_row_table *table)
{
    free(table->values.items);
    free(table->rows.items);
}

static void balance(bt_row_table *table)
{
    int64_t counts[BT_CATEGORIES_MAX] = {0}, classes = table->encoding->classes;
    for (int64_t i = 0; i < table->train_rows; i++)
        counts[table->rows.items[i].class]++;
    for (int64_t i = 0; i < classes; i++)
        table->class_weights[i] =
            (float)((double)table->train_rows / (double)(classes * BT_MAX(counts[i], 1)));
}

bt_status bt_row_table_weigh(bt_row_table *table, bt_names words, bt_error *err)
{
    for (size_t i = 0; i < words.count; i++) {
        const char *word = words.items[i], *equals = strrchr(word, '=');
        if (!equals) {
            balance(table);
            continue;
        }
        bt_path name = bt_path_format("%.*s", (int)(equals - word), word);
        int32_t class = bt_column_category(&table->encoding->label, name.text);
        if (class == BT_UNSEEN)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "data.class_weights: no training row has the label '%.100s'; use one "
                           "such as '%.100s'",
                           name.text, bt_encoding_class(table->encoding, 0));
        table->class_weights[class] = strtof(equals + 1, NULL);
    }
    return BT_OK;
}

int64_t bt_row_table_sample(const bt_row_table *table, int64_t sample_index)
{
    int64_t rows = table->train_rows;
    uint64_t epoch_key = bt_keyed_hash(table->seed, (uint64_t)(sample_index / rows));
    return table->shuffle ? bt_permute(epoch_key, rows, sample_index % rows) : sample_index % rows;
}

int32_t bt_row_table_get(const bt_row_table *table, int64_t row, float *features)
{
    const bt_encoding *encoding = table->encoding;
    bt_encoding_expand(encoding, table->values.items + row * (int64_t)encoding->columns.count,
                       features);
    return table->rows.items[row].class;
}
