/* One row of a data set, as token ids and their loss mask. docs/data.md lists the kinds of row. */
#ifndef BT_DATA_ROW_ENCODER_H
#define BT_DATA_ROW_ENCODER_H

#include "data/fields.h"
#include "data/token_file.h"
#include "tokenizer/ignored_parts.h"
#include "tokenizer/loss_mask.h"

/* Documents' tokens. Start it as {0}, and release it. */
typedef struct {
    bt_token_list ids;
    BT_ARRAY(bt_span) spans;
    BT_ARRAY(int64_t) lines; /* on which each document's row starts */
    bool has_examples;       /* documents with a prompt, which must be kept whole and apart */
} bt_encoded;

void bt_encoded_clear(bt_encoded *encoded); /* keeps its memory */
void bt_encoded_release(bt_encoded *encoded);

/* What all threads share. It must not move once it is open. */
typedef struct {
    const bt_tokenizer *tokenizer;
    const char *columns[BT_FIELD_COUNT];
    bool is_chosen[BT_FIELD_COUNT]; /* by data.fields */
    bool of_prompts;
    bt_chat chat;
    bt_turn_format turns;
    bt_error chat_refusal; /* why chats cannot be read, which matters only if a row is one */
} bt_row_format;

/* Borrows both. The caller closes the format either way. */
bt_status bt_row_format_open(const bt_tokenizer *tokenizer, const bt_fields *fields,
                             bt_row_format *format, bt_error *err);
void bt_row_format_close(bt_row_format *format); /* accepts {0} */

/* One thread's. Start it with the format, and release it. */
typedef struct {
    const bt_row_format *format;
    bt_encoded out;
    bt_bump_arena arena; /* for the row; the caller resets it */
    bt_loss_mask mask;

    /* Of the last row. */
    unsigned ignored;  /* as from bt_chat_ignored() */
    bt_error *warning; /* its message is set if it is empty */
} bt_row_encoder;

void bt_row_encoder_release(bt_row_encoder *encoder);

/* Appends the row's document, or a preference pair's two. `json` is the row's text. */
bt_status bt_row_encode(bt_row_encoder *encoder, bt_var given, bt_var json, int64_t line,
                        bt_error *err);

#endif
