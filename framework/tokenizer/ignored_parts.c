#include "tokenizer/ignored_parts.h"

#include <ctype.h>

/* Looks for the longest run near the value's start that no quoting or escaping would change. */
static bool is_missing(bt_var text, bt_var value)
{
    bt_var best = BT_VAR_LITERAL("");
    for (size_t at = 0, start = 0; value.kind == BT_VAR_STRING && at < BT_MIN(value.count, 200);
         at++) {
        unsigned char byte = (unsigned char)value.text[at];
        if (!isalnum(byte) && byte < 0xc2 && (byte != ' ' || at == start) &&
            (byte < 0x80 || at == start))
            start = at + 1;
        else if (byte != ' ' && at + 1 - start > best.count)
            best = bt_var_string(value.text + start, at + 1 - start);
    }
    return best.count && !memmem(text.text, text.count, best.text, best.count);
}

static bt_var function_of(bt_var tool)
{
    return bt_var_get(tool, "function").kind == BT_VAR_DICT ? bt_var_get(tool, "function") : tool;
}

unsigned bt_chat_ignored(const bt_conversation *conversation, const bt_text *rendered)
{
    bt_var text = bt_var_string(rendered->items, rendered->count);
    unsigned kinds = 0;
    if (conversation->tools.count) {
        bt_var tool = function_of(*conversation->tools.items);
        kinds |= (is_missing(text, bt_var_get(tool, "name")) ||
                  is_missing(text, bt_var_get(tool, "description")))
                 << BT_IGNORES_TOOLS;
    }
    for (size_t i = 0; i < conversation->messages.count; i++) {
        bt_var message = conversation->messages.items[i], calls = bt_var_get(message, "tool_calls");
        for (size_t j = 0; j < calls.count; j++)
            kinds |= is_missing(text, bt_var_get(function_of(calls.items[j]), "name"))
                     << BT_IGNORES_TOOL_CALLS;
        kinds |= is_missing(text, bt_var_get(message, "reasoning_content")) << BT_IGNORES_REASONING;
        kinds |= is_missing(text, bt_var_get(message, "content")) << BT_IGNORES_CONTENT;
    }
    return kinds;
}
