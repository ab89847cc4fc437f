/* Immutable values as Python's json module has them, for users' rows and for chat templates. A
 * value is copied freely; what it points to lives in an arena, or is borrowed. */
#ifndef BT_BASE_VARIANT_H
#define BT_BASE_VARIANT_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/arena.h"

typedef enum {
    BT_VAR_UNDEFINED, /* a missing key */
    BT_VAR_NONE,
    BT_VAR_BOOL,
    BT_VAR_INT,
    BT_VAR_FLOAT,
    BT_VAR_STRING,
    BT_VAR_LIST,
    BT_VAR_DICT,
    BT_VAR_KINDS, /* the template engine numbers its own from here */
} bt_var_kind;

typedef struct bt_var {
    uint16_t kind;
    uint16_t flags; /* the template engine's */
    uint32_t count; /* of a string's bytes, a list's items or a dict's entries */
    union {
        int64_t integer; /* also of a bool */
        double real;
        const char *text;           /* UTF-8, with no terminator */
        const struct bt_var *items; /* a dict has each key and then its value, in insertion order */
        void *object;
    };
} bt_var;

#define BT_VAR_LITERAL(literal)                                                                    \
    ((bt_var){BT_VAR_STRING, .count = sizeof(literal) - 1, .text = (literal)})

static inline bt_var bt_var_string(const char *text, size_t length)
{
    return (bt_var){BT_VAR_STRING, .count = (uint32_t)length, .text = length ? text : ""};
}

static inline bt_var bt_var_text(const char *text)
{
    return bt_var_string(text, strlen(text));
}

static inline bt_var bt_var_list(const bt_var *items, size_t count)
{
    return (bt_var){BT_VAR_LIST, .count = (uint32_t)count, .items = items};
}

static inline bt_var bt_var_dict(const bt_var *keys_and_values, size_t entries)
{
    return (bt_var){BT_VAR_DICT, .count = (uint32_t)entries, .items = keys_and_values};
}

static inline bt_var bt_var_bool(bool truth)
{
    return (bt_var){BT_VAR_BOOL, .integer = truth};
}

static inline bt_var bt_var_int(int64_t integer)
{
    return (bt_var){BT_VAR_INT, .integer = integer};
}

/* Neither missing nor null: a table that was turned into rows has null for the keys that a row
 * lacks. */
static inline bool bt_var_is_given(bt_var value)
{
    return value.kind > BT_VAR_NONE;
}

static inline bool bt_var_same_string(bt_var a, bt_var b)
{
    return a.kind == BT_VAR_STRING && b.kind == BT_VAR_STRING && a.count == b.count &&
           memcmp(a.text, b.text, a.count) == 0;
}

static inline bool bt_var_is(bt_var value, const char *text)
{
    return bt_var_same_string(value, bt_var_text(text));
}

/* Undefined if it is no dict, or lacks the key. */
bt_var bt_var_get(bt_var dict, const char *key);

/* Of the same kinds and contents, with a dict's keys in the same order. */
bool bt_var_equal(bt_var a, bt_var b);

/* Uninitialised; NULL when memory runs out. */
bt_var *bt_var_allocate(bt_bump_arena *arena, size_t count);

/* Makes *dict a copy in which the key has this value. False when memory runs out. */
bool bt_var_put(bt_bump_arena *arena, bt_var *dict, bt_var key, bt_var value);

#endif
