/* Chat messages in the forms that data sets and clients use, turned into the one that templates
 * read. */
#ifndef BT_TOKENIZER_MESSAGES_H
#define BT_TOKENIZER_MESSAGES_H

#include "base/error.h"
#include "base/variant.h"

typedef struct {
    bool keeps_parts; /* several parts of text stay a list; otherwise each gets a line of its own */
    bool takes_sharegpt; /* {"from", "value"} beside {"role", "content"} */
} bt_message_options;

/* Gives a dict with a string "role". As in transformers, null values are dropped, and reasoning is
 * under both "reasoning_content" and "thinking". Parts of the types reasoning and tool_call go to
 * their keys. */
bt_status bt_message_read(bt_var given, bt_message_options options, bt_bump_arena *arena,
                          bt_var *message, bt_error *err);

/* Is it one of the roles that templates know? */
bool bt_role_is_usual(bt_var role);

/* A list of tools, which may be given as a JSON string. */
bt_status bt_tools_read(bt_var given, bt_bump_arena *arena, bt_var *tools, bt_error *err);

/* Parses tool arguments that are JSON strings, and makes missing content "". False when memory runs
 * out. */
bool bt_messages_adapt(bt_bump_arena *arena, bt_var *messages);

#endif
