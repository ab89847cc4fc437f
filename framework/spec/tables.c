/* Keys that describe a table. */
#include <stdlib.h>
#include <string.h>

#include "spec/types.h"

static bt_status read_column(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const char *word = reading->setting->words.items[0];
    return *word ? bt_spec_keep_text(word, field, err) : bt_spec_refuse(reading->key, word, err);
}

const bt_spec_type bt_spec_column = {
    .read = read_column,
    .write = bt_spec_write_text,
    .release = bt_spec_release_text,
    .accepts = "a column's name, or its number from 1",
};

static bool weighs_a_class(const char *word)
{
    const char *equals = strrchr(word, '=');
    char *end = NULL;
    double weight = equals ? strtod(equals + 1, &end) : 0;
    return weight >= 1e-6 && weight <= 1e6 && !*end;
}

static bt_status read_class_weights(const bt_spec_reading *reading, void *field, bt_error *err)
{
    const bt_setting *setting = reading->setting;
    BT_EACH(word, setting->words)
        if (!weighs_a_class(*word) && (strcmp(*word, "balanced") != 0 || setting->words.count > 1))
            return bt_spec_refuse(reading->key, *word, err);
    return bt_spec_keep_texts(field, setting->words.items, setting->words.count, err);
}

const bt_spec_type bt_spec_class_weights = {
    .takes_list = true,
    .takes_mapping = true,
    .read = read_class_weights,
    .write = bt_spec_write_texts,
    .release = bt_spec_release_texts,
    .accepts = "balanced, or a mapping such as {attack: 5} with weights from 1e-6 to 1e6",
};
