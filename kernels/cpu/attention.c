/* FlashAttention's forward pass. */
#include "kernels/cpu/attention.h"

#include <float.h>

void ISA(describe_queries)(query_block *block, const bt_attention_args *args, int64_t head,
                           int64_t first)
{
    *block = (query_block){.args = args,
                           .sample = head / args->group / args->heads,
                           .head = head / args->group % args->heads,
                           .member = head % args->group,
                           .first = first,
                           .count = lesser(QUERIES, args->sequence - first),
                           .first_key = args->key_sequence};
    const int64_t offset = args->query_offset;
    block->end_key = args->causal ? offset + first + block->count : args->key_sequence;
    const uint64_t line = (uint64_t)(block->head * args->group + block->member) << 32;
    for (int64_t i = 0; i < QUERIES; i++) {
        const int64_t query = lesser(first + i, args->sequence - 1); /* spare lanes repeat one */
        const int64_t own = offset + query;
        const int64_t earliest = bt_attention_first_key(args, block->sample, (int32_t)query);
        const uint64_t key = args->dropout.rate > 0
                                 ? bt_dropout_line_key(&args->dropout, block->sample, line | own)
                                 : 0;
        block->first_key = lesser(block->first_key, earliest);
        block->earliest[i / LANES][i % LANES] = (int32_t)earliest;
        block->latest[i / LANES][i % LANES] =
            (int32_t)(args->causal ? own : args->key_sequence - 1);
        block->key_low[i / LANES][i % LANES] = (uint32_t)key;
        block->key_high[i / LANES][i % LANES] = (uint32_t)(key >> 32);
    }
}

void ISA(multiply_tiles)(left_operand a, int64_t rows, const float *b, int64_t b_stride,
                         int64_t columns, int64_t depth, float *c, int64_t c_stride,
                         bool accumulate)
{
    for (int64_t i = 0; i < rows; i += TILE_ROWS, a.data += TILE_ROWS * a.row_step)
        for (int64_t j = 0; j < columns; j += TILE_COLUMNS)
            ISA(multiply_tile)
    (&a, b + j, b_stride, depth, c + i * c_stride + j, c_stride, accumulate);
}

void ISA(score_keys)(const bt_attention_args *args, left_operand keys, int64_t count,
                     query_columns queries, score_tile scores)
{
    enum { HUGE_SCORE = 1024 };
    score_step(keys, count, args->width, queries, scores);
    /* Huge scores come from a part that all keys share, so one key shows them. */
    vector largest = {0};
    for (int lane = 0; lane < QUERIES; lane += LANES)
        largest = maximum(maximum(get(scores[0] + lane), -get(scores[0] + lane)), largest);
    if (args->type != BT_REAL_F32 || !(maximum_of_lanes(largest) * args->scale > HUGE_SCORE))
        return;
    for (int64_t key = 0; key < count; key++) {
        double sums[QUERIES] = {0};
        for (int64_t i = 0; i < args->width; i++)
            for (int query = 0; query < QUERIES; query++)
                sums[query] += (double)keys.data[key * keys.row_step + i] * queries[i][query];
        for (int query = 0; query < QUERIES; query++)
            scores[key][query] = (float)sums[query];
    }
}

void ISA(store_columns)(query_columns from, token_rows spare, const matrix *to)
{
    ISA(copy_transposed)
    (&(matrix){floats(from[0]), QUERIES, to->columns, QUERIES}, spare[0], PADDED_WIDTH);
    for (int64_t row = 0; row < to->rows; row++)
        for (int64_t i = 0; i < to->columns; i += LANES)
            store(skip(to->start, row * to->stride), i, to->columns, get(spare[row] + i));
}

typedef struct {
    query_columns queries, out;
    token_rows tokens;
    score_tile scores;
    float maxima[QUERIES], sums[QUERIES];
} buffers;

static void scale_out(buffers *own, int64_t width, int lane, vector factors)
{
    for (int64_t i = 0; i < width; i++)
        put(own->out[i] + lane, get(own->out[i] + lane) * factors);
}

/* Online softmax: turns a step's scores into weights, and rescales what came before. */
static void advance_softmax(const query_block *block, int part, int64_t key, int64_t count,
                            buffers *own)
{
    const int lane = part * LANES;
    vector largest = get(own->maxima + lane), sums = {0};
    for (int64_t i = 0; i < count; i++) {
        const vector scores =
            masked(block, part, key + i, scaled(block, get(own->scores[i] + lane)));
        put(own->scores[i] + lane, scores);
        largest = maximum(scores, largest);
    }
    for (int64_t i = 0; i < count; i++) {
        const vector weights = exponential(get(own->scores[i] + lane) - largest);
        sums += weights;
        put(own->scores[i] + lane, weights * kept(block, part, key + i));
    }
    const vector shrink = exponential(get(own->maxima + lane) - largest);
    put(own->maxima + lane, largest);
    put(own->sums + lane, get(own->sums + lane) * shrink + sums);
    if (key > block->first_key)
        scale_out(own, block->args->value_width, lane, shrink);
}

/* The sink is one more key, whose value is zero. */
static void add_sink(const query_block *block, int lane, buffers *own)
{
    const bt_attention_args *args = block->args;
    const vector sink = splat(args->sinks[block->head * args->group + block->member]);
    const vector largest = maximum(sink, get(own->maxima + lane));
    const vector shrink = exponential(get(own->maxima + lane) - largest);
    put(own->maxima + lane, largest);
    put(own->sums + lane, get(own->sums + lane) * shrink + exponential(sink - largest));
    scale_out(own, args->value_width, lane, shrink);
}

static void attend(const query_block *block, float *logsumexp, buffers *own)
{
    const bt_attention_args *args = block->args;
    load_columns(block, bt_like_q(args, args->q), own->queries);
    for (int i = 0; i < QUERIES; i++) {
        own->maxima[i] = -FLT_MAX; /* finite, as a query may see no key in its first steps */
        own->sums[i] = 0;
    }
    for (int64_t key = block->first_key; key < block->end_key; key += KEYS) {
        const int64_t count = lesser(KEYS, block->end_key - key);
        const left_operand keys =
            step_rows(block, bt_like_k(args, args->k), key, count, own->tokens);
        ISA(score_keys)(args, keys, count, own->queries, own->scores);
        for (int part = 0; part < QUERY_VECTORS; part++)
            advance_softmax(block, part, key, count, own);
        const left_operand values =
            step_rows(block, bt_like_v(args, args->v), key, count, own->tokens);
        mix_step(values, args->value_width, own->scores, count, own->out, key > block->first_key);
    }
    for (int lane = 0; lane < QUERIES; lane += LANES) {
        if (args->sinks)
            add_sink(block, lane, own);
        const vector sums = get(own->sums + lane);
        const vector logs = choose(sums > 0, logarithm(sums), splat(NAN));
        scale_out(own, args->value_width, lane, 1 / sums);
        store(floats(logsumexp), lane, block->count, get(own->maxima + lane) + logs);
    }
    const matrix out = queries_of(block, bt_like_out(args, args->out));
    ISA(store_columns)(own->out, own->tokens, &out);
}

bt_fault ISA(attention)(const bt_attention_args *given, const bt_launch *launch)
{
    bt_attention_args resolved = *given;
    const bt_attention_args *args = &resolved;
    const bt_fault fault = bt_attention_resolve(&resolved);
    if (fault)
        return fault;
    const int64_t heads = args->batch * args->heads * args->group;
    const int64_t blocks = bt_ceil_div(args->sequence, QUERIES);
#pragma omp parallel num_threads(launch->workers)
    {
        /* Tiles reach into the padding, where stale subnormal numbers would be slow. */
        buffers *own = memset(thread_scratch(launch), 0, sizeof *own);
/* Long runs of tasks keep a head's keys in one core's cache. */
#pragma omp for schedule(guided) nowait
        for (int64_t task = 0; task < heads * blocks; task++) {
            const int64_t head = task / blocks, first = (blocks - 1 - task % blocks) * QUERIES;
            query_block block;
            ISA(describe_queries)(&block, args, head, first);
            attend(&block, args->logsumexp + head * args->sequence + first, own);
        }
    }
    return NULL;
}
