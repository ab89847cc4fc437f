/* Text that has been tokenised, kept as .npy files under BT_CACHE for all ranks and later runs. */
#ifndef BT_DATA_TOKEN_CACHE_H
#define BT_DATA_TOKEN_CACHE_H

#include "data/token_file.h"
#include "data/tokenizer.h"

typedef struct {
    const char *const *paths;
    size_t count;
    const bt_tokenizer *tokenizer;
    int32_t end_token; /* follows each file, unless it is negative */
} bt_documents;

/* Maps the ids of all the files, one after another. On success the caller unmaps them. */
bt_status bt_token_cache_open(const bt_documents *documents, bt_token_file *file, bt_error *err);

#endif
