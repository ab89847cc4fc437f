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
    assert_int_equal(w->scheduler.free_pages.count, PAGES);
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
    BT_EACH(page, s->free_pages)
        holders[*page]++;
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(learned_lengths_shorten_the_mean_wait),
        cmocka_unit_test(a_long_request_finishes_under_a_flood_of_short_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
