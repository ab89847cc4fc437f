/* Text that has been tokenised, kept as .npy files under BT_CACHE for all ranks and later runs. */
#ifndef BT_DATA_TOKEN_CACHE_H
#define BT_DATA_TOKEN_CACHE_H

#include "data/corpus.h"

/* Maps the ids of all the files, one after another. On success the caller unmaps them, and `lines`,
 * which is as bt_tokens_write_with_lines() wrote it, or empty. */
bt_status bt_token_cache_open(const bt_documents *documents, bt_token_file *file, bt_mapping *lines,
                              bt_error *err);

#endif
