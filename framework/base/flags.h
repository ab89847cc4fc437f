/* Parses a command line and prints its help, both from one table of flags. */
#ifndef BT_BASE_FLAGS_H
#define BT_BASE_FLAGS_H

#include <stdint.h>

#include "base/array.h"
#include "base/error.h"

typedef BT_ARRAY(const char *) bt_words;

/* Exactly one target is set, and it holds the default. A name without dashes, such as "SPEC", is a
 * required operand, and "[FILE]" an optional one. Values follow their flag, after a space or '='.
 */
typedef struct {
    const char *name, *value_name, *help;
    bool *present;
    const char **text;
    int64_t *count;  /* a whole number, 0 or more */
    double *number;  /* finite, 0 or more */
    bt_words *words; /* may be repeated, as may a last operand; the caller frees the list */
} bt_flag;

typedef struct {
    const char *command, *summary, *example;
    const bt_flag *flags; /* ends with {0} */
} bt_usage_text;

/* `arguments` ends with NULL. For --help, prints the help and sets *helped. */
bt_status bt_flags_parse(const bt_usage_text *usage, char **arguments, bool *helped, bt_error *err);

#endif
