/* The tool calls in a model's reply, in the syntax that its chat template writes them in. */
#ifndef BT_WORKER_SERVE_TOOL_CALLS_H
#define BT_WORKER_SERVE_TOOL_CALLS_H

#include <jansson.h>

#include "base/text.h"
#include "tokenizer/chat.h"

typedef struct bt_tool_syntax bt_tool_syntax;

/* NULL if the template has none that is known. */
const bt_tool_syntax *bt_tool_syntax_of(const bt_chat *chat);

/* How much of an unfinished reply is content whatever follows. `sure` bytes are known to be. */
size_t bt_tool_syntax_content_end(const bt_tool_syntax *syntax, const char *text, size_t length,
                                  size_t sure);

/* Splits a finished reply, from `start` on, into a list of {"name", "arguments"} and its content,
 * which keeps whatever is not a well-formed call. `tools` are the request's, and give the types of
 * arguments that are not written as JSON. NULL when memory runs out. */
json_t *bt_tool_calls_parse(const bt_tool_syntax *syntax, const json_t *tools, const char *text,
                            size_t length, size_t start, bt_text *content);

#endif
