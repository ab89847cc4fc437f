/* What the progress records of `bt data tokenize` say of the shards that a job names. */
#ifndef BT_DATA_SHARD_RECORDS_H
#define BT_DATA_SHARD_RECORDS_H

#include "tokenizer/tokenizer.h"

/* A hash of what the ids below `vocab` stand for. Added tokens and the JSON's layout leave it. */
uint64_t bt_vocabulary_hash(const bt_tokenizer *tokenizer, int64_t vocab);

/* Warns of each folder that is half written, or whose tokenizer is not the job's. Where the job's
 * is NULL, the folders are compared with each other. */
void bt_shard_records_check(const char *const *paths, size_t count, const bt_tokenizer *tokenizer);

#endif
