/* The table of spec keys. It drives parsing, checking, defaults, formatting and the reference. */
#ifndef BT_SPEC_KEYS_H
#define BT_SPEC_KEYS_H

#include <stdbool.h>
#include <stddef.h>

enum { BT_SPEC_KEYS_MAX = 128 };

typedef struct bt_spec_type bt_spec_type;

/* What a changed value means for a run that already has checkpoints. */
typedef enum { BT_CHANGE_FREE, BT_CHANGE_NEEDS_LEAVE, BT_CHANGE_REFUSED } bt_spec_change;

typedef struct {
    const char *name; /* "section.key", or a bare key at the top */
    const bt_spec_type *type;
    size_t offset; /* of its field in bt_spec */
    const char *help;

    const char *fallback; /* the default, as a user would write it */
    const char *derived;  /* or, in words, how the default follows from other keys */
    const char *example;  /* makes `bt init` set the key; "" is the first of `names` */
    bool required;
    bool is_budget; /* such keys give the run's length, and one that is set replaces earlier layers'
                     */
    bool hidden;    /* from `bt init`, as users have no reason to set it */

    double least, most;
    bool excludes_most;
    const char *zero_word;              /* a word, such as "auto", that is stored as 0 */
    const char *const *choices;         /* ends with NULL */
    const char *(*names)(size_t index); /* or a registry has them */
    const char *limit;                  /* why no other value is accepted */
    bt_spec_change change;
} bt_spec_key;

typedef struct {
    const char *name;
    const char *shorthand; /* the key that `section: VALUE` sets, if any */
} bt_spec_section;

extern const bt_spec_key bt_spec_keys[];
extern const size_t bt_spec_key_count;

/* Both return NULL for an unknown name. */
const bt_spec_key *bt_spec_key_find(const char *name);
const bt_spec_section *bt_spec_section_find(const char *name);

/* The key or section that someone who typed `name` most likely meant, and how far off it is. */
const char *bt_spec_nearest_name(const char *name, size_t *distance);
size_t bt_spec_name_distance(const char *typed, const char *known);

/* The part of a name after its section. */
const char *bt_spec_leaf(const char *name);

/* True for the first key of each section. */
bool bt_spec_key_opens_section(const bt_spec_key *key);

#endif
