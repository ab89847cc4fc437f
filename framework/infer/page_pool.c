#include "infer/page_pool.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static void link_after(bt_page_pool *pool, int32_t page, int32_t older)
{
    bt_page *pages = pool->pages;
    pages[page].older = older;
    pages[page].newer = pages[older].newer;
    pages[pages[older].newer].older = page;
    pages[older].newer = page;
}

bt_status bt_page_pool_init(bt_page_pool *pool, int32_t count, bt_error *err)
{
    *pool = (bt_page_pool){count, .pages = calloc((size_t)count + 1, sizeof *pool->pages),
                           .buckets = calloc((size_t)count, sizeof *pool->buckets)};
    if (!pool->pages || !pool->buckets)
        return BT_OUT_OF_MEMORY(err);
    pool->pages[count].older = pool->pages[count].newer = count;
    for (int32_t page = count; page-- > 0;) {
        pool->buckets[page] = BT_NO_PAGE;
        link_after(pool, page, count);
    }
    return BT_OK;
}

void bt_page_pool_release(bt_page_pool *pool)
{
    free(pool->pages);
    free(pool->buckets);
}

/* The link that leads to the key's page, or the one that ends its bucket. */
static int32_t *link_to(const bt_page_pool *pool, const bt_page_key *key)
{
    int32_t *link = &pool->buckets[XXH3_64bits(key, sizeof *key) % (uint64_t)pool->count];
    while (*link != BT_NO_PAGE && memcmp(&pool->pages[*link].key, key, sizeof *key) != 0)
        link = &pool->pages[*link].next_in_bucket;
    return link;
}

int32_t bt_page_pool_find(const bt_page_pool *pool, const bt_page_key *key)
{
    return *link_to(pool, key);
}

void bt_page_pool_index(bt_page_pool *pool, int32_t page, const bt_page_key *key)
{
    *link_to(pool, key) = page;
    pool->pages[page].key = *key;
    pool->pages[page].prefix = ++pool->last_prefix;
    pool->pages[page].next_in_bucket = BT_NO_PAGE;
}

void bt_page_pool_hold(bt_page_pool *pool, int32_t page)
{
    bt_page *held = &pool->pages[page];
    if (held->holders++ > 0)
        return;
    pool->pages[held->older].newer = held->newer;
    pool->pages[held->newer].older = held->older;
    pool->used++;
}

/* A page that is not indexed goes first in line, so that indexed ones last as long as they can. */
void bt_page_pool_drop(bt_page_pool *pool, int32_t page)
{
    if (--pool->pages[page].holders > 0)
        return;
    link_after(pool, page, pool->pages[page].prefix ? pool->pages[pool->count].older : pool->count);
    pool->used--;
}

int32_t bt_page_pool_take(bt_page_pool *pool)
{
    const int32_t page = pool->pages[pool->count].newer;
    bt_page *taken = &pool->pages[page];
    if (taken->prefix)
        *link_to(pool, &taken->key) = taken->next_in_bucket;
    taken->prefix = 0;
    bt_page_pool_hold(pool, page);
    return page;
}
