/* The loss mask of a chat: which bytes of the rendered text are the assistant's.
 *
 * A template's {% generation %} blocks say so where it has them. Otherwise a turn begins where the
 * generation prompt would end, and runs through its end-of-turn token. Rendering ever longer
 * prefixes of the chat would not find those places, since templates rewrite earlier turns (Qwen3
 * drops their reasoning). So the whole chat is rendered once more with a private-use character
 * around each other message's content, which anchors the turns between them in the final text. */
#ifndef BT_TOKENIZER_LOSS_MASK_H
#define BT_TOKENIZER_LOSS_MASK_H

#include "tokenizer/chat.h"

enum { BT_TURN_ENDS_MAX = 32 };

/* What probing a template has shown. It lives in the chat's arena. */
typedef struct {
    const bt_chat *chat;
    bt_var header;            /* with which every turn of the assistant begins */
    bt_var generation_prompt; /* which begins with the header, and may go on, as with <think> */
    bt_var turn_ends[BT_TURN_ENDS_MAX]; /* the stop tokens, and the tokens that end the probes'
                                           turns */
    size_t turn_end_count;
} bt_turn_format;

void bt_turn_format_probe(bt_chat *chat, bt_turn_format *format);

/* One thread's. Start it as {0}, and release it. */
typedef struct {
    bt_jinja_output rendered; /* the caller renders the conversation into this */
    bt_jinja_output other;
    bt_text_ranges unmasked; /* the result */
} bt_loss_mask;

void bt_loss_mask_release(bt_loss_mask *mask);

/* `trained` has a flag for each message, which only an assistant's may have set. */
bt_status bt_loss_mask_find(const bt_turn_format *format, const bt_conversation *conversation,
                            const bool *trained, bt_bump_arena *arena, bt_loss_mask *mask,
                            bt_error *err);

#endif
