#include "tabular/encoding.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "base/json.h"

#define ENCODING_FILE "table.json"

static const double clip_stds = 10;

static bool read_column(json_t *entry, int64_t width, bt_column *column)
{
    json_int_t position;
    if (json_unpack(entry, "{ss sI s?o s?F s?F s?F s?F}", "name", &column->name, "position",
                    &position, "categories", &column->categories, "mean", &column->mean,
                    "deviation", &column->std, "least", &column->min, "most", &column->max) != 0)
        return false;
    column->position = position;
    column->indices = json_object();
    size_t index;
    json_t *category;
    json_array_foreach(column->categories, index, category)
        if (json_object_set_new(column->indices, json_string_value(category),
                                json_integer((json_int_t)index)) != 0)
            return false;
    return position >= 1 && position <= width &&
           (!column->categories || json_array_size(column->categories));
}

static bool read_definition(bt_encoding *e)
{
    json_t *label, *columns, *entry;
    json_int_t width;
    int has_header;
    const char *scaling;
    if (json_unpack(e->definition, "{sI sb ss so so}", "width", &width, "header", &has_header,
                    "scaling", &scaling, "label", &label, "columns", &columns) != 0 ||
        !read_column(label, width, &e->label))
        return false;
    e->width = width;
    e->has_header = has_header;
    e->logarithmic = strcmp(scaling, "log") == 0;
    e->classes = (int64_t)json_array_size(e->label.categories);
    size_t index;
    json_array_foreach(columns, index, entry) {
        if (!BT_PUSH(e->columns, (bt_column){0}) ||
            !read_column(entry, width, &e->columns.items[index]))
            return false;
        e->features += (int64_t)BT_MAX(json_array_size(e->columns.items[index].categories), 1);
    }
    return e->features > 0 && e->classes <= BT_CATEGORIES_MAX;
}

bt_status bt_encoding_create(json_t *definition, bt_encoding **out, bt_error *err)
{
    *out = definition ? calloc(1, sizeof **out) : NULL;
    if (!*out) {
        json_decref(definition);
        return BT_OUT_OF_MEMORY(err);
    }
    (*out)->definition = definition;
    if (json_integer_value(json_object_get(definition, "version")) > BT_ENCODING_VERSION)
        return BT_FAIL(err, BT_BAD_INPUT, "a later release wrote this " ENCODING_FILE ": upgrade");
    if (!read_definition(*out))
        return BT_FAIL(err, BT_BAD_INPUT, "its " ENCODING_FILE " is damaged: copy it again");
    return BT_OK;
}

void bt_encoding_destroy(bt_encoding *encoding)
{
    if (!encoding)
        return;
    BT_EACH(column, encoding->columns)
        json_decref(column->indices);
    json_decref(encoding->label.indices);
    json_decref(encoding->definition);
    free(encoding->columns.items);
    free(encoding);
}

/* With every digit, so that a resumed run scales alike. */
bt_status bt_encoding_save(const bt_encoding *encoding, const char *folder, bt_error *err)
{
    char *text = json_dumps(encoding->definition, JSON_INDENT(1));
    bt_path path = bt_path_format("%s/" ENCODING_FILE, folder);
    bt_status status =
        text ? bt_file_replace(path.text, text, strlen(text), err) : BT_OUT_OF_MEMORY(err);
    free(text);
    return status;
}

bt_status bt_encoding_load(const char *folder, bt_encoding **out, bt_error *err)
{
    *out = NULL;
    bt_path path = bt_path_format("%s/" ENCODING_FILE, folder);
    if (!bt_file_exists(path.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s is no classifier of tables: name a run of model.arch cnn-bilstm",
                       folder);
    json_t *definition;
    BT_TRY(err, bt_json_read(path.text, &definition, err));
    return bt_encoding_create(definition, out, err) == BT_OK ? BT_OK
                                                             : bt_error_prefix(err, "%s", folder);
}

const char *bt_encoding_class(const bt_encoding *encoding, int64_t index)
{
    return json_string_value(json_array_get(encoding->label.categories, (size_t)index));
}

int32_t bt_column_category(const bt_column *column, const char *cell)
{
    const json_t *index = json_object_get(column->indices, cell);
    return index ? (int32_t)json_integer_value(index) : BT_UNSEEN;
}

double bt_encoding_compress(const bt_encoding *encoding, double number)
{
    return encoding->logarithmic ? copysign(log1p(fabs(number)), number) : number;
}

float bt_encoding_scale(const bt_encoding *encoding, const bt_column *column, double number)
{
    if (isnan(number) || !(column->std > 0))
        return 0;
    if (isinf(number))
        number = number > 0 ? column->max : column->min;
    double scaled = (bt_encoding_compress(encoding, number) - column->mean) / column->std;
    return (float)fmax(-clip_stds, fmin(scaled, clip_stds));
}

void bt_encoding_expand(const bt_encoding *encoding, const float *values, float *features)
{
    memset(features, 0, (size_t)encoding->features * sizeof *features);
    BT_EACH(column, encoding->columns) {
        const float value = *values++;
        if (!column->categories)
            *features = value;
        else if (value != BT_UNSEEN)
            features[(int32_t)value] = 1;
        features += BT_MAX(json_array_size(column->categories), 1);
    }
}
