/* The kinds of value that a key can hold: how each is read, written and described. */
#ifndef BT_SPEC_TYPES_H
#define BT_SPEC_TYPES_H

#include <stdio.h>

#include "spec/keys.h"
#include "spec/settings.h"
#include "spec/spec.h"

#define BT_SPEC_NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

typedef struct {
    const bt_spec_key *key;
    const bt_setting *setting;
    bool looks_at_files; /* expands globs, and checks that inputs exist */
    bool has_library;    /* which may supply what is not built in */
} bt_spec_reading;

struct bt_spec_type {
    bool takes_list;
    bool takes_mapping; /* whose pairs are read as a list of KEY=VALUE */
    bool takes_tree;    /* any YAML value, which is read as JSON */
    bool takes_names;   /* a mapping, which is read as JSON */
    bool takes_weights; /* a list of {path, weight} */
    bt_status (*read)(const bt_spec_reading *reading, void *field, bt_error *err);
    void (*write)(const bt_spec_key *key, const void *field, FILE *out);
    void (*release)(void *field);                        /* optional */
    const char *accepts;                                 /* in words, or NULL with `describe` */
    void (*describe)(const bt_spec_key *key, FILE *out); /* where that depends on the key */
};

extern const bt_spec_type bt_spec_integer, bt_spec_real, bt_spec_pair, bt_spec_interval;
extern const bt_spec_type bt_spec_flag, bt_spec_choice, bt_spec_word, bt_spec_name;
extern const bt_spec_type bt_spec_path, bt_spec_mix, bt_spec_split, bt_spec_tokenizer;
extern const bt_spec_type bt_spec_duration, bt_spec_label, bt_spec_lines, bt_spec_options;
extern const bt_spec_type bt_spec_model_path, bt_spec_variables;
extern const bt_spec_type bt_spec_component_name, bt_spec_json_text;
extern const bt_spec_type bt_spec_parameter_groups, bt_spec_phase_list;
extern const bt_spec_type bt_spec_steps, bt_spec_count, bt_spec_amount, bt_spec_step_span;
extern const bt_spec_type bt_spec_column, bt_spec_class_weights;
extern const bt_spec_type bt_spec_chat_template, bt_spec_token;

/* Writes what the key accepts, such as "a whole number from 1 to 64". */
void bt_spec_describe(const bt_spec_key *key, FILE *out);

/* Fails with what the key accepts, and that `word` is not among it. */
bt_status bt_spec_refuse(const bt_spec_key *key, const char *word, bt_error *err);

/* Decimal numbers, as in 3e-4 or 10_000. */
bool bt_spec_parse_number(const char *word, double *number);
bool bt_spec_parse_percentage(const char *word, double *percent); /* as in 2.5% */
void bt_spec_write_number(double number, FILE *out);

/* Text fields hold NULL, or text that the spec owns. */
bt_status bt_spec_keep_text(const char *text, char **field, bt_error *err);
void bt_spec_write_text(const bt_spec_key *key, const void *field, FILE *out);
void bt_spec_release_text(void *field);

/* The same for lists. The first appends. */
bt_status bt_spec_keep_texts(bt_spec_texts *texts, char *const *added, size_t count, bt_error *err);
void bt_spec_write_texts(const bt_spec_key *key, const void *field, FILE *out);
void bt_spec_release_texts(void *field);

#endif
