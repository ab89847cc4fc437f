/* FlashAttention's backward pass. A task takes a share of one KV head's queries, and sums their dk
 * and dv in the workspace. */
#include "kernels/cpu/attention.h"

typedef struct {
    query_columns queries, d_out, dq;
    token_rows query_rows, d_out_rows, keys, values;
    score_tile weights, d_scores;
    float logsumexp[QUERIES], deltas[QUERIES];
} buffers;

typedef struct {
    float *dk, *dv;
    int64_t stride;
} key_sums;

/* A query's delta is out . d_out, the mean of its probabilities' gradients, less d_logsumexp. */
static float delta_of(const bt_attention_backward_args *args, int64_t row, reals out, reals d_out)
{
    const float mean = ISA(dot)(out, d_out, args->forward.value_width);
    return args->d_logsumexp ? mean - args->d_logsumexp[row] : mean;
}

static void load_queries(const bt_attention_backward_args *args, const query_block *block,
                         int64_t first_row, buffers *own)
{
    const bt_attention_args *forward = &args->forward;
    const matrix queries = queries_of(block, bt_like_q(forward, forward->q));
    const matrix d_out = queries_of(block, bt_like_out(forward, args->d_out));
    const matrix out = queries_of(block, bt_like_out(forward, forward->out));
    ISA(copy_rows)(&queries, own->query_rows[0], PADDED_WIDTH);
    ISA(copy_rows)(&d_out, own->d_out_rows[0], PADDED_WIDTH);
    load_columns(block, bt_like_q(forward, forward->q), own->queries);
    load_columns(block, bt_like_out(forward, args->d_out), own->d_out);
    for (int64_t i = 0; i < block->count; i++) {
        own->logsumexp[i] = forward->logsumexp[first_row + i];
        own->deltas[i] = delta_of(args, first_row + i, skip(out.start, i * out.stride),
                                  floats(own->d_out_rows[i]));
    }
}

/* Turns the scores into dropped weights, and the weights' gradients into the scores'. */
static void differentiate_softmax(const query_block *block, int64_t key, int64_t count,
                                  buffers *own)
{
    const float scale = block->args->scale, cap = block->args->soft_cap;
    for (int64_t i = 0; i < count; i++) {
        for (int part = 0, lane = 0; part < QUERY_VECTORS; part++, lane += LANES) {
            float *weights = own->weights[i] + lane, *d_scores = own->d_scores[i] + lane;
            const vector scores = scaled(block, get(weights));
            const vector p =
                exponential(masked(block, part, key + i, scores) - get(own->logsumexp + lane));
            const vector slope =
                cap > 0 ? scale * (1 - scores * scores / (cap * cap)) : splat(scale);
            const vector factors = kept(block, part, key + i);
            put(weights, p * factors);
            put(d_scores, p * (get(d_scores) * factors - get(own->deltas + lane)) * slope);
        }
    }
}

static void add_to_keys(const query_block *block, score_tile weights, int64_t count,
                        const float *rows, int64_t width, float *sums, int64_t stride)
{
    /* The last tile adds its spare rows to later keys. */
    memset(weights + count, 0, (bt_round_up(count, TILE_ROWS) - count) * sizeof weights[0]);
    ISA(multiply_tiles)
    ((left_operand){weights[0], QUERIES, 1}, count, rows, PADDED_WIDTH, width, block->count, sums,
     stride, true);
}

static void differentiate_block(const bt_attention_backward_args *args, const query_block *block,
                                key_sums sums, buffers *own)
{
    const bt_attention_args *forward = &args->forward;
    const int64_t width = forward->width, value_width = forward->value_width;
    for (int64_t key = block->first_key; key < block->end_key; key += KEYS) {
        const int64_t count = lesser(KEYS, block->end_key - key), place = key * sums.stride;
        const left_operand keys =
            step_rows(block, bt_like_k(forward, forward->k), key, count, own->keys);
        const left_operand values =
            step_rows(block, bt_like_v(forward, forward->v), key, count, own->values);
        ISA(score_keys)(forward, keys, count, own->queries, own->weights);
        score_step(values, count, value_width, own->d_out, own->d_scores);
        differentiate_softmax(block, key, count, own);
        mix_step(keys, width, own->d_scores, count, own->dq, key > block->first_key);
        add_to_keys(block, own->d_scores, count, own->query_rows[0], width, sums.dk + place,
                    sums.stride);
        add_to_keys(block, own->weights, count, own->d_out_rows[0], value_width, sums.dv + place,
                    sums.stride);
    }
    const matrix dq = queries_of(block, bt_like_q(forward, args->dq));
    ISA(store_columns)(own->dq, own->keys, &dq);
}

static void run_share(const bt_attention_backward_args *args, const bt_cpu_attention_plan *plan,
                      int64_t task, float *workspace, buffers *own)
{
    const bt_attention_args *forward = &args->forward;
    float *dk = memset(workspace + task * 2 * plan->floats, 0, 2 * plan->floats * sizeof(float));
    const int64_t blocks = bt_ceil_div(forward->sequence, QUERIES);
    for (int64_t i = task % plan->shares; i < forward->group * blocks; i += plan->shares) {
        const int64_t head = task / plan->shares * forward->group + i / blocks;
        query_block block;
        ISA(describe_queries)(&block, forward, head, i % blocks * QUERIES);
        load_queries(args, &block, head * forward->sequence + block.first, own);
        differentiate_block(args, &block, (key_sums){dk, dk + plan->floats, plan->stride}, own);
    }
}

/* Adds up the shares of one head's dk, or its dv. */
static void gather(const bt_attention_args *args, const bt_cpu_attention_plan *plan, int64_t head,
                   const float *sums, bt_attention_operand gradient)
{
    const query_block owner = {
        .args = args, .sample = head / args->heads, .head = head % args->heads};
    const matrix to = tokens_of(&owner, gradient, 0, gradient.tokens);
    for (int64_t row = 0; row < to.rows; row++) {
        for (int64_t i = 0; i < to.columns; i += LANES) {
            vector total = {0};
            for (int64_t share = 0; share < plan->shares; share++)
                total += get(sums + share * 2 * plan->floats + row * plan->stride + i);
            store(skip(to.start, row * to.stride), i, to.columns, total);
        }
    }
}

static void finish_head(const bt_attention_backward_args *args, const bt_cpu_attention_plan *plan,
                        int64_t head, const float *workspace)
{
    const float *sums = workspace + head * plan->shares * 2 * plan->floats;
    gather(&args->forward, plan, head, sums, bt_like_k(&args->forward, args->dk));
    gather(&args->forward, plan, head, sums + plan->floats, bt_like_v(&args->forward, args->dv));
}

/* A sink's value is zero, so its gradient is -delta times its probability, over all queries. */
static void differentiate_sink(const bt_attention_backward_args *args, int64_t head)
{
    const bt_attention_args *forward = &args->forward;
    const int64_t heads = forward->heads * forward->group, sequence = forward->sequence;
    double sum = args->d_sinks_addend ? args->d_sinks_addend[head] : 0;
    for (int64_t token = 0; token < forward->batch * sequence; token++) {
        const int64_t row = (token / sequence * heads + head) * sequence + token % sequence;
        const int64_t at = (token * heads + head) * forward->value_width;
        sum -= expf(forward->sinks[head] - forward->logsumexp[row]) *
               delta_of(args, row, reals_at(forward->out, forward->type, at),
                        reals_at(args->d_out, forward->type, at));
    }
    args->d_sinks[head] = (float)sum;
}

bt_fault ISA(attention_backward)(const bt_attention_backward_args *given, const bt_launch *launch)
{
    bt_attention_backward_args resolved = *given;
    const bt_attention_backward_args *args = &resolved;
    const bt_attention_args *forward = &args->forward;
    const bt_fault fault = bt_attention_resolve(&resolved.forward);
    if (fault)
        return fault;
    const bt_cpu_attention_plan plan = bt_cpu_attention_plan_of(forward);
    const int64_t heads = forward->batch * forward->heads;
#pragma omp parallel num_threads(launch->workers)
    {
        buffers *own = memset(thread_scratch(launch), 0, sizeof *own);
#pragma omp for schedule(dynamic)
        for (int64_t task = 0; task < heads * plan.shares; task++) {
            run_share(args, &plan, task, launch->workspace, own);
            if (plan.shares == 1)
                finish_head(args, &plan, task, launch->workspace);
        }
        if (args->d_sinks) {
#pragma omp for nowait
            for (int64_t head = 0; head < forward->heads * forward->group; head++)
                differentiate_sink(args, head);
        }
        if (plan.shares > 1) {
#pragma omp for nowait
            for (int64_t head = 0; head < heads; head++)
                finish_head(args, &plan, head, launch->workspace);
        }
    }
    return NULL;
}
