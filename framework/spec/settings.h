/* What has been said about each key, still as text, gathered from files, presets and --set. */
#ifndef BT_SPEC_SETTINGS_H
#define BT_SPEC_SETTINGS_H

#include "base/array.h"
#include "base/error.h"
#include "spec/keys.h"

/* A list's {path, weight} item: so many of the words, and their weight. */
typedef struct {
    size_t words;
    double weight;
} bt_weighted_words;

typedef struct {
    BT_ARRAY(char *) words; /* one, unless it is a list */
    BT_ARRAY(bt_weighted_words) weighted;
    bool is_list;
    bool may_be_missing; /* the file that it names, of which the run has a copy */
    char *origin;        /* for messages, such as "job.yaml:12"; NULL while the key is unset */
    char *folder;        /* what its paths are relative to */
} bt_setting;

/* Start it as {0}. */
typedef struct {
    bt_setting of_key[BT_SPEC_KEYS_MAX];
    const char *skipped_section; /* one that is for another reader, or NULL */
} bt_settings;

/* Each lays what it reads over what is there. A null value unsets its key. */
bt_status bt_settings_read_file(bt_settings *settings, const char *path, bt_error *err);
bt_status bt_settings_read_text(bt_settings *settings, const char *source, const char *text,
                                size_t length, bt_error *err);
bt_status bt_settings_assign(bt_settings *settings, const char *assignment, bt_error *err);

/* Sets a key to one word, taken as it is. */
bt_status bt_settings_put(bt_settings *settings, const char *name, const char *word,
                          const char *origin, bt_error *err);

/* NULL while the key is unset. */
const bt_setting *bt_settings_get(const bt_settings *settings, const char *name);

/* Moves over from `lower` each key that starts with `prefix` and is still unset. */
void bt_settings_fill(bt_settings *settings, bt_settings *lower, const char *prefix);

void bt_settings_unset(bt_settings *settings, const char *name);
void bt_settings_clear(bt_settings *settings);

#endif
