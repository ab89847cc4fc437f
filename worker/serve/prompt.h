/* A prompt's tokens, from the JSON of OpenAI's requests. Each appends to an empty list, which then
 * holds a token or more, all within the model's vocabulary. */
#ifndef BT_WORKER_SERVE_PROMPT_H
#define BT_WORKER_SERVE_PROMPT_H

#include <jansson.h>

#include "infer/engine.h"

/* A string, or an array of token ids. */
bt_status bt_prompt_encode(const bt_engine *engine, const json_t *prompt, bt_token_list *tokens,
                           bt_error *err);

/* An array of {"role", "content"}, to which the assistant is to answer. `tools` and `arguments`,
 * which are chat_template_kwargs, may be NULL. */
bt_status bt_prompt_encode_chat(const bt_engine *engine, const json_t *messages,
                                const json_t *tools, const json_t *arguments, bt_token_list *tokens,
                                bt_error *err);

/* Does the model's chat template read tools? */
bool bt_prompt_takes_tools(const bt_engine *engine);

#endif
