/* What FlashAttention's two passes share. A block of queries meets the keys a step at a time.
 * Scores are held key by query, so each query has a lane, and no sum or maximum crosses lanes. */
#ifndef BT_KERNELS_CPU_ATTENTION_H
#define BT_KERNELS_CPU_ATTENTION_H

#include "kernels/attention_operands.h"
#include "kernels/attention_workspace.h"
#include "kernels/cpu/functions.h"
#include "kernels/cpu/tile.h"

enum {
    QUERIES = BT_CPU_ATTENTION_QUERIES,
    KEYS = BT_CPU_ATTENTION_KEYS,
    QUERY_VECTORS = QUERIES / LANES,
    PADDED_WIDTH = BT_MAX_HEAD_DIM + 16, /* a tile may reach past the width */
};

/* Blocks of tokens: a row for each, or a column for each query. */
typedef float token_rows[KEYS][PADDED_WIDTH];
typedef float query_columns[PADDED_WIDTH][QUERIES];
typedef float score_tile[KEYS][QUERIES];

typedef struct {
    const bt_attention_args *args;
    int64_t sample, head, member;
    int64_t first, count;       /* its queries */
    int64_t first_key, end_key; /* the keys that any of them sees */
    integers earliest[QUERY_VECTORS], latest[QUERY_VECTORS];
    words key_low[QUERY_VECTORS], key_high[QUERY_VECTORS]; /* of dropout */
} query_block;

/* `head` counts [batch, heads, group]. */
void ISA(describe_queries)(query_block *block, const bt_attention_args *args, int64_t head,
                           int64_t first);

/* c = or += a b, in whole tiles. */
void ISA(multiply_tiles)(left_operand a, int64_t rows, const float *b, int64_t b_stride,
                         int64_t columns, int64_t depth, float *c, int64_t c_stride,
                         bool accumulate);

/* Rounds each query's column into its row of `to`. */
void ISA(store_columns)(query_columns from, token_rows spare, const matrix *to);

/* Some tokens of the block's KV head. */
static inline matrix tokens_of(const query_block *block, bt_attention_operand x, int64_t first,
                               int64_t count)
{
    const int64_t token = block->sample * x.tokens + first;
    return (matrix){reals_at(x.heads.data, block->args->type,
                             token * x.heads.token_stride + block->head * x.heads.head_stride),
                    x.heads.token_stride, count, x.width};
}

static inline matrix queries_of(const query_block *block, bt_attention_operand x)
{
    matrix rows = tokens_of(block, x, block->first, block->count);
    rows.start = skip(rows.start, block->member * rows.columns);
    return rows;
}

static inline void load_columns(const query_block *block, bt_attention_operand x, query_columns to)
{
    const matrix rows = queries_of(block, x);
    if (block->count < QUERIES)
        memset(to, 0, rows.columns * sizeof to[0]);
    ISA(copy_transposed)(&rows, to[0], QUERIES);
}

/* `count` keys or values as floats. They are read where they lie if whole tiles cover them. */
static inline left_operand step_rows(const query_block *block, bt_attention_operand heads,
                                     int64_t key, int64_t count, token_rows copy)
{
    const matrix x = tokens_of(block, heads, key, count);
    if (x.start.type == BT_REAL_F32 && x.rows % TILE_ROWS == 0 && x.columns % TILE_ROWS == 0)
        return (left_operand){(const float *)x.start.data, x.stride, 1};
    ISA(copy_rows)(&x, copy[0], PADDED_WIDTH);
    return (left_operand){copy[0], PADDED_WIDTH, 1};
}

/* Multiplies each of `count` rows with each query's column. */
static inline void score_step(left_operand rows, int64_t count, int64_t width,
                              query_columns columns, score_tile scores)
{
    ISA(multiply_tiles)
    (rows, count, columns[0], QUERIES, QUERIES, width, scores[0], QUERIES, false);
}

/* score_step() for the keys. Softmax needs a small absolute error, which fp32 sums do not give
 * where scores are huge: Pythia's reach 1e5 and differ by a few units. Those are summed in fp64. */
void ISA(score_keys)(const bt_attention_args *args, left_operand keys, int64_t count,
                     query_columns queries, score_tile scores);

/* Adds `count` rows to each query's column, in the proportions of its weights. */
static inline void mix_step(left_operand rows, int64_t width, score_tile weights, int64_t count,
                            query_columns sums, bool accumulate)
{
    ISA(multiply_tiles)
    ((left_operand){rows.data, 1, rows.row_step}, width, weights[0], QUERIES, QUERIES, count,
     sums[0], QUERIES, accumulate);
}

INLINE vector scaled(const query_block *block, vector dots)
{
    return soft_capped(dots * block->args->scale, block->args->soft_cap);
}

/* A key's scores for the `part`-th vector of queries; minus infinity where it is unseen. */
INLINE vector masked(const query_block *block, int part, int64_t key, vector scores)
{
    const integers seen =
        (block->earliest[part] <= (int32_t)key) & (block->latest[part] >= (int32_t)key);
    return choose(seen, scores, splat(-INFINITY));
}

INLINE vector kept(const query_block *block, int part, int64_t key)
{
    const float rate = block->args->dropout.rate;
    return rate > 0 ? dropout_factors(rate, block->key_low[part], block->key_high[part],
                                      (words){0} + (uint32_t)key)
                    : splat(1);
}

#endif
