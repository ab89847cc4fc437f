/* What has been said about each key, still as text, gathered from files, presets and --set. */
#ifndef BT_SPEC_SETTINGS_H
#define BT_SPEC_SETTINGS_H

#include <jansson.h>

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
    json_t *tree; /* in place of the words, for a type that takes one */
    bool is_list;
    bool may_be_missing; /* the file that it names, of which the run has a copy */
    char *origin;        /* for messages, such as "job.yaml:12"; NULL while the key is unset */
    char *folder;        /* what its paths are relative to */
} bt_setting;

/* A key that is not in the table, in a section whose keys depend on the family, objective or
 * optimizer. It is kept as it was written until that is known. */
typedef struct {
    char *name, *origin;
    json_t *value; /* a string for any scalar */
    int layer;     /* a higher one prevails. Those of the user count up from 1, defaults down */
} bt_open_setting;

/* Start it as {0}. */
typedef struct {
    bt_setting of_key[BT_SPEC_KEYS_MAX];
    BT_ARRAY(bt_open_setting) open;
    int top_layer, bottom_layer;
    bool is_for_inference;       /* so a config.json need not say how to train */
    bool reads_frozen_model;     /* the objective's, which a stored spec only names */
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

/* Adds an open setting to the top layer, and takes over the value. */
bt_status bt_settings_put_open(bt_settings *settings, const char *name, json_t *value,
                               const char *origin, bt_error *err);

/* NULL while the key is unset, or is not in the table. */
const bt_setting *bt_settings_get(const bt_settings *settings, const char *name);

/* The key's one word; NULL if it is unset or a list. */
const char *bt_settings_word(const bt_settings *settings, const char *name);

/* Moves over from `lower`, as a layer beneath all others, the keys that start with `prefix`. */
bt_status bt_settings_fill(bt_settings *settings, bt_settings *lower, const char *prefix,
                           bt_error *err);

void bt_setting_clear(bt_setting *setting);
void bt_settings_unset(bt_settings *settings, const char *name);
void bt_settings_clear(bt_settings *settings);

#endif
