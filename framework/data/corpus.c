#include "data/corpus.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/units.h"
#include "data/parquet.h"

enum {
    HASHED_BYTES_MAX = 32 << 20,
    OPENING_BYTES = 4096,
    SAMPLED_WINDOWS = 64,
    CUT_SEARCH_BYTES = 64 << 10,
    LINE_BYTES = 100,
};

static double size_of(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 ? (double)info.st_size : 0;
}

static double total_size(const bt_documents *documents)
{
    double bytes = 0;
    for (size_t i = 0; i < documents->count; i++)
        bytes += size_of(documents->paths[i]);
    return bytes;
}

/* A file that is not hashed whole is known by its start, its size and its time of change. */
static bt_status hash_file(const char *path, bool whole, uint64_t *hash, bt_error *err)
{
    bt_file_kind kind;
    BT_TRY(err, bt_file_kind_of(path, BT_BARE_UNKNOWN, &kind, err));
    struct stat info = {0};
    if (!whole && stat(path, &info) != 0)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", path);
    const int64_t facts[] = {kind, info.st_size, info.st_mtim.tv_sec, info.st_mtim.tv_nsec};
    *hash = XXH3_64bits_withSeed(facts, sizeof facts, *hash);
    bt_mapping file;
    BT_TRY(err, bt_file_map(path, &file, err));
    *hash = XXH3_64bits_withSeed(file.bytes, whole ? file.size : BT_MIN(file.size, OPENING_BYTES),
                                 *hash);
    bt_file_unmap(&file);
    return BT_OK;
}

bt_status bt_documents_identity(const bt_documents *documents, uint64_t *identity, bt_error *err)
{
    BT_TRY(err, bt_tokenizer_check(documents->tokenizer, err));
    bool whole = total_size(documents) <= HASHED_BYTES_MAX;
    *identity = bt_tokenizer_identity(documents->tokenizer) + documents->ends_texts +
                bt_chat_identity(documents->tokenizer) + bt_fields_identity(documents->fields);
    for (size_t i = 0; i < documents->count; i++)
        BT_TRY(err, hash_file(documents->paths[i], whole, identity, err));
    return BT_OK;
}

bt_status bt_documents_sample(const bt_documents *documents, uint64_t *hash, bt_error *err)
{
    *hash = 0;
    for (size_t i = 0; i < documents->count; i++) {
        bt_mapping file;
        BT_TRY(err, bt_file_map(documents->paths[i], &file, err));
        size_t window = BT_MIN(file.size, OPENING_BYTES);
        for (size_t j = 0; j < SAMPLED_WINDOWS && window; j++)
            *hash = XXH3_64bits_withSeed(
                file.bytes + (file.size - window) * j / (SAMPLED_WINDOWS - 1), window, *hash);
        bt_file_unmap(&file);
    }
    return BT_OK;
}

/* cp, rsync and tar can set a file's mtime. Nothing sets its ctime, and every write changes that.
 * The device's number is left out, as each NFS client has its own. */
bt_status bt_documents_cache_key(const bt_documents *documents, uint64_t *key, bt_error *err)
{
    BT_TRY(err, bt_documents_identity(documents, key, err));
    *key += bt_chat_cache_key(documents->tokenizer);
    if (total_size(documents) <= HASHED_BYTES_MAX)
        return BT_OK;
    uint64_t sample;
    BT_TRY(err, bt_documents_sample(documents, &sample, err));
    *key = XXH3_64bits_withSeed(&sample, sizeof sample, *key);
    for (size_t i = 0; i < documents->count; i++) {
        struct stat info;
        if (stat(documents->paths[i], &info) != 0)
            return BT_FAIL_ERRNO(err, "cannot read %s: %m", documents->paths[i]);
        const int64_t stamp[] = {(int64_t)info.st_ino, info.st_ctim.tv_sec, info.st_ctim.tv_nsec};
        *key = XXH3_64bits_withSeed(stamp, sizeof stamp, *key);
    }
    return BT_OK;
}

static double progress_seconds(void)
{
    return isatty(STDERR_FILENO) ? 0.5 : 10;
}

bt_corpus bt_corpus_start(bt_documents documents)
{
    return (bt_corpus){documents, .bytes = total_size(&documents),
                       .next_progress = bt_clock_seconds() + progress_seconds()};
}

void bt_corpus_close(bt_corpus *corpus)
{
    bt_text_close(&corpus->reader);
    free(corpus->text.items);
    bt_encoded_release(&corpus->block);
    bt_row_splitter_release(&corpus->splitter);
    if (corpus->format)
        bt_row_format_close(corpus->format);
    free(corpus->format);
}

bool bt_corpus_has_ended(const bt_corpus *corpus)
{
    return corpus->place.file >= corpus->documents.count;
}

static void show_progress(bt_corpus *corpus)
{
    bt_activity_note("tokenising");
    if (bt_clock_seconds() < corpus->next_progress)
        return;
    corpus->next_progress = bt_clock_seconds() + progress_seconds();
    while (corpus->files_counted < corpus->place.file)
        corpus->bytes_done += size_of(corpus->documents.paths[corpus->files_counted++]);
    double done = corpus->bytes_done + (double)bt_stream_consumed(corpus->reader.stream);
    bt_log_progress(done / BT_MAX(corpus->bytes, 1), "tokenising: %s of %s",
                    bt_bytes_text(done).text, bt_bytes_text(corpus->bytes).text);
}

/* How much of the text the rest of the file cannot affect; 0 if that is not known of any. */
static bt_status find_cut(bt_corpus *corpus, size_t *cut, bt_error *err)
{
    size_t length = corpus->text.count;
    if (corpus->kind != BT_FILE_TEXT) {
        if (bt_row_splitter_scan(&corpus->splitter, &corpus->text, corpus->reader.ended, err) !=
            BT_OK)
            return BT_FAIL(err, err->status, "%s:%s", corpus->reader.path, err->message);
        *cut = corpus->splitter.done;
    } else if (corpus->reader.ended) {
        *cut = length;
    } else {
        *cut = bt_tokenizer_next_cut(corpus->documents.tokenizer, corpus->text.items, length,
                                     length - BT_MIN(length, CUT_SEARCH_BYTES));
        *cut = *cut < length ? *cut : 0;
    }
    return BT_OK;
}

static bt_status read_text(bt_corpus *corpus, size_t *cut, bt_error *err)
{
    bt_text_reader *reader = &corpus->reader;
    for (*cut = 0; !*cut && !reader->ended;) {
        BT_TRY(err, bt_text_read(reader, &corpus->text, err));
        BT_TRY(err, find_cut(corpus, cut, err));
        show_progress(corpus);
        /* A glance at plain text needs no safe cut. */
        if (corpus->rows_max && corpus->kind == BT_FILE_TEXT)
            *cut = bt_utf8_valid_length(corpus->text.items,
                                        BT_MIN(corpus->text.count, corpus->rows_max * LINE_BYTES));
    }
    return BT_OK;
}

static void drop_text(bt_corpus *corpus, size_t count)
{
    bt_text *text = &corpus->text;
    text->count -= count;
    memmove(text->items, text->items + count, text->count);
    bt_row_splitter_take(&corpus->splitter);
}

/* Compressed files cannot be entered in the middle, so the blocks before the place are read again.
 */
static bt_status open_file(bt_corpus *corpus, bt_error *err)
{
    const char *path = corpus->documents.paths[corpus->place.file];
    BT_TRY(err, bt_file_kind_of(path, BT_BARE_UNKNOWN, &corpus->kind, err));
    if (corpus->kind == BT_FILE_TOKENS)
        return BT_FAIL(err, BT_BAD_INPUT, "%s holds token ids already; train on it as it is", path);
    corpus->text.count = 0;
    bt_row_splitter_release(&corpus->splitter);
    BT_TRY(err, corpus->kind == BT_FILE_PARQUET
                    ? bt_parquet_open(path, corpus->documents.fields, &corpus->reader, err)
                    : bt_text_open(path, &corpus->reader, err));
    for (int64_t block = 0; block < corpus->place.block && !corpus->reader.ended; block++) {
        size_t cut;
        BT_TRY(err, read_text(corpus, &cut, err));
        drop_text(corpus, cut);
    }
    return BT_OK;
}

bt_status bt_corpus_check_syntax(bt_corpus *corpus, bt_error *err)
{
    BT_TRY(err, open_file(corpus, err));
    return read_text(corpus, &(size_t){0}, err);
}

static bt_status encode_plain_text(bt_corpus *corpus, size_t length, bt_error *err)
{
    const bt_documents *documents = &corpus->documents;
    bt_encoded *block = &corpus->block;
    bool has_bos =
        documents->ends_texts && bt_tokenizer_special(documents->tokenizer)->prefixes_documents;
    if ((corpus->place.block ? bt_tokenizer_encode_more
         : has_bos           ? bt_tokenizer_encode_with_bos
                   : bt_tokenizer_encode)(documents->tokenizer, corpus->text.items, length,
                                          &block->ids, err) != BT_OK)
        return bt_error_prefix(err, "%s", corpus->reader.path);
    int32_t eos = bt_tokenizer_eos(documents->tokenizer);
    if (corpus->reader.ended && documents->ends_texts && eos >= 0 && !BT_PUSH(block->ids, eos))
        return BT_OUT_OF_MEMORY(err);
    bt_span whole = {0, BT_SPAN_UNMASKED | (corpus->place.block ? 0 : BT_SPAN_BEGINS_DOCUMENT)};
    return !block->ids.count || BT_PUSH(block->spans, whole) ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status encode_rows(bt_corpus *corpus, bt_error *err)
{
    if (!corpus->format) {
        if (!(corpus->format = malloc(sizeof *corpus->format)))
            return BT_OUT_OF_MEMORY(err);
        BT_TRY(err, bt_row_format_open(corpus->documents.tokenizer, corpus->documents.fields,
                                       corpus->format, err));
    }
    size_t count = corpus->splitter.rows.count;
    bt_row_block rows = {corpus->reader.path, corpus->text.items, corpus->splitter.rows.items,
                         corpus->rows_max ? BT_MIN(count, corpus->rows_max) : count,
                         .drops_nulls = corpus->kind == BT_FILE_PARQUET};
    return bt_row_block_encode(corpus->format, rows, &corpus->block, &corpus->notes, err);
}

bt_status bt_corpus_read(bt_corpus *corpus, bt_error *err)
{
    bt_encoded_clear(&corpus->block);
    if (!corpus->reader.stream)
        BT_TRY(err, open_file(corpus, err));
    size_t cut;
    BT_TRY(err, read_text(corpus, &cut, err));
    if (corpus->reader.ended && !corpus->place.block && !cut)
        bt_log(BT_LOG_WARNING, "%s is empty", corpus->reader.path);
    BT_TRY(err, corpus->kind == BT_FILE_TEXT ? encode_plain_text(corpus, cut, err)
                                             : encode_rows(corpus, err));
    drop_text(corpus, cut);
    corpus->place.block++;
    if (corpus->reader.ended) {
        corpus->place = (bt_corpus_place){.file = corpus->place.file + 1};
        bt_text_close(&corpus->reader);
    }
    if (bt_corpus_has_ended(corpus))
        bt_row_notes_report(&corpus->notes);
    return BT_OK;
}
