#include "tokenizer/chat.h"

#include <string.h>

static const bt_chat_layout layouts[] = {
    {"<|im_start|>", "\n", "<|im_end|>", "\n", .trims = false},
    {"<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", "", .trims = true},
};

const bt_chat_layout *bt_chat_layout_of(const bt_tokenizer *tokenizer)
{
    for (const bt_chat_layout *layout = layouts; layout < layouts + BT_COUNT(layouts); layout++)
        if (bt_tokenizer_added_token(tokenizer, layout->before_role) >= 0 &&
            bt_tokenizer_added_token(tokenizer, layout->end_of_turn) >= 0)
            return layout;
    return NULL;
}

int32_t bt_chat_end_of_turn(const bt_tokenizer *tokenizer)
{
    const bt_chat_layout *layout = bt_chat_layout_of(tokenizer);
    return layout ? bt_tokenizer_added_token(tokenizer, layout->end_of_turn) : -1;
}

static bool add(bt_text *text, const char *words)
{
    return bt_text_append(text, words, strlen(words));
}

bool bt_chat_add_turn(const bt_chat_layout *layout, const char *role, const char *message,
                      bt_text *text)
{
    return bt_chat_add_heading(layout, role, text) &&
           bt_chat_add_message(layout, message, strlen(message), text) &&
           add(text, layout->between_turns);
}

bool bt_chat_add_heading(const bt_chat_layout *layout, const char *role, bt_text *text)
{
    return add(text, layout->before_role) && add(text, role) && add(text, layout->after_role);
}

static bool is_space(char byte)
{
    return byte == ' ' || (byte >= '\t' && byte <= '\r');
}

bool bt_chat_add_message(const bt_chat_layout *layout, const char *message, size_t length,
                         bt_text *text)
{
    for (; layout->trims && length && is_space(*message); length--)
        message++;
    while (layout->trims && length && is_space(message[length - 1]))
        length--;
    return bt_text_append(text, message, length) && add(text, layout->end_of_turn);
}
