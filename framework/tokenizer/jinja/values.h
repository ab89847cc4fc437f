/* Python's and Jinja's meaning of values: truth, equality, iteration, lookup and arithmetic. */
#ifndef BT_TOKENIZER_JINJA_VALUES_H
#define BT_TOKENIZER_JINJA_VALUES_H

#include "tokenizer/jinja/context.h"

/* Kinds beside those of JSON. An undefined value's `text` is the name that was missing. */
enum {
    JINJA_NAMESPACE = BT_VAR_KINDS, /* object: jinja_items, of keys and values */
    JINJA_LOOP,                     /* object: jinja_loop */
    JINJA_CLOSURE,                  /* object: the interpreter's, for a macro */
    JINJA_METHOD,                   /* items: the owner and the name */
    JINJA_FUNCTION,                 /* text: a global's name */
};

/* A bt_var's flags. */
enum {
    JINJA_IS_TUPLE = 1,
    JINJA_IS_GENERATOR =
        2, /* what map and select give: always true, with no length and no items by index */
    JINJA_IS_VIEW = 4,   /* of a dict, or a range: iterable, but Python prints it otherwise */
    JINJA_IS_MARKUP = 8, /* after `safe`: + escapes the other operand as HTML */
};

typedef struct {
    bt_var items;
    size_t index;
} jinja_loop;

/* The positional arguments of a call, and its keywords as names and values in turn. */
typedef struct {
    jinja_items positional, keywords;
} jinja_arguments;

#define JINJA_NONE ((bt_var){.kind = BT_VAR_NONE})

/* Fills `out` by the space-separated parameter names. What is not given stays as it is. */
void bt_jinja_bind(jinja_context *c, bt_var callee, const jinja_arguments *arguments,
                   const char *names, bt_var *out);

const char *bt_jinja_type_name(bt_var value);

/* Fails with "X is undefined", or says that `what` does not take such a value. */
_Noreturn void bt_jinja_reject(jinja_context *c, const char *what, bt_var value);

static inline bool jinja_is_integer(bt_var value)
{
    return value.kind == BT_VAR_INT || value.kind == BT_VAR_BOOL;
}

static inline bool jinja_is_number(bt_var value)
{
    return jinja_is_integer(value) || value.kind == BT_VAR_FLOAT;
}

static inline double jinja_real(bt_var number)
{
    return number.kind == BT_VAR_FLOAT ? number.real : (double)number.integer;
}

static inline bt_var jinja_float(double real)
{
    return (bt_var){BT_VAR_FLOAT, .real = real};
}

static inline bt_var jinja_flagged(bt_var value, uint16_t flags)
{
    value.flags = flags;
    return value;
}

int64_t bt_jinja_integer(jinja_context *c, const char *what, bt_var value);
bt_var bt_jinja_require_string(jinja_context *c, const char *what, bt_var value);

bool bt_jinja_truth(bt_var value);
bool bt_jinja_equal(jinja_context *c, bt_var a, bt_var b);
bool bt_jinja_less(jinja_context *c, bt_var a, bt_var b);
bool bt_jinja_compare(jinja_context *c, bt_var symbol, bt_var a, bt_var b); /* == to `not in` */
size_t bt_jinja_length(jinja_context *c, bt_var value);

/* A plain list of a list's items, a dict's keys or a string's characters. */
bt_var bt_jinja_iterate(jinja_context *c, bt_var value);
bt_var bt_jinja_dict_items(jinja_context *c, bt_var dict); /* a list of pairs */

/* The value for a key among `count` keys and values in turn, or NULL. */
const bt_var *bt_jinja_find(jinja_context *c, const bt_var *entries, size_t count, bt_var key);
void bt_jinja_put(jinja_context *c, jinja_items *entries, bt_var key, bt_var value);

/* lookup.c: owner.name, owner[key] and owner[start:stop:step]. */
bt_var bt_jinja_attribute(jinja_context *c, bt_var owner, bt_var name);
bt_var bt_jinja_subscript(jinja_context *c, bt_var owner, bt_var key);
bt_var bt_jinja_slice(jinja_context *c, bt_var owner, bt_var start, bt_var stop, bt_var step);

/* printing.c: str(), repr(), json.dumps(), and HTML escaping. */
bt_var bt_jinja_str(jinja_context *c, bt_var value);
bt_var bt_jinja_repr(jinja_context *c, bt_var value);
bt_var bt_jinja_json(jinja_context *c, bt_var value, const jinja_arguments *arguments);
bt_var bt_jinja_escape(jinja_context *c, bt_var value);

/* arithmetic.c */
bt_var bt_jinja_binary(jinja_context *c, bt_var symbol, bt_var a, bt_var b);

/* A stable sort of the items by their keys, in place. */
void bt_jinja_sort(jinja_context *c, bt_var *items, const bt_var *keys, size_t count, bool reverse);

#endif
