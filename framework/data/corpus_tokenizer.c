#include "data/corpus_tokenizer.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

enum { CODE_POINTS = 0x110000 };

/* Under `bytes`, a corpus's ids are its UTF-8 text. */
static bt_status mark_characters(bt_corpus *corpus, bool *present, bt_text *text, bt_error *err)
{
    while (!bt_corpus_has_ended(corpus)) {
        BT_TRY(err, bt_corpus_read(corpus, err));
        if (!BT_RESERVE(*text, corpus->block.ids.count))
            return BT_OUT_OF_MEMORY(err);
        BT_EACH(id, corpus->block.ids)
            text->items[text->count++] = (char)*id;
        for (size_t at = 0, used; at < text->count; at += BT_MAX(used, 1)) {
            int32_t character;
            if ((used = bt_utf8_next(text->items + at, text->count - at, &character)))
                present[character] = true;
        }
        text->count = 0;
    }
    return BT_OK;
}

static bt_status list_characters(bt_documents documents, bool *present, bt_text *text,
                                 bt_error *err)
{
    for (size_t i = 0; i < documents.count; i++) {
        bt_file_kind kind;
        BT_TRY(err, bt_file_kind_of(documents.paths[i], BT_BARE_UINT16, &kind, err));
        if (kind == BT_FILE_TOKENS)
            continue;
        bt_documents one = documents;
        one.paths += i;
        one.count = 1;
        bt_corpus corpus = bt_corpus_start(one);
        bt_status status = mark_characters(&corpus, present, text, err);
        bt_corpus_close(&corpus);
        BT_TRY(err, status);
    }
    for (int32_t character = 0; character < CODE_POINTS; character++) {
        uint8_t bytes[4];
        if (present[character] &&
            !bt_text_append(text, (char *)bytes, (size_t)utf8proc_encode_char(character, bytes)))
            return BT_OUT_OF_MEMORY(err);
    }
    if (!text->count)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the chars tokenizer takes its characters from text, and the data has none; "
                       "give text files, or change data.tokenizer");
    return BT_OK;
}

bt_status bt_corpus_tokenizer_open(const char *name, bt_documents documents, bt_tokenizer **out,
                                   bt_error *err)
{
    if (strcmp(name, "chars") != 0)
        return bt_tokenizer_open(name, out, err);
    *out = NULL;
    bt_tokenizer *bytes;
    BT_TRY(err, bt_tokenizer_open("bytes", &bytes, err));
    documents.tokenizer = bytes;
    bool *present = calloc(CODE_POINTS, sizeof *present);
    bt_text text = {0};
    bt_status status =
        present ? list_characters(documents, present, &text, err) : BT_OUT_OF_MEMORY(err);
    if (status == BT_OK)
        status = bt_tokenizer_of_characters(text.items, text.count, out, err);
    free(present);
    free(text.items);
    bt_tokenizer_destroy(bytes);
    return status;
}
