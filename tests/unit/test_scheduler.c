/* The scheduler alone: each step adds a token to whatever runs, and time is counted in steps. */
#include <stdlib.h>

#include "infer/scheduler.h"
#include "kernels/decoding.h"
#include "tests/unit/scratch.h"

enum { PAGES = 32, STREAMS = 16, MAX_TOKENS = 400, PROMPT = 20, MOST = 6000 };

typedef struct {
    bt_decode_sequence claim;
    int length;
    int64_t start, end;
} request;

typedef struct {
    bt_scheduler scheduler;
    int count;
    request requests[MOST];
} world;

static bt_error err;

static world *world_create(bt_policy policy)
{
    world *w = calloc(1, sizeof *w);
    assert_int_equal(bt_scheduler_init(&w->scheduler, policy, STREAMS, PAGES, &err), BT_OK);
    return w;
}

static void world_destroy(world *w)
{
    assert_int_equal(w->scheduler.pool.used, 0);
    for (int i = 0; i < w->count; i++)
        free(w->requests[i].claim.tokens.items);
    bt_scheduler_release(&w->scheduler);
    free(w);
}

/* Half of a prompt tells its kind, and half is noise. */
static request *arrive(world *w, int kind, int length)
{
    assert_true(w->count < MOST);
    request *r = &w->requests[w->count++];
    *r = (request){
        {.prompt_length = PROMPT, .max_tokens = MAX_TOKENS}, length, w->scheduler.steps, 0};
    for (int i = 0; i < PROMPT; i++) {
        int32_t noise = (int32_t)(bt_random_key((uint64_t)w->count, (uint64_t)i) % 1000);
        assert_true(BT_PUSH(r->claim.tokens, i < PROMPT / 2 ? 100 * kind + i : noise));
    }
    assert_int_equal(bt_scheduler_add(&w->scheduler, &r->claim, &err), BT_OK);
    return r;
}

static void step(world *w)
{
    bt_scheduler *s = &w->scheduler;
    bt_scheduler_plan(s);
    assert_in_range(s->running.count, 1, STREAMS);
    int holders[PAGES] = {0};
    for (int page = 0; page < PAGES; page++)
        holders[page] = s->pool.pages[page].holders == 0;
    for (size_t i = s->running.count; i-- > 0;) {
        request *r = (request *)s->running.items[i];
        assert_int_equal(r->claim.pages.count,
                         bt_ceil_div((int64_t)r->claim.tokens.count, BT_PAGE_TOKENS));
        BT_EACH(page, r->claim.pages)
            holders[*page]++;
        assert_true(BT_PUSH(r->claim.tokens, 0));
        if (bt_decode_sequence_generated(&r->claim) == r->length) {
            r->end = s->steps;
            bt_scheduler_remove(s, &r->claim, true);
        }
    }
    for (int page = 0; page < PAGES; page++)
        assert_int_equal(holders[page], 1);
}

static void drain(world *w)
{
    while (w->scheduler.running.count + w->scheduler.waiting.count > 0)
        step(w);
}

static double mean_steps_of_bursts(bt_policy policy)
{
    static const int means[] = {6, 6, 24, 24, 150};
    world *w = world_create(policy);
    for (uint64_t i = 1; i <= 400; i++) {
        int mean = means[bt_random_key(7, i) % BT_COUNT(means)];
        arrive(w, mean, mean / 2 + (int)(bt_random_key(8, i) % (uint64_t)mean));
        if (i % 100 == 0)
            drain(w);
    }
    double total = 0;
    for (int i = 0; i < w->count; i++)
        total += (double)(w->requests[i].end - w->requests[i].start) / w->count;
    assert_true(w->scheduler.preemptions > 0);
    world_destroy(w);
    return total;
}

static void learned_lengths_shorten_the_mean_wait(void **state)
{
    (void)state;
    assert_true(mean_steps_of_bursts(BT_POLICY_PREDICTED) <
                0.75 * mean_steps_of_bursts(BT_POLICY_FCFS));
}

/* Whether it is known to be long, or passes for a short one and is pre-empted. */
static void a_long_request_finishes_under_a_flood_of_short_ones(void **state)
{
    (void)state;
    for (int kind = 0; kind < 2; kind++) {
        world *w = world_create(BT_POLICY_PREDICTED);
        for (int i = 0; i < 20; i++)
            arrive(w, i % 2, i % 2 ? MAX_TOKENS : 40);
        drain(w);
        const request *victim = arrive(w, kind, MAX_TOKENS);
        while (!victim->end) {
            while (w->scheduler.waiting.count < 20)
                arrive(w, 0, 40);
            step(w);
        }
        assert_true(w->count > 100);
        drain(w);
        world_destroy(w);
    }
}

/* Stands for the KV cache: each entry is a hash of all the tokens up to its own. */
typedef struct {
    uint64_t entries[PAGES][BT_PAGE_TOKENS];
    int64_t computed;
} kv_cache;

/* Computes up to `budget` more entries, and checks those that the sequence reads. */
static void prefill(kv_cache *cache, const bt_scheduler *s, bt_decode_sequence *sequence,
                    int budget)
{
    const int32_t end = BT_MIN(sequence->cached + budget, (int32_t)sequence->tokens.count);
    assert_true(sequence->cached < end);
    uint64_t hash = 1;
    for (int32_t i = 0; i < end; i++) {
        const int32_t page = sequence->pages.items[i / BT_PAGE_TOKENS];
        hash = bt_random_key(hash, (uint64_t)sequence->tokens.items[i]);
        if (i >= sequence->cached) {
            assert_true(s->pool.pages[page].holders == 1 && !s->pool.pages[page].prefix);
            cache->entries[page][i % BT_PAGE_TOKENS] = hash;
            cache->computed++;
        }
        assert_int_equal(cache->entries[page][i % BT_PAGE_TOKENS], hash);
    }
    sequence->cached = end;
}

static void step_with_cache(world *w, kv_cache *cache, uint64_t key)
{
    bt_scheduler *s = &w->scheduler;
    bt_scheduler_plan(s);
    assert_false(s->running.items[0]->sits_out);
    for (size_t i = s->running.count; i-- > 0;) {
        request *r = (request *)s->running.items[i];
        const uint64_t random = bt_random_key(key, i);
        if (!r->claim.sits_out)
            prefill(cache, s, &r->claim, 1 + (int)(random % 60));
        if (r->claim.cached == (int32_t)r->claim.tokens.count)
            assert_true(BT_PUSH(r->claim.tokens, (int32_t)(random % 50 == 0)));
        if (bt_decode_sequence_generated(&r->claim) == r->length)
            bt_scheduler_remove(s, &r->claim, true);
    }
}

/* The prompt is zeros, but for a 1 at `mark`. So many pages are alike, after different prefixes. */
static request *arrive_marked(world *w, int prompt, int mark, int length)
{
    request *r = &w->requests[w->count++];
    *r = (request){{.prompt_length = prompt, .max_tokens = length}, length, 0, 0};
    for (int i = 0; i < prompt; i++)
        assert_true(BT_PUSH(r->claim.tokens, i == mark));
    assert_int_equal(bt_scheduler_add(&w->scheduler, &r->claim, &err), BT_OK);
    return r;
}

static void a_common_prefix_is_computed_and_held_once(void **state)
{
    (void)state;
    enum { PREFIX = 16 * BT_PAGE_TOKENS, SAMPLES = 8, OUTPUT = 14 };
    world *w = world_create(BT_POLICY_FCFS);
    w->scheduler.caches_prefixes = true;
    kv_cache cache = {0};
    for (int i = 0; i < SAMPLES; i++)
        arrive_marked(w, PREFIX + 1, -1, OUTPUT);
    size_t most_running = 0;
    while (w->scheduler.running.count + w->scheduler.waiting.count > 0) {
        step_with_cache(w, &cache, (uint64_t)w->scheduler.steps);
        most_running = BT_MAX(most_running, w->scheduler.running.count);
    }
    assert_int_equal(cache.computed, PREFIX + SAMPLES * OUTPUT);
    assert_int_equal(w->scheduler.reused_tokens, (SAMPLES - 1) * PREFIX);
    assert_int_equal(most_running, SAMPLES);
    world_destroy(w);
}

static void shared_pages_hold_what_each_sequence_would_have_computed(void **state)
{
    (void)state;
    for (bt_policy policy = BT_POLICY_PREDICTED; policy <= BT_POLICY_FCFS; policy++) {
        world *w = world_create(policy);
        bt_scheduler *s = &w->scheduler;
        s->caches_prefixes = true;
        kv_cache cache = {0};
        for (uint64_t i = 0; w->count < 1500 || s->running.count + s->waiting.count > 0; i++) {
            const uint64_t random = bt_random_key(9, i);
            if (w->count < 1500 && s->waiting.count < 4)
                arrive_marked(w, 1 + (int)(random % 200), (int)(random / 200 % 8) * 23,
                              1 + (int)(random / 1600 % 70))
                    ->claim.scores_prompt = i % 7 == 0;
            step_with_cache(w, &cache, random);
            if (i % 29 == 0 && s->running.count > 0)
                bt_scheduler_remove(s, s->running.items[random % s->running.count], false);
        }
        assert_true(s->preemptions > 0 && s->reused_tokens > cache.computed / 4);
        world_destroy(w);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_common_prefix_is_computed_and_held_once),
        cmocka_unit_test(shared_pages_hold_what_each_sequence_would_have_computed),
        cmocka_unit_test(learned_lengths_shorten_the_mean_wait),
        cmocka_unit_test(a_long_request_finishes_under_a_flood_of_short_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
