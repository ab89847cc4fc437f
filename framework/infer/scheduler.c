#include "infer/scheduler.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* For each token predicted, later arrivals may go first for this many steps. */
enum { PATIENCE = 16 };

bt_status bt_scheduler_init(bt_scheduler *s, bt_policy policy, int32_t streams, int32_t pages,
                            bt_error *err)
{
    *s = (bt_scheduler){policy, streams, pages, .predictor = calloc(1, sizeof *s->predictor)};
    if (!s->predictor || !BT_RESERVE(s->running, (size_t)streams) ||
        !BT_RESERVE(s->free_slots, (size_t)streams))
        return BT_OUT_OF_MEMORY(err);
    while (streams > 0)
        s->free_slots.items[s->free_slots.count++] = --streams;
    return bt_page_pool_init(&s->pool, pages, err);
}

void bt_scheduler_release(bt_scheduler *s)
{
    free(s->running.items);
    free(s->waiting.items);
    bt_page_pool_release(&s->pool);
    free(s->free_slots.items);
    free(s->predictor);
}

static int64_t pages_for(int64_t tokens)
{
    return bt_ceil_div(tokens, BT_PAGE_TOKENS);
}

static void predict(const bt_scheduler *s, bt_decode_sequence *sequence)
{
    double length = bt_predictor_predict(s->predictor, &sequence->features);
    sequence->predicted = (int32_t)fmin(ceil(length), sequence->max_tokens);
}

/* A sequence that has outlived its prediction is expected to grow by a quarter. */
static int64_t expected_length(const bt_scheduler *s, const bt_decode_sequence *sequence)
{
    int64_t generated = bt_decode_sequence_generated(sequence);
    int64_t length = s->policy == BT_POLICY_FCFS
                         ? generated + BT_PAGE_TOKENS
                         : BT_MAX(sequence->predicted, generated + generated / 4 + 1);
    return BT_MIN(length, sequence->max_tokens);
}

static int64_t deadline_of(const bt_scheduler *s, const bt_decode_sequence *sequence)
{
    return sequence->arrival +
           (s->policy == BT_POLICY_FCFS ? 0 : PATIENCE * expected_length(s, sequence));
}

static bool is_earlier(const bt_scheduler *s, const bt_decode_sequence *a,
                       const bt_decode_sequence *b)
{
    int64_t lead = deadline_of(s, b) - deadline_of(s, a);
    return lead != 0 ? lead > 0 : a->number < b->number;
}

static bt_decode_sequence *by_deadline(const bt_scheduler *s, const bt_decode_sequences *list,
                                       bool earliest)
{
    bt_decode_sequence *found = list->items[0];
    BT_EACH(other, *list)
        if (is_earlier(s, *other, found) == earliest)
            found = *other;
    return found;
}

/* Whether it was in the list. */
static bool take_out(bt_decode_sequences *list, const bt_decode_sequence *sequence)
{
    size_t kept = 0;
    BT_EACH(other, *list)
        if (*other != sequence)
            list->items[kept++] = *other;
    bool found = kept < list->count;
    list->count = kept;
    return found;
}

bt_status bt_scheduler_add(bt_scheduler *s, bt_decode_sequence *sequence, bt_error *err)
{
    int64_t pages = pages_for((int64_t)sequence->prompt_length + sequence->max_tokens);
    if (!BT_RESERVE(s->waiting, s->waiting.count + s->running.count + 1) ||
        !BT_RESERVE(sequence->pages, (size_t)pages))
        return BT_OUT_OF_MEMORY(err);
    sequence->features =
        bt_features_of(sequence->tokens.items, sequence->prompt_length, sequence->max_tokens);
    sequence->arrival = s->steps;
    sequence->number = s->arrivals++;
    predict(s, sequence);
    s->waiting.items[s->waiting.count++] = sequence;
    return BT_OK;
}

/* The key of the sequence's first page that is not indexed. False if that page is not full. */
static bool next_key(const bt_scheduler *s, const bt_decode_sequence *sequence, bt_page_key *key)
{
    const int32_t index = sequence->indexed;
    if (!s->caches_prefixes || (size_t)(index + 1) * BT_PAGE_TOKENS > sequence->tokens.count)
        return false;
    key->before = index > 0 ? s->pool.pages[sequence->pages.items[index - 1]].prefix : 0;
    memcpy(key->tokens, sequence->tokens.items + (size_t)index * BT_PAGE_TOKENS,
           sizeof key->tokens);
    return true;
}

/* Whether another's copy of that page would do. The last token must be computed for its logits. */
static bool may_skip_next_page(const bt_decode_sequence *sequence)
{
    return !sequence->scores_prompt &&
           (size_t)(sequence->indexed + 1) * BT_PAGE_TOKENS < sequence->tokens.count;
}

/* Indexes the full pages that the sequence has computed, and with `skips` takes those ahead of it
 * that others have. An indexed page replaces the sequence's own copy. Returns the tokens skipped.
 */
static int32_t share_pages(bt_scheduler *s, bt_decode_sequence *sequence, bool skips)
{
    const int32_t before = sequence->cached;
    bt_token_list *pages = &sequence->pages;
    for (bt_page_key key; next_key(s, sequence, &key); sequence->indexed++) {
        const int32_t end = (sequence->indexed + 1) * BT_PAGE_TOKENS;
        const int32_t known = bt_page_pool_find(&s->pool, &key);
        int32_t *own = &pages->items[sequence->indexed];
        if (end > sequence->cached &&
            (known == BT_NO_PAGE || !skips || !may_skip_next_page(sequence)))
            break;
        if (known == BT_NO_PAGE) {
            bt_page_pool_index(&s->pool, *own, &key);
            continue;
        }
        if ((size_t)sequence->indexed < pages->count)
            bt_page_pool_drop(&s->pool, *own);
        else
            pages->count++;
        bt_page_pool_hold(&s->pool, *own = known);
        sequence->cached = BT_MAX(sequence->cached, end);
    }
    return sequence->cached - before;
}

/* The last page goes first, so that a prefix outlasts its continuations in the cache. */
static void drop_pages(bt_scheduler *s, bt_decode_sequence *sequence)
{
    while (sequence->pages.count > 0)
        bt_page_pool_drop(&s->pool, sequence->pages.items[--sequence->pages.count]);
    sequence->cached = sequence->indexed = 0;
}

static void stop_running(bt_scheduler *s, bt_decode_sequence *sequence)
{
    if (take_out(&s->running, sequence))
        s->free_slots.items[s->free_slots.count++] = sequence->slot;
    share_pages(s, sequence, false);
    drop_pages(s, sequence);
}

void bt_scheduler_remove(bt_scheduler *s, bt_decode_sequence *sequence, bool finished)
{
    stop_running(s, sequence);
    take_out(&s->waiting, sequence);
    free(sequence->pages.items);
    sequence->pages = (bt_token_list){0};
    if (finished)
        bt_predictor_train(s->predictor, &sequence->features,
                           bt_decode_sequence_generated(sequence));
    s->predictor_changed |= finished;
}

/* A page with several holders counts once, in the demand of the last to be admitted. */
static void count_borrowed(bt_scheduler *s)
{
    const int64_t mark = ++s->last_mark;
    for (size_t i = s->running.count; i-- > 0;) {
        bt_decode_sequence *sequence = s->running.items[i];
        sequence->borrowed = 0;
        for (int32_t index = 0; index < sequence->indexed; index++) {
            bt_page *page = &s->pool.pages[sequence->pages.items[index]];
            if (page->holders == 1)
                break;
            sequence->borrowed += page->mark == mark;
            page->mark = mark;
        }
    }
}

/* The pages that the running sequences will hold that many steps from now, if they end as
 * expected. */
static int64_t demand_after(const bt_scheduler *s, int64_t steps)
{
    int64_t pages = 0;
    BT_EACH(each, s->running)
        if (steps == 0 || bt_decode_sequence_generated(*each) + steps < expected_length(s, *each))
            pages += pages_for((int64_t)(*each)->tokens.count + steps) - (*each)->borrowed;
    return pages;
}

/* The demand for pages peaks in some sequence's last step, so only those steps are checked. */
static bool is_expected_to_fit(const bt_scheduler *s)
{
    BT_EACH(each, s->running) {
        int64_t last =
            BT_MAX(expected_length(s, *each) - bt_decode_sequence_generated(*each) - 1, 0);
        if (demand_after(s, last) > s->pages)
            return false;
    }
    return demand_after(s, 0) <= s->pages;
}

static void admit(bt_scheduler *s)
{
    while (s->waiting.count > 0 && s->running.count < (size_t)s->streams) {
        bt_decode_sequence *next = by_deadline(s, &s->waiting, true);
        s->running.items[s->running.count++] = next;
        const int32_t skipped = share_pages(s, next, true);
        next->borrowed = 0;
        if (skipped > 0)
            count_borrowed(s);
        if (!is_expected_to_fit(s)) {
            s->running.count--;
            drop_pages(s, next);
            return;
        }
        s->reused_tokens += skipped;
        take_out(&s->waiting, next);
        next->slot = s->free_slots.items[--s->free_slots.count];
    }
}

/* Whether an earlier running sequence is about to compute that one's next page. So requests that
 * arrive together, such as a prompt's n samples, read their common prefix once. */
static bool awaits_another(const bt_scheduler *s, const bt_decode_sequence *sequence)
{
    bt_page_key key, others;
    if (!may_skip_next_page(sequence) || !next_key(s, sequence, &key))
        return false;
    for (bt_decode_sequence **other = s->running.items; *other != sequence; other++)
        if (next_key(s, *other, &others) && memcmp(&key, &others, sizeof key) == 0)
            return true;
    return false;
}

void bt_scheduler_plan(bt_scheduler *s)
{
    s->steps++;
    if (s->predictor_changed)
        BT_EACH(each, s->waiting)
            predict(s, *each);
    s->predictor_changed = false;
    BT_EACH(each, s->running)
        s->reused_tokens += share_pages(s, *each, true);
    count_borrowed(s);
    while (demand_after(s, 0) > s->pages) {
        bt_decode_sequence *latest = by_deadline(s, &s->running, false);
        stop_running(s, latest);
        s->waiting.items[s->waiting.count++] = latest;
        s->preemptions++;
        count_borrowed(s);
    }
    admit(s);
    BT_EACH(each, s->running) {
        bt_token_list *pages = &(*each)->pages;
        (*each)->sits_out = awaits_another(s, *each);
        while (!(*each)->sits_out &&
               (int64_t)pages->count < pages_for((int64_t)(*each)->tokens.count))
            pages->items[pages->count++] = bt_page_pool_take(&s->pool);
    }
}
