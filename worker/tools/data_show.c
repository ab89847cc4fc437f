#include "worker/tools/data_show.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/printable.h"
#include "infer/detokenizer.h"

enum {
    MASKED_LABEL = -100,
    STREAM_TOKENS = 256 /* shown for each example, of a file that has none */
};

static json_t *describe_span(const bt_tokenizer *tokenizer, const bt_encoded *block, size_t index,
                             json_t *example)
{
    bt_span span = block->spans.items[index];
    size_t end = index + 1 < block->spans.count ? (size_t)block->spans.items[index + 1].start
                                                : block->ids.count;
    bool unmasked = span.marks & BT_SPAN_UNMASKED, ok = true;
    bt_detokenizer text = {0};
    for (size_t at = (size_t)span.start; at < end; at++) {
        int32_t id = block->ids.items[at];
        json_array_append_new(json_object_get(example, "ids"), json_integer(id));
        json_array_append_new(json_object_get(example, "labels"),
                              json_integer(unmasked ? id : MASKED_LABEL));
        ok = ok && bt_detokenizer_add_token(&text, tokenizer, id, &(bt_stops){0});
    }
    json_t *part = ok && bt_detokenizer_end(&text)
                       ? json_pack("{ss% sb}", "text", text.text.count ? text.text.items : "",
                                   text.text.count, "unmasked", unmasked)
                       : NULL;
    free(text.text.items);
    return part;
}

/* A pair's rejected side does not count as an example of its own. */
static bt_status describe_block(const bt_tokenizer *tokenizer, const bt_encoded *block,
                                size_t *left, json_t *shown, bt_error *err)
{
    json_t *example = NULL;
    for (size_t i = 0, document = 0; i < block->spans.count; i++) {
        int64_t marks = block->spans.items[i].marks;
        if (!example || marks & BT_SPAN_BEGINS_DOCUMENT) {
            if (!*left && !(marks & BT_SPAN_REJECTED))
                break;
            *left -= !(marks & BT_SPAN_REJECTED);
            example = json_pack(
                "{so* sb s[] s[] s[]}", "line",
                document < block->lines.count ? json_integer(block->lines.items[document]) : NULL,
                "rejected", (marks & BT_SPAN_REJECTED) != 0, "ids", "labels", "parts");
            json_array_append_new(shown, example);
            document++;
        }
        if (json_array_append_new(json_object_get(example, "parts"),
                                  describe_span(tokenizer, block, i, example)) != 0)
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

static bt_status read_first(const bt_token_file *file, size_t count, bt_encoded *out, bt_error *err)
{
    int64_t end = file->span_count
                      ? file->count
                      : BT_MIN(file->count, (int64_t)BT_MIN(count, INT32_MAX) * STREAM_TOKENS);
    if (!file->span_count && end && !BT_PUSH(out->spans, (bt_span){0, BT_SPAN_UNMASKED}))
        return BT_OUT_OF_MEMORY(err);
    for (int64_t i = 0, before = 0; i < file->span_count; i++) {
        bt_span span = bt_token_file_span(file, i);
        if (span.start < before || span.start > file->count)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "its spans are out of order; tokenise the text again");
        before = span.start;
        if ((span.marks & (BT_SPAN_BEGINS_DOCUMENT | BT_SPAN_REJECTED)) ==
                BT_SPAN_BEGINS_DOCUMENT &&
            !count--) {
            end = span.start;
            break;
        }
        if (!BT_PUSH(out->spans, span))
            return BT_OUT_OF_MEMORY(err);
    }
    if (!BT_RESERVE(out->ids, (size_t)end))
        return BT_OUT_OF_MEMORY(err);
    out->ids.count = (size_t)bt_token_file_read(file, 0, end, INT32_MAX, out->ids.items);
    return out->ids.count == (size_t)end
               ? BT_OK
               : BT_FAIL(err, BT_BAD_INPUT, "it holds a value that is no token id");
}

static bt_status describe_tokens(bt_documents documents, bt_bare_format bare, size_t count,
                                 json_t *shown, bt_error *err)
{
    bt_token_file file;
    BT_TRY(err, bt_token_file_open(*documents.paths, bare, &file, err));
    bt_encoded block = {0};
    bt_status status = read_first(&file, count, &block, err) == BT_OK
                           ? describe_block(documents.tokenizer, &block, &count, shown, err)
                           : bt_error_prefix(err, "%s", *documents.paths);
    bt_encoded_release(&block);
    bt_file_unmap(&file.mapping);
    return status;
}

bt_status bt_examples_describe(bt_documents file, bt_bare_format bare, size_t count,
                               json_t *description, bt_error *err)
{
    json_t *shown = json_array();
    if (json_object_set_new(description, "shown", shown) != 0)
        return BT_OUT_OF_MEMORY(err);
    bt_file_kind kind;
    BT_TRY(err, bt_file_kind_of(*file.paths, bare, &kind, err));
    if (kind == BT_FILE_TOKENS)
        return describe_tokens(file, bare, count, shown, err);
    bt_corpus corpus = bt_corpus_start(file);
    bt_status status = BT_OK;
    for (; status == BT_OK && count && !bt_corpus_has_ended(&corpus);
         count = kind == BT_FILE_TEXT ? 0 : count) {
        corpus.rows_max = BT_MIN(count, INT32_MAX);
        if ((status = bt_corpus_read(&corpus, err)) == BT_OK)
            status = describe_block(file.tokenizer, &corpus.block, &count, shown, err);
    }
    bt_row_notes_report(&corpus.notes);
    bt_corpus_close(&corpus);
    return status;
}

static void print_text(const json_t *string)
{
    const char *text = json_string_value(string);
    for (size_t at = 0, size, length = json_string_length(string); at < length; at += size) {
        int32_t character;
        size = bt_utf8_next(text + at, length - at, &character);
        if (character != '\n' && character != '\t' && bt_is_control_character(character))
            printf("\\u%04x", (unsigned)character);
        else
            fwrite(text + at, 1, size, stdout);
    }
}

void bt_examples_print(const json_t *description)
{
    size_t index, i, number = 0;
    const json_t *example, *item;
    json_array_foreach(json_object_get(description, "shown"), index, example) {
        const json_t *labels = json_object_get(example, "labels"),
                     *line = json_object_get(example, "line");
        bool is_rejected = json_is_true(json_object_get(example, "rejected"));
        size_t unmasked = 0;
        json_array_foreach(labels, i, item)
            unmasked += i > 0 && json_integer_value(item) != MASKED_LABEL;
        printf("\n--- example %zu%s", number += !is_rejected, is_rejected ? ", rejected side" : "");
        if (line)
            printf(", line %lld", json_integer_value(line));
        printf(": %zu tokens, %zu unmasked labels, which are within \u27e6 \u27e7\n",
               json_array_size(labels), unmasked);
        json_array_foreach(json_object_get(example, "parts"), i, item) {
            bool is_unmasked = json_is_true(json_object_get(item, "unmasked"));
            fputs(is_unmasked ? "\u27e6" : "", stdout);
            print_text(json_object_get(item, "text"));
            fputs(is_unmasked ? "\u27e7" : "", stdout);
        }
        putchar('\n');
    }
}
