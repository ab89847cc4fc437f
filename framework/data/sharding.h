/* Tokenises a large corpus into a folder of shards. Parts of the work may run side by side, and
 * each goes on after its last whole shard. */
#ifndef BT_DATA_SHARDING_H
#define BT_DATA_SHARDING_H

#include "data/corpus.h"

typedef struct {
    bt_documents documents; /* of all parts */
    const char *folder;
    int64_t shard_tokens; /* a shard ends with the first block that reaches this */
    int64_t part, parts;  /* a part, from 1, takes its share of the files */
} bt_sharding;

typedef struct {
    int64_t shards, tokens; /* of this part, earlier runs included */
    bool conflicts;         /* the folder holds other work, which is why it fails */
} bt_sharding_result;

bt_status bt_shards_write(const bt_sharding *job, bt_sharding_result *result, bt_error *err);

#endif
