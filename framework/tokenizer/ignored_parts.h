/* Finds what a chat template has left out of its text, so that no part of a row is dropped in
 * silence. */
#ifndef BT_TOKENIZER_IGNORED_PARTS_H
#define BT_TOKENIZER_IGNORED_PARTS_H

#include "tokenizer/chat.h"

typedef enum {
    BT_IGNORES_TOOLS,
    BT_IGNORES_TOOL_CALLS,
    BT_IGNORES_REASONING,
    BT_IGNORES_CONTENT,
    BT_IGNORED_KINDS
} bt_ignored_kind;

/* A bit for each kind of which the rendered text lacks something that the conversation has. */
unsigned bt_chat_ignored(const bt_conversation *conversation, const bt_text *rendered);

#endif
