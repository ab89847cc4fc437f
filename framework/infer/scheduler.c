#include "infer/scheduler.h"

#include <math.h>
#include <stdlib.h>

#include "kernels/decoding.h"

/* For each token predicted, later arrivals may go first for this many steps. */
enum { PATIENCE = 16 };

bt_status bt_scheduler_init(bt_scheduler *s, bt_policy policy, int32_t streams, int32_t pages,
                            bt_error *err)
{
    *s = (bt_scheduler){policy, streams, pages, .predictor = calloc(1, sizeof *s->predictor)};
    if (!s->predictor || !BT_RESERVE(s->free_pages, (size_t)pages) ||
        !BT_RESERVE(s->running, (size_t)streams) || !BT_RESERVE(s->free_slots, (size_t)streams))
        return BT_OUT_OF_MEMORY(err);
    while (pages > 0)
        s->free_pages.items[s->free_pages.count++] = --pages;
    while (streams > 0)
        s->free_slots.items[s->free_slots.count++] = --streams;
    return BT_OK;
}

void bt_scheduler_release(bt_scheduler *s)
{
    free(s->running.items);
    free(s->waiting.items);
    free(s->free_pages.items);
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

static void stop_running(bt_scheduler *s, bt_decode_sequence *sequence)
{
    if (take_out(&s->running, sequence))
        s->free_slots.items[s->free_slots.count++] = sequence->slot;
    while (sequence->pages.count > 0)
        s->free_pages.items[s->free_pages.count++] = sequence->pages.items[--sequence->pages.count];
    sequence->cached = 0;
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

/* The pages that the running sequences will hold that many steps from now, if they end as
 * expected. */
static int64_t demand_after(const bt_scheduler *s, int64_t steps)
{
    int64_t pages = 0;
    BT_EACH(each, s->running)
        if (steps == 0 || bt_decode_sequence_generated(*each) + steps < expected_length(s, *each))
            pages += pages_for((int64_t)(*each)->tokens.count + steps);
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
        if (!is_expected_to_fit(s)) {
            s->running.count--;
            return;
        }
        take_out(&s->waiting, next);
        next->slot = s->free_slots.items[--s->free_slots.count];
    }
}

void bt_scheduler_plan(bt_scheduler *s)
{
    s->steps++;
    if (s->predictor_changed)
        BT_EACH(each, s->waiting)
            predict(s, *each);
    s->predictor_changed = false;
    while (demand_after(s, 0) > s->pages) {
        bt_decode_sequence *latest = by_deadline(s, &s->running, false);
        stop_running(s, latest);
        s->waiting.items[s->waiting.count++] = latest;
        s->preemptions++;
    }
    admit(s);
    BT_EACH(each, s->running) {
        bt_token_list *pages = &(*each)->pages;
        while ((int64_t)pages->count < pages_for((int64_t)(*each)->tokens.count))
            pages->items[pages->count++] = s->free_pages.items[--s->free_pages.count];
    }
}
