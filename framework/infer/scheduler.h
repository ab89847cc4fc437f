/* The serving scheduler: decides which sequences run, and allocates the KV cache's pages and the
 * slots of recurrent states to them. It knows no model, and no clock but its own steps.
 *
 * Every sequence has a deadline: its arrival, plus a multiple of its predicted output length. The
 * earliest one waiting is admitted once the predicted lengths leave room for it, and none passes
 * it. When pages run out anyway, the latest one running is pre-empted, to be recomputed later. A
 * deadline is bounded, so only so many can arrive with an earlier one: nothing starves.
 *
 * With prefix caching, a sequence takes the full pages that any other has computed for the same
 * leading tokens, and begins its prefill after them. */
#ifndef BT_INFER_SCHEDULER_H
#define BT_INFER_SCHEDULER_H

#include "infer/page_pool.h"
#include "infer/predictor.h"
#include "tokenizer/tokenizer.h"

/* Under FCFS the deadline is the arrival, and each sequence is expected to grow by a page. */
typedef enum { BT_POLICY_PREDICTED, BT_POLICY_FCFS } bt_policy;

/* A sequence and its pages of the KV cache. The owner sets the members up to `scores_prompt`,
 * and then appends to `tokens` and advances `cached`. */
typedef struct {
    bt_token_list tokens;
    int32_t prompt_length, max_tokens;
    bool scores_prompt; /* it needs every token's logits, so it skips no prefill */
    int32_t cached;     /* tokens whose keys and values are in its pages */

    bt_token_list pages;
    int32_t slot;     /* below `streams`, and its own while it runs */
    bool sits_out;    /* of this step, in which another computes its next page */
    int32_t indexed;  /* its leading pages that are in the prefix cache */
    int32_t borrowed; /* those of them that count in another running sequence's demand */
    bt_features features;
    int32_t predicted;
    int64_t arrival, number;
} bt_decode_sequence;

typedef BT_ARRAY(bt_decode_sequence *) bt_decode_sequences;

typedef struct {
    bt_policy policy;
    int32_t streams, pages;
    bt_decode_sequences running, waiting; /* the running, in the order of their admission */
    bool caches_prefixes; /* the owner may set it before the first sequence is added */
    bt_page_pool pool;
    bt_token_list free_slots;
    bt_predictor *predictor;
    bool predictor_changed; /* since the waiting sequences' lengths were predicted */
    int64_t steps, arrivals, preemptions;
    int64_t last_mark;     /* on the pool's pages */
    int64_t reused_tokens; /* that the prefix cache has saved from prefill */
} bt_scheduler;

/* The caller releases it either way. */
bt_status bt_scheduler_init(bt_scheduler *s, bt_policy policy, int32_t streams, int32_t pages,
                            bt_error *err);
void bt_scheduler_release(bt_scheduler *s); /* accepts {0} */

/* The sequence is borrowed until it is removed. All but its last token must fit in the KV cache. */
bt_status bt_scheduler_add(bt_scheduler *s, bt_decode_sequence *sequence, bt_error *err);

/* Frees the sequence's pages. The length of one that `finished` trains the predictor. */
void bt_scheduler_remove(bt_scheduler *s, bt_decode_sequence *sequence, bool finished);

/* Begins a step: afterwards each running sequence has a slot, and pages for all its tokens unless
 * it sits out. Its `cached` may have grown. */
void bt_scheduler_plan(bt_scheduler *s);

static inline int32_t bt_decode_sequence_generated(const bt_decode_sequence *sequence)
{
    return (int32_t)sequence->tokens.count - sequence->prompt_length;
}

#endif
