#include "train/tables.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/files.h"
#include "base/log.h"

static bt_names names_of(bt_spec_texts texts)
{
    return (bt_names){(const char *const *)texts.items, texts.count};
}

static bt_table_source source_of(const bt_spec_data *data)
{
    return (bt_table_source){
        .train = names_of(data->train),
        .validation = names_of(data->validation),
        .validation_fraction = data->validation_fraction,
        .label = data->label,
        .ignored = names_of(data->ignore),
        .categorical = names_of(data->categorical),
        .logarithmic = data->scaling == BT_SPEC_SCALING_LOG,
    };
}

static bt_status settle(bt_spec_model *model, const char *key, int64_t found, bt_error *err)
{
    int64_t size = bt_model_size(model, key);
    if (size != BT_SPEC_AUTO && size != found)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "model.%s is %lld, but the table has %lld: set it to auto", key,
                       (long long)size, (long long)found);
    return bt_model_settle_size(model, key, found, err);
}

bt_status bt_tables_open_encoding(bt_spec *spec, const char *checkpoint, bt_encoding **out,
                                  bt_error *err)
{
    const bt_table_source source = source_of(&spec->data);
    BT_TRY(err, checkpoint ? bt_encoding_load(checkpoint, out, err)
                           : bt_schema_infer(&source, out, err));
    BT_TRY(err, settle(&spec->model, "features", (*out)->features, err));
    return settle(&spec->model, "classes", (*out)->classes, err);
}

bt_status bt_tables_open_dataset(const bt_spec *spec, const bt_encoding *encoding, bt_dataset **out,
                                 bt_error *err)
{
    const bt_table_source source = source_of(&spec->data);
    bt_row_table *table;
    BT_TRY(err, bt_dataset_of_table(out, &table, err));
    *table = (bt_row_table){encoding, spec->data.shuffle, .seed = (uint64_t)spec->seed};
    BT_TRY(err, bt_row_table_read(table, &source, err));
    return bt_row_table_weigh(table, names_of(spec->data.class_weights), err);
}

/* Warns of categories that differ only in case or a final dot. They may be distinct, as Argus's
 * flags r and R are, so they are not merged. */
static void warn_of_near_twins(const bt_column *column)
{
    json_t *seen = json_object(), *category;
    size_t index;
    json_array_foreach(column->categories, index, category) {
        const char *text = json_string_value(category);
        char *key = (char *)utf8proc_NFKC_Casefold((const uint8_t *)text);
        size_t length = key ? strlen(key) : 0;
        length -= length > 1 && key[length - 1] == '.';
        const char *twin = json_string_value(json_object_getn(seen, key, length));
        json_object_setn(seen, key, length, category);
        free(key);
        if (twin) {
            bt_log(BT_LOG_WARNING,
                   "'%.60s' and '%.60s' in column %s count as different; spell them alike if they "
                   "are one",
                   twin, text, column->name);
            break;
        }
    }
    json_decref(seen);
}

void bt_tables_announce(const bt_encoding *encoding)
{
    bt_path texts = {""};
    size_t numeric = 0;
    warn_of_near_twins(&encoding->label);
    BT_EACH(column, encoding->columns) {
        warn_of_near_twins(column);
        numeric += !column->categories;
        if (column->categories)
            texts = bt_path_format("%.400s, %.60s (%zu categories)", texts.text, column->name,
                                   json_array_size(column->categories));
    }
    bt_log(BT_LOG_INFO, "%lld classes in column %s, from %lld features: %zu columns of numbers%s",
           (long long)encoding->classes, encoding->label.name, (long long)encoding->features,
           numeric, texts.text);
}
