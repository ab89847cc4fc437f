/* Files of text or of rows (JSON Lines, JSON arrays, Parquet), tokenised a block at a time. */
#ifndef BT_DATA_CORPUS_H
#define BT_DATA_CORPUS_H

#include "base/text.h"
#include "data/formats.h"
#include "data/row_block.h"

/* Everything is borrowed. */
typedef struct {
    const char *const *paths;
    size_t count;
    const bt_tokenizer *tokenizer;
    bool
        ends_texts; /* each file of plain text is a document with its BOS and EOS, as each row is */
    const bt_fields *fields; /* or NULL */
} bt_documents;

/* Each of these takes time that does not grow with the files' size.
 *
 * The identity covers the tokenizer, its template and special tokens, the fields, and the files'
 * content up to 32 MiB in all; above that, their starts, sizes and mtimes. Folders of shards store
 * it, so it must not change. */
bt_status bt_documents_identity(const bt_documents *documents, uint64_t *identity, bt_error *err);

/* A hash of 64 evenly spaced windows of each file. */
bt_status bt_documents_sample(const bt_documents *documents, uint64_t *hash, bt_error *err);

/* Differs whenever the ids might, and for large files also when they were only copied. */
bt_status bt_documents_cache_key(const bt_documents *documents, uint64_t *key, bt_error *err);

/* Blocks depend on the files and the tokenizer alone, so a place means the same to a later run. */
typedef struct {
    size_t file;
    int64_t block;
} bt_corpus_place;

typedef struct {
    bt_documents documents;
    bt_corpus_place place; /* of the next block; set it before the first read to start there */
    size_t rows_max;  /* if it is set, a block has only its first so many rows, or about as many
                         lines */
    bt_encoded block; /* the last one read */
    bt_file_kind kind;
    bt_text_reader reader;
    bt_text text; /* read, and not yet encoded */
    bt_row_splitter splitter;
    bt_row_format *format;
    bt_row_notes notes;
    size_t files_counted;
    double bytes, bytes_done, next_progress; /* `bytes_done` is of the files counted */
} bt_corpus;

bt_corpus bt_corpus_start(bt_documents documents);
void bt_corpus_close(bt_corpus *corpus);

bool bt_corpus_has_ended(const bt_corpus *corpus);

/* Reads the first block without tokenising it, which finds what is wrong whatever the tokenizer. */
bt_status bt_corpus_check_syntax(bt_corpus *corpus, bt_error *err);

/* Reads the next block, and shows the progress now and then. */
bt_status bt_corpus_read(bt_corpus *corpus, bt_error *err);

#endif
