#include "data/token_writer.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "data/npy.h"

typedef struct {
    bt_new_file ids;
    bt_new_file spans;      /* set aside, until it is known whether any document is an example */
    const char *lines_path; /* or NULL */
    bt_new_file lines;
    int width;
    int64_t id_count, span_count;
    bool has_examples;
} writer;

static bt_status write_block(writer *w, bt_encoded *block, size_t file, bt_error *err)
{
    BT_EACH(line, block->lines)
        *line += (int64_t)file << BT_LINE_BITS;
    if (w->lines_path)
        BT_TRY(err, bt_new_file_append(&w->lines, block->lines.items,
                                       block->lines.count * sizeof(int64_t), err));
    BT_EACH(span, block->spans)
        span->start += w->id_count;
    BT_TRY(err, bt_new_file_append(&w->spans, block->spans.items,
                                   block->spans.count * sizeof(bt_span), err));
    /* Narrowed in place: each id lands at or before where it was. */
    char *bytes = (char *)block->ids.items;
    for (size_t i = 0; w->width == 2 && i < block->ids.count; i++)
        memcpy(bytes + 2 * i, &(uint16_t){(uint16_t)block->ids.items[i]}, 2);
    w->id_count += (int64_t)block->ids.count;
    w->span_count += (int64_t)block->spans.count;
    w->has_examples |= block->has_examples;
    return bt_new_file_append(&w->ids, bytes, block->ids.count * w->width, err);
}

static bt_status append_spans(writer *w, bt_error *err)
{
    char header[BT_NPY_HEADER_BYTES];
    const int64_t first_row[] = {BT_SPANS_VERSION, 0};
    bt_npy_format_header(header, sizeof *first_row, 1 + w->span_count, BT_COUNT(first_row));
    BT_TRY(err, bt_new_file_append(&w->ids, header, sizeof header, err));
    BT_TRY(err, bt_new_file_append(&w->ids, first_row, sizeof first_row, err));
    bt_mapping spans;
    BT_TRY(err, bt_file_map(w->spans.own_path.text, &spans, err));
    bt_status status = bt_new_file_append(&w->ids, spans.bytes, spans.size, err);
    bt_file_unmap(&spans);
    return status;
}

static bt_status write_file(writer *w, bt_corpus *corpus, int64_t enough, const char *path,
                            bt_error *err)
{
    BT_TRY(err, bt_new_file_open(path, &w->ids, err));
    BT_TRY(err, bt_new_file_open(bt_path_format("%s.spans", path).text, &w->spans, err));
    if (w->lines_path)
        BT_TRY(err, bt_new_file_open(w->lines_path, &w->lines, err));
    char header[BT_NPY_HEADER_BYTES] = {0};
    BT_TRY(err, bt_new_file_append(&w->ids, header, sizeof header, err));
    while (w->id_count < enough && !bt_corpus_has_ended(corpus)) {
        size_t file = corpus->place.file;
        BT_TRY(err, bt_corpus_read(corpus, err));
        BT_TRY(err, write_block(w, &corpus->block, file, err));
    }
    if (w->has_examples && w->lines_path)
        BT_TRY(err, bt_new_file_publish(&w->lines, err));
    if (w->has_examples)
        BT_TRY(err, append_spans(w, err));
    bt_npy_format_header(header, w->width, w->id_count, 0);
    if (pwrite(w->ids.descriptor, header, sizeof header, 0) != sizeof header)
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", path);
    return bt_new_file_publish(&w->ids, err);
}

static bt_status write_tokens(bt_corpus *corpus, int64_t enough, const char *path,
                              const char *lines_path, int64_t *tokens, bt_error *err)
{
    writer w = {.lines_path = lines_path,
                .width = bt_tokenizer_vocab(corpus->documents.tokenizer) <= UINT16_MAX + 1 ? 2 : 4};
    bt_status status = write_file(&w, corpus, enough, path, err);
    bt_new_file_close(&w.ids);
    bt_new_file_close(&w.spans);
    bt_new_file_close(&w.lines);
    *tokens += w.id_count;
    return status;
}

bt_status bt_tokens_write(bt_corpus *corpus, int64_t enough, const char *path, int64_t *tokens,
                          bt_error *err)
{
    return write_tokens(corpus, enough, path, NULL, tokens, err);
}

bt_status bt_tokens_write_with_lines(bt_corpus *corpus, const char *path, const char *lines_path,
                                     bt_error *err)
{
    return write_tokens(corpus, INT64_MAX, path, lines_path, &(int64_t){0}, err);
}

bt_status bt_tokens_write_all(bt_documents documents, const char *path, int64_t *tokens,
                              bt_error *err)
{
    bt_corpus corpus = bt_corpus_start(documents);
    bt_status status = bt_tokens_write(&corpus, INT64_MAX, path, tokens, err);
    bt_corpus_close(&corpus);
    return status;
}

static bt_status refuse_to_replace(const char *path, bt_error *err)
{
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s exists, and this release of `bt data tokenize` did not write it; remove it, "
                   "or choose another --output",
                   path);
}

/* A script may repeat a command of the first release, whose files look like NumPy's. */
static bt_status confirm_same_tokens(bt_documents documents, const char *path,
                                     const bt_mapping *old, int64_t *tokens, bool *conflicts,
                                     bt_error *err)
{
    bt_path fresh_path = bt_path_format("%s.%d.compared", path, (int)getpid());
    BT_TRY(err, bt_tokens_write_all(documents, fresh_path.text, tokens, err));
    bt_mapping fresh;
    bt_status status = bt_file_map(fresh_path.text, &fresh, err);
    unlink(fresh_path.text);
    BT_TRY(err, status);
    bool same = fresh.size == old->size &&
                memcmp(fresh.bytes + BT_NPY_HEADER_BYTES, old->bytes + BT_NPY_HEADER_BYTES,
                       fresh.size - BT_NPY_HEADER_BYTES) == 0;
    bt_file_unmap(&fresh);
    *conflicts = !same;
    return same ? BT_OK : refuse_to_replace(path, err);
}

static bool has_unsigned_header(const bt_mapping *file)
{
    static const char start[] = "{'descr': '<u";
    return file->size >= BT_NPY_HEADER_BYTES &&
           memmem(file->bytes, BT_NPY_HEADER_BYTES, start, strlen(start));
}

bt_status bt_tokens_write_for_user(bt_documents documents, const char *path, int64_t *tokens,
                                   bool *conflicts, bt_error *err)
{
    bt_path_kind kind;
    BT_TRY(err, bt_path_probe(path, &kind, err));
    bt_mapping old = {0};
    if (kind != BT_PATH_MISSING)
        BT_TRY(err, bt_file_map(path, &old, err));
    /* An empty file, as from mktemp, has nothing to lose. */
    bt_status status = !old.size || bt_npy_is_own(&old)
                           ? bt_tokens_write_all(documents, path, tokens, err)
                       : has_unsigned_header(&old)
                           ? confirm_same_tokens(documents, path, &old, tokens, conflicts, err)
                           : refuse_to_replace(path, err);
    bt_file_unmap(&old);
    return status;
}
