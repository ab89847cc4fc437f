/* The subset of Jinja that chat templates use, as transformers runs it: sandboxed, with
 * trim_blocks, lstrip_blocks, loop controls and {% generation %}. A template cannot reach files,
 * and is stopped at limits on its steps, depth, memory and output. A construct that is not
 * implemented is refused by name. */
#ifndef BT_TOKENIZER_JINJA_JINJA_H
#define BT_TOKENIZER_JINJA_JINJA_H

#include <time.h>

#include "base/text.h"
#include "base/variant.h"
#include "tokenizer/vocabulary.h"

typedef struct bt_jinja bt_jinja;

/* The source is valid UTF-8, and is copied. On success the caller owns *out, which threads may
 * share. */
bt_status bt_jinja_parse(const char *source, size_t length, bt_jinja **out, bt_error *err);
void bt_jinja_destroy(bt_jinja *template); /* accepts NULL */

/* Start it as {0}, use it for any number of renderings, and release it. */
typedef struct {
    bt_text text;
    bt_text_ranges
        generation; /* the text of each {% generation %} block that ran, outside macros */
    bt_bump_arena scratch;
} bt_jinja_output;

void bt_jinja_output_release(bt_jinja_output *output);

/* `variables` is a dict, and `now` is what strftime_now() formats. A probe, whose input is tiny and
 * whose error is not shown, gets a small part of the usual steps. */
bt_status bt_jinja_render(const bt_jinja *template, bt_var variables, const struct tm *now,
                          bool is_probe, bt_jinja_output *output, bt_error *err);

#endif
