/* How a conversation is spelt for a model: ChatML, or Llama 3's layout. */
#ifndef BT_TOKENIZER_CHAT_H
#define BT_TOKENIZER_CHAT_H

#include "base/text.h"
#include "tokenizer/tokenizer.h"

typedef struct {
    const char *before_role, *after_role, *end_of_turn, *between_turns;
    bool trims; /* the whitespace around a message */
} bt_chat_layout;

/* The layout whose tokens the tokenizer has, or NULL. */
const bt_chat_layout *bt_chat_layout_of(const bt_tokenizer *tokenizer);
int32_t bt_chat_end_of_turn(const bt_tokenizer *tokenizer); /* or -1 */

#define BT_CHAT_UNKNOWN                                                                            \
    "the tokenizer has neither ChatML's <|im_end|> nor Llama 3's <|eot_id|>, which a chat needs"

/* A turn is its heading, its message and `between_turns`. All are false when memory runs out. */
bool bt_chat_add_turn(const bt_chat_layout *layout, const char *role, const char *message,
                      bt_text *text);
bool bt_chat_add_heading(const bt_chat_layout *layout, const char *role, bt_text *text);
bool bt_chat_add_message(const bt_chat_layout *layout, const char *message, size_t length,
                         bt_text *text);

#endif
