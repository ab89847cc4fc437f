/* Builds a row's chat from its columns: the messages, and which of them are trained on. */
#ifndef BT_DATA_CHAT_ROWS_H
#define BT_DATA_CHAT_ROWS_H

#include "tokenizer/chat.h"

/* Start it with the first four and `err`. All that it makes lives in the arena. */
typedef struct {
    bt_bump_arena *arena;
    bool keeps_parts, is_legacy;
    bt_error *warning;
    bt_var *messages;
    bool *trained;
    size_t count, capacity;
    bt_error *err;
} bt_chat_row;

/* Sets the warning's message if it is empty. */
void bt_row_warn(bt_error *warning, const char *format, ...) BT_PRINTF(2);

bt_status bt_chat_row_add_messages(bt_chat_row *chat, bt_var messages, bool takes_sharegpt);

/* A string is one turn of `role`. Anything else is a message, or a list of them. */
bt_status bt_chat_row_add(bt_chat_row *chat, bt_var value, const char *role);

/* Adds a system turn unless `system` is empty, or the messages that will follow begin with one. */
bt_status bt_chat_row_add_system(bt_chat_row *chat, bt_var system, bt_var following);

/* Alpaca's earlier [question, answer] pairs, and the user's turn. */
bt_status bt_chat_row_add_instruction(bt_chat_row *chat, bt_var history, bt_var instruction,
                                      bt_var input);

/* Is it a list of messages whose first is the system's or the user's? */
bool bt_chat_row_opens_with_prompt(bt_var messages);

/* `tools` and `arguments` may be JSON strings. */
bt_status bt_chat_row_conversation(const bt_chat_row *chat, bt_var tools, bt_var arguments,
                                   bt_conversation *out);

/* The same, but refuses a chat with nothing to train on. */
bt_status bt_chat_row_finish(const bt_chat_row *chat, bt_var tools, bt_var arguments,
                             bt_conversation *out);

#endif
