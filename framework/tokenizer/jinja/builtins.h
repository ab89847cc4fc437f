/* What a template can call: methods, filters, tests and global functions. */
#ifndef BT_TOKENIZER_JINJA_BUILTINS_H
#define BT_TOKENIZER_JINJA_BUILTINS_H

#include <time.h>

#include "tokenizer/jinja/values.h"

/* Each refuses a name that it does not implement. */
bt_var bt_jinja_call_method(jinja_context *c, bt_var owner, bt_var name,
                            const jinja_arguments *arguments);
bt_var bt_jinja_call_string_method(jinja_context *c, bt_var string, bt_var name,
                                   const jinja_arguments *arguments);
bt_var bt_jinja_apply_filter(jinja_context *c, bt_var name, bt_var value,
                             const jinja_arguments *arguments);
bool bt_jinja_apply_test(jinja_context *c, bt_var name, bt_var value,
                         const jinja_arguments *arguments);
bt_var bt_jinja_call_function(jinja_context *c, bt_var name, const jinja_arguments *arguments,
                              const struct tm *now);

/* The global function of that name, or undefined. */
bt_var bt_jinja_global(bt_var name);

/* A filter's or a method's call. `given` has the arguments by the parameter names of its table. */
typedef struct {
    jinja_context *c;
    bt_var name, self, given[4];
    const jinja_arguments *arguments;
    int variant; /* from its table */
} jinja_call;

/* A table of them ends with {0}. With NULL `parameters`, the function reads `arguments` itself. */
typedef struct {
    const char *name, *parameters;
    bt_var (*run)(const jinja_call *call);
    int variant;
} jinja_builtin;

/* False if the table lacks the name. */
bool bt_jinja_dispatch(const jinja_builtin *table, jinja_call call, bt_var *result);

/* The filters that take a sequence. */
extern const jinja_builtin bt_jinja_sequence_filters[];

#endif
