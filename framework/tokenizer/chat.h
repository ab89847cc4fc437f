/* Chat templates: the model's own Jinja template, or one of two built-in layouts, run as
 * transformers' apply_chat_template runs it. */
#ifndef BT_TOKENIZER_CHAT_H
#define BT_TOKENIZER_CHAT_H

#include "tokenizer/jinja/jinja.h"
#include "tokenizer/tokenizer.h"

typedef struct {
    const bt_tokenizer *tokenizer;
    bt_jinja *template, *tool_template; /* the second is NULL unless the model has one for tools */
    bt_var source;
    bool is_built_in;
    bool reads_parts; /* it takes a list of parts as a message's content */
    bt_var variables; /* the special tokens and chat_template_kwargs */
    struct tm now;
    bt_bump_arena arena;
} bt_chat;

typedef struct {
    bt_var messages;  /* a list, each from bt_message_read() */
    bt_var tools;     /* a list, or not given */
    bt_var arguments; /* a dict of further variables, or not given */
    bool is_probe;    /* made up, to find out what the template does */
} bt_conversation;

/* Borrows the tokenizer. Fails if it has no template and no built-in layout fits. Templates see the
 * date on which the tokenizer was configured. The caller closes the chat either way. Threads may
 * share it. */
bt_status bt_chat_open(const bt_tokenizer *tokenizer, bt_chat *chat, bt_error *err);
void bt_chat_close(bt_chat *chat); /* accepts {0} */

/* Does the source of a template of the model have this word? */
bool bt_chat_mentions(const bt_chat *chat, const char *word);

bt_status bt_chat_render(const bt_chat *chat, const bt_conversation *conversation,
                         bool add_generation_prompt, bt_bump_arena *arena, bt_jinja_output *output,
                         bt_error *err);

/* The same, but where the template fails it tries again with the messages as templates expect them,
 * and changes the conversation: tool arguments that are JSON strings are parsed, and missing
 * content is "". */
bt_status bt_chat_render_adapting(const bt_chat *chat, bt_conversation *conversation,
                                  bool add_generation_prompt, bt_bump_arena *arena,
                                  bt_jinja_output *output, bt_error *err);

/* Covers the special tokens, the template and its arguments. It is 0 where those make no difference
 * from the first release's tokens, whose folders of shards store a hash without it. */
uint64_t bt_chat_identity(const bt_tokenizer *tokenizer);

/* Covers also what the identity leaves out: the date, if the template reads it. */
uint64_t bt_chat_cache_key(const bt_tokenizer *tokenizer);

#endif
