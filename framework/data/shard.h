/* A token file, or neighbouring text files tokenised as one, and the samples in a part of it. No
 * sample crosses from one shard to the next. */
#ifndef BT_DATA_SHARD_H
#define BT_DATA_SHARD_H

#include "data/corpus.h"
#include "data/packing.h"
#include "data/sample.h"

typedef struct {
    bt_token_file file;
    char *name;
    int64_t vocab;
    const char *vocab_role;        /* as in bt_dataset_source */
    const char *const *text_paths; /* borrowed, and only while the data set is being opened */
    size_t text_count;
    bt_mapping lines; /* of the examples in those files */

    /* For data/shard_watch.h. */
    char *path; /* of the mapped file; NULL for text, whose ids lie in the cache */
    int64_t hashed_tokens;
    uint64_t hash;
    _Atomic bool was_read; /* since it was last checked */
} bt_shard;

/* Opens the first of the files, with any of its kind that follow a text, and says how many it took.
 * The tokenizer may be NULL. The caller closes the shard, even after a failure. */
bt_status bt_shard_open(bt_documents files, bt_bare_format bare, int64_t vocab, bt_shard *shard,
                        size_t *taken, bt_error *err);
void bt_shard_close(bt_shard *shard);

/* "FILE:LINE" of a document, or its number where that is not known. */
bt_path bt_shard_place_of(const bt_shard *shard, int64_t document);

/* Refuses an id beyond the vocabulary, with its file and position. */
bt_status bt_shard_read(const bt_shard *shard, int64_t first, int64_t count, int32_t *ids,
                        bt_error *err);

/* Each fills `length` places, and pads what the ids leave free. */
bt_status bt_shard_read_run(const bt_shard *shard, int64_t first, int64_t inputs, int64_t length,
                            bt_sequence out, bt_error *err);
bt_status bt_shard_read_row(const bt_shard *shard, const bt_packing *packing, int64_t row,
                            int64_t length, bt_sequence out, bt_error *err);

bt_status bt_shard_read_prompt(const bt_shard *shard, const bt_packing *packing, int64_t row,
                               bt_prompt *out, bt_error *err);

#endif
