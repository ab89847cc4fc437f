/* The settings of a model family, an objective or an optimizer. A table of fields declares them,
 * and serves the spec, `--set`, config.json, the checks and the help alike. */
#ifndef BLUTRAIN_CONFIG_H
#define BLUTRAIN_CONFIG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum {
    BT_FIELD_REAL,
    BT_FIELD_INTEGER,
    BT_FIELD_FLAG,
    BT_FIELD_WORD,    /* one of `choices` */
    BT_FIELD_MAPPING, /* whose values are checked as they are read */
    BT_FIELD_ANY,
} bt_field_type;

enum {
    BT_FIELD_LIST = 1 << 0,          /* of that type, such as one value for each layer */
    BT_FIELD_NULLABLE = 1 << 1,      /* null means none, not the default */
    BT_FIELD_AUTO = 1 << 2,          /* `auto`, the default in a spec, leaves it to the data */
    BT_FIELD_BELOW_MOST = 1 << 3,    /* the range excludes `most` */
    BT_FIELD_ONLY_DEFAULT = 1 << 4,  /* other values are refused as not implemented */
    BT_FIELD_NOT_IN_CONFIG = 1 << 5, /* config.json has it only under a `config_key` */
    BT_FIELD_GUARDED = 1 << 6,       /* a model's field that --allow-change may change on resume */
    BT_FIELD_FREE = 1 << 7,          /* it may always change on resume */
};

/* A table ends with {0}. A row with no help only changes the default, the config_key and the flags
 * of the row of that name in a later table. */
typedef struct {
    const char *name; /* transformers' name, where it has one */
    bt_field_type type;
    const char *fallback; /* the default, as a user would write it; JSON for a list or mapping */
    const char *help;
    double least, most;         /* both 0 for any number */
    const char *const *choices; /* ends with NULL */
    unsigned flags;
    const char *derived;    /* in words, the default that `settle` works out */
    const char *spec_key;   /* what stored specs and messages call it, if not `name` */
    const char *config_key; /* what config.json calls it, if not `name` */
    const char *alias;      /* one more name that a spec may use */
} bt_field;

#define BT_ONE_OF(...) ((const char *const[]){__VA_ARGS__, NULL})

/* The fields' values. As with a graph, the first mistake is recorded and reported later, so callers
 * check nothing. */
typedef struct bt_config bt_config;

#define BT_PATH_FORMAT __attribute__((format(printf, 2, 3)))

/* A path is a field's name, and then keys or indices after dots: "layer_types.%d". What is unset
 * reads as 0, false or "". To read a field that no table declares is a mistake. */
bool bt_config_has(const bt_config *c, const char *path, ...) BT_PATH_FORMAT; /* never a mistake */
double bt_config_real(const bt_config *c, const char *path, ...) BT_PATH_FORMAT;
int64_t bt_config_integer(const bt_config *c, const char *path, ...) BT_PATH_FORMAT;
bool bt_config_flag(const bt_config *c, const char *path, ...) BT_PATH_FORMAT;
const char *bt_config_word(const bt_config *c, const char *path, ...) BT_PATH_FORMAT;
size_t bt_config_length(const bt_config *c, const char *path, ...) BT_PATH_FORMAT;

/* Sets a path to the JSON that the format gives, or to what another path holds. null unsets it. */
void bt_config_set(bt_config *c, const char *path, const char *json, ...)
    __attribute__((format(printf, 3, 4)));
void bt_config_copy(bt_config *c, const char *path, const bt_config *from, const char *from_path);

/* Records that the field's value cannot be used. The message gives the cause and the remedy. */
void bt_config_refuse(const bt_config *c, const char *field, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
