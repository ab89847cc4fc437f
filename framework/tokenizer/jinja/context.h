/* What parsing and rendering share: an arena, the limits, and errors. Everything is allocated in
 * the arena, so an error leaves by longjmp and leaks nothing. */
#ifndef BT_TOKENIZER_JINJA_CONTEXT_H
#define BT_TOKENIZER_JINJA_CONTEXT_H

#include <setjmp.h>

#include "base/error.h"
#include "base/variant.h"

typedef struct {
    bt_bump_arena *arena;
    int64_t steps;
    bool is_probe;
    int depth, line;
    bt_error *err;
    jmp_buf escape;
} jinja_context;

/* For "%.*s". */
#define JINJA_SHOWN(string) (int)((string).count < 200 ? (string).count : 200), (string).text

_Noreturn void bt_jinja_fail(jinja_context *c, const char *format, ...) BT_PRINTF(2);
_Noreturn void bt_jinja_fail_for_memory(jinja_context *c);

void *bt_jinja_allocate(jinja_context *c, size_t bytes); /* uninitialised */

/* A step is a node that is evaluated, an item that is visited, or 16 bytes that are scanned. */
void bt_jinja_spend(jinja_context *c, size_t steps);

/* Call it on each level of a recursion, and lower `depth` on the way back. */
void bt_jinja_descend(jinja_context *c);

/* Each builds a string, a list or a dict in the arena. Start them as {0}. */
typedef struct {
    char *bytes;
    size_t count, capacity;
} jinja_buffer;

typedef struct {
    bt_var *items;
    size_t count, capacity;
} jinja_items;

void bt_jinja_write(jinja_context *c, jinja_buffer *buffer, const char *bytes, size_t length);
void bt_jinja_write_text(jinja_context *c, jinja_buffer *buffer, const char *text);
void bt_jinja_write_character(jinja_context *c, jinja_buffer *buffer, int32_t character);
void bt_jinja_push(jinja_context *c, jinja_items *items, bt_var item);

static inline bt_var jinja_string_of(jinja_buffer buffer)
{
    return bt_var_string(buffer.bytes, buffer.count);
}

static inline bt_var jinja_list_of(jinja_items items)
{
    return bt_var_list(items.items, items.count);
}

/* Python's str.isspace(), and str.strip() of whitespace or else of the characters of `set`. */
bool bt_jinja_is_space(int32_t character);
enum { JINJA_LEFT = 1, JINJA_RIGHT = 2 };
bt_var bt_jinja_strip(jinja_context *c, bt_var string, bt_var set, int sides);

#endif
