/* The KV cache's pages, with reference counts and the index of the prefix cache.
 *
 * A full page is indexed by its tokens and by the prefix before them, and both are compared
 * exactly. It stays indexed after its last holder has left, until it is the least recently used
 * page and another is needed. */
#ifndef BT_INFER_PAGE_POOL_H
#define BT_INFER_PAGE_POOL_H

#include "base/error.h"
#include "kernels/decoding.h"

enum { BT_NO_PAGE = -1 };

/* Names all of a sequence's tokens up to the end of an indexed page. None is used twice, so
 * evicting a page orphans those after it. 0 is the empty prefix. */
typedef uint64_t bt_prefix_id;

typedef struct {
    bt_prefix_id before;
    int32_t tokens[BT_PAGE_TOKENS];
} bt_page_key;

typedef struct {
    bt_page_key key;
    bt_prefix_id prefix; /* that it ends; 0 if it is not indexed */
    int32_t holders;
    int32_t older, newer; /* among the pages that none holds */
    int32_t next_in_bucket;
    int64_t mark; /* for the pool's user */
} bt_page;

typedef struct {
    int32_t count, used;
    bt_page *pages;   /* and one more, which closes the ring of those that none holds */
    int32_t *buckets; /* of the index: as many as pages */
    bt_prefix_id last_prefix;
} bt_page_pool;

/* The caller releases it either way. */
bt_status bt_page_pool_init(bt_page_pool *pool, int32_t count, bt_error *err);
void bt_page_pool_release(bt_page_pool *pool); /* accepts {0} */

/* Holds a page to write to. Not all may be in use. */
int32_t bt_page_pool_take(bt_page_pool *pool);

void bt_page_pool_hold(bt_page_pool *pool, int32_t page);
void bt_page_pool_drop(bt_page_pool *pool, int32_t page);

/* The page with that key, or BT_NO_PAGE. */
int32_t bt_page_pool_find(const bt_page_pool *pool, const bt_page_key *key);

/* Indexes a held page under a key that no other has. From then on, it must not be written to. */
void bt_page_pool_index(bt_page_pool *pool, int32_t page, const bt_page_key *key);

#endif
