/* Feature encoding of a table: standardised numbers, one-hot categories, and the label's classes.
 * Checkpoints keep it, as docs/tables.md says. */
#ifndef BT_TABULAR_ENCODING_H
#define BT_TABULAR_ENCODING_H

#include <jansson.h>
#include <stdint.h>

#include "base/array.h"
#include "base/error.h"

enum { BT_ENCODING_VERSION = 1, BT_CATEGORIES_MAX = 1000, BT_FEATURES_MAX = 65536, BT_UNSEEN = -1 };

typedef struct {
    const char *name;
    int64_t position;   /* in the first training file, from 1 */
    json_t *categories; /* a list, or NULL for a column of numbers */
    json_t *indices;    /* by category */
    double mean, std, min, max;
} bt_column;

typedef struct {
    json_t *definition; /* which holds the names and the categories */
    bt_column label;    /* its categories are the classes */
    BT_ARRAY(bt_column) columns;
    int64_t width, features, classes; /* the first counts all of the file's columns */
    bool has_header, logarithmic;
} bt_encoding;

/* Takes the definition over. The caller destroys *out either way. */
bt_status bt_encoding_create(json_t *definition, bt_encoding **out, bt_error *err);
void bt_encoding_destroy(bt_encoding *encoding); /* accepts NULL */

bt_status bt_encoding_save(const bt_encoding *encoding, const char *folder, bt_error *err);

/* Refuses a folder that keeps none. The caller destroys *out either way. */
bt_status bt_encoding_load(const char *folder, bt_encoding **out, bt_error *err);

const char *bt_encoding_class(const bt_encoding *encoding, int64_t index);

/* Or BT_UNSEEN. */
int32_t bt_column_category(const bt_column *column, const char *cell);

/* The optional log transform, which comes before standardisation. */
double bt_encoding_compress(const bt_encoding *encoding, double number);

/* The feature of a number, which may be missing (NaN) or infinite. */
float bt_encoding_scale(const bt_encoding *encoding, const bt_column *column, double number);

/* From a value for each column, which is its feature or its category, to all features. */
void bt_encoding_expand(const bt_encoding *encoding, const float *values, float *features);

#endif
