#include "tokenizer/jinja/context.h"

#include <utf8proc.h>

#include "base/text.h"

enum { STEPS_MAX = 50 * 1000 * 1000, DEPTH_MAX = 500, MEMORY_MIB_MAX = 256 };
enum { PROBE_STEPS_MAX = 1000 * 1000 };

void bt_jinja_fail(jinja_context *c, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    bt_error_set_list(c->err, BT_BAD_INPUT, format, arguments);
    va_end(arguments);
    bt_error_prefix(c->err, "line %d", c->line);
    longjmp(c->escape, 1);
}

void bt_jinja_fail_for_memory(jinja_context *c)
{
    (void)BT_OUT_OF_MEMORY(c->err);
    longjmp(c->escape, 1);
}

void *bt_jinja_allocate(jinja_context *c, size_t bytes)
{
    const size_t limit = (size_t)MEMORY_MIB_MAX << 20;
    if (bytes > limit || c->arena->used + bytes > limit)
        bt_jinja_fail(c, "it passes the limit of %d MiB of memory", MEMORY_MIB_MAX);
    void *memory = bt_bump_allocate(c->arena, bytes);
    if (!memory)
        bt_jinja_fail_for_memory(c);
    return memory;
}

void bt_jinja_spend(jinja_context *c, size_t steps)
{
    if ((c->steps += (int64_t)steps) > (c->is_probe ? PROBE_STEPS_MAX : STEPS_MAX))
        bt_jinja_fail(c, "it passes the limit of %d steps", STEPS_MAX);
}

void bt_jinja_descend(jinja_context *c)
{
    bt_jinja_spend(c, 1);
    if (++c->depth > DEPTH_MAX)
        bt_jinja_fail(c, "it nests or recurses past the limit of %d levels", DEPTH_MAX);
}

static void *grown(jinja_context *c, const void *old, size_t used, size_t bytes)
{
    void *memory = bt_jinja_allocate(c, bytes);
    return used ? memcpy(memory, old, used) : memory;
}

void bt_jinja_write(jinja_context *c, jinja_buffer *buffer, const char *bytes, size_t length)
{
    if (!length)
        return;
    bt_jinja_spend(c, 1);
    if (buffer->count + length > buffer->capacity) {
        buffer->capacity = BT_MAX(2 * buffer->capacity, buffer->count + length + 32);
        buffer->bytes = grown(c, buffer->bytes, buffer->count, buffer->capacity);
    }
    memcpy(buffer->bytes + buffer->count, bytes, length);
    buffer->count += length;
}

void bt_jinja_write_text(jinja_context *c, jinja_buffer *buffer, const char *text)
{
    bt_jinja_write(c, buffer, text, strlen(text));
}

void bt_jinja_write_character(jinja_context *c, jinja_buffer *buffer, int32_t character)
{
    uint8_t bytes[4];
    bt_jinja_write(c, buffer, (char *)bytes, (size_t)utf8proc_encode_char(character, bytes));
}

void bt_jinja_push(jinja_context *c, jinja_items *items, bt_var item)
{
    if (items->count == items->capacity) {
        items->capacity = BT_MAX(2 * items->capacity, 2);
        items->items =
            grown(c, items->items, items->count * sizeof item, items->capacity * sizeof item);
    }
    items->items[items->count++] = item;
}

bool bt_jinja_is_space(int32_t character)
{
    return bt_is_whitespace(character) || (character >= 0x1c && character <= 0x1f);
}

/* The length of the character at `at` if it is to be stripped, or 0. */
static size_t stripped_at(jinja_context *c, bt_var string, size_t at, bt_var set)
{
    int32_t character;
    size_t size = bt_utf8_next(string.text + at, string.count - at, &character);
    bt_jinja_spend(c, 1 + set.count / 16);
    bool strips = set.kind == BT_VAR_STRING
                      ? memmem(set.text, set.count, string.text + at, size) != NULL
                      : bt_jinja_is_space(character);
    return strips ? size : 0;
}

bt_var bt_jinja_strip(jinja_context *c, bt_var string, bt_var set, int sides)
{
    if (set.kind > BT_VAR_NONE && set.kind != BT_VAR_STRING)
        bt_jinja_fail(c, "strip takes a string or none");
    for (size_t size; sides & JINJA_LEFT && string.count && (size = stripped_at(c, string, 0, set));
         string.count -= (uint32_t)size)
        string.text += size;
    while (sides & JINJA_RIGHT && string.count &&
           stripped_at(c, string, bt_utf8_previous(string.text, string.count), set))
        string.count = (uint32_t)bt_utf8_previous(string.text, string.count);
    return string;
}
