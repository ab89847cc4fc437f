/* For back ends: the steps that the expert kernels are made of. The choices are sorted by expert
 * into rows, so that each projection is one grouped GEMM. */
#ifndef BT_KERNELS_EXPERTS_H
#define BT_KERNELS_EXPERTS_H

#include "kernels/kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    BT_GROUP_UNIT = 64,   /* rows, where they are the k of a GEMM; twice as many in fp8 */
    BT_SORT_PIECE = 1024, /* choices that one block of a GPU sorts */
    BT_NO_ROW = -1,
};

/* A stable sort. With a `unit`, rows of zeros fill each expert up to a positive multiple of it.
 * Rows from offsets[experts] on are unused. */
typedef struct {
    int64_t count, capacity; /* of choices, and of rows */
    int32_t unit;
    int32_t *offsets;      /* [experts + 1]: each expert's first row */
    int32_t *bare_offsets; /* [experts + 1]: the same with no padding */
    int32_t *places;       /* [count]: a choice's row, or BT_NO_ROW */
    int32_t *sources;      /* [capacity]: a row's choice, or BT_NO_ROW */
    int32_t *tallies;      /* [pieces, experts], for the sort's own use */
} bt_sorting;

BT_INLINE int32_t bt_group_rows(const bt_sorting *sorting, int32_t choices)
{
    return sorting->unit ? (int32_t)bt_round_up(choices ? choices : 1, sorting->unit) : choices;
}

typedef enum {
    BT_GROUPS_STACKED_N, /* the offsets divide m, and the groups' b follow one another along n */
    BT_GROUPS_STACKED_K, /* the same along k */
    BT_GROUPS_DIVIDE_K,  /* the offsets divide k, in whole units, and each group has an output */
} bt_grouping;

/* Grouped GEMM: one GEMM for each group. There is no bias, a_sums or gradient epilogue, and only a
 * GPU takes the `maximum`. */
typedef struct {
    bt_gemm_args matmul; /* the divided size is the capacity */
    int64_t groups;
    const int32_t *offsets;
    bt_grouping grouping;
} bt_grouped_gemm_args;

/* The GEMM whose b holds that of every group. */
BT_INLINE bt_gemm_args bt_grouped_gemm_stacked(const bt_grouped_gemm_args *args)
{
    bt_gemm_args stacked = args->matmul;
    if (args->grouping != BT_GROUPS_DIVIDE_K)
        *(args->grouping == BT_GROUPS_STACKED_N ? &stacked.n : &stacked.k) *= args->groups;
    return stacked;
}

/* The elements from one group's b to the next one's, where the offsets divide m. */
BT_INLINE int64_t bt_grouped_gemm_b_step(const bt_grouped_gemm_args *args)
{
    const bt_gemm_args *matmul = &args->matmul;
    const bool along_n = args->grouping == BT_GROUPS_STACKED_N;
    return (along_n ? matmul->n : matmul->k) *
           (along_n == matmul->b.k_major ? matmul->b.stride : 1);
}

typedef struct {
    bt_experts_args args;
    bt_sorting sorting;
    const void *from;
    void *to;
} bt_rows_args;

BT_INLINE bt_activate bt_expert_function(const bt_experts_args *args)
{
    return args->activation == BT_EXPERT_CLAMPED_SWIGLU ? BT_ACTIVATE_CLAMPED_SWIGLU
           : args->activation == BT_EXPERT_GEGLU_TANH   ? BT_ACTIVATE_GEGLU_TANH
                                                        : BT_ACTIVATE_SWIGLU;
}

/* Adds up_bias, if there is one, to each row of `pairs`, and writes its activation to `hidden`. */
typedef struct {
    bt_experts_args args;
    bt_sorting sorting;
    void *pairs, *hidden;
} bt_expert_activation_args;

/* sums[e] = addend[e] + the sum of expert e's rows, each times its gate if there are `gates`. */
typedef struct {
    bt_real type;
    int64_t experts, width;
    bt_sorting sorting;
    const void *rows;
    const float *gates, *addend;
    float *sums;
} bt_bias_gradient_args;

/* `d_hidden` makes g, the gradient of a row's hidden values h before its gate. Then d_gates = g . h
 * + dy . down_bias, `d_pairs` is the gradient of `pairs`, and `hidden`, which held g, becomes gate
 * * h. */
typedef struct {
    bt_experts_args args;
    bt_sorting sorting;
    bt_grouped_gemm_args d_hidden;
    const void *pairs; /* `d_pairs` itself, or args.saved, which has no padding */
    void *hidden, *d_pairs;
    float *d_gates;
    const void *dy; /* gathered into rows; read only with a down_bias */
    float *maxima;  /* NULL, or where a GPU leaves the amax of `hidden` and that of `d_pairs` */
    /* For a GPU that does all this in the GEMM's epilogue: room for each row's gate, and for the
     * parts of its g . h. */
    float *row_gates, *partials;
} bt_gate_gradient_args;

/* Of a row: 16 threads share each 128 hidden values. */
BT_INLINE int64_t bt_gate_gradient_partials(const bt_experts_args *args)
{
    return 16 * bt_ceil_div(args->hidden, 128);
}

BT_INLINE int64_t bt_pairs_row(const bt_gate_gradient_args *step, int64_t row, int32_t choice)
{
    const int64_t expert = step->args.choices[choice] - step->args.first;
    const bt_sorting *sorting = &step->sorting;
    return step->args.saved ? row - sorting->offsets[expert] + sorting->bare_offsets[expert] : row;
}

/* As bt_quantize_args, over the rows that are in use; `matrix.rows` is their capacity. If it
 * `gathers`, matrix.x has a line for each token. Only a GPU reads matrix.maximum. */
typedef struct {
    bt_experts_args args;
    bt_sorting sorting;
    bt_quantize_args matrix;
    bool gathers;
} bt_quantize_rows_args;

typedef struct {
    bt_fault (*sort)(const bt_experts_args *, const bt_sorting *, const bt_launch *);
    /* Dispatch: each row is a copy of its token's. */
    bt_fault (*gather)(const bt_rows_args *, const bt_launch *);
    /* Each token is the addend plus its rows with their down_bias, times their gates if any. */
    bt_fault (*combine)(const bt_rows_args *, const bt_launch *);
    bt_fault (*multiply)(const bt_grouped_gemm_args *, const bt_launch *);
    bt_fault (*gate_gradient)(const bt_gate_gradient_args *, const bt_launch *);
    bt_fault (*activate)(const bt_expert_activation_args *, const bt_launch *);
    bt_fault (*bias_gradient)(const bt_bias_gradient_args *, const bt_launch *);
    bt_fault (*quantize)(const bt_quantize_rows_args *, const bt_launch *);
} bt_experts_steps;

bt_fault bt_experts_run(const bt_experts_args *args, const bt_experts_steps *steps,
                        const bt_launch *launch);
bt_fault bt_experts_run_backward(const bt_experts_backward_args *args,
                                 const bt_experts_steps *steps, const bt_launch *launch);

/* A sort key for top-k that grows with a logit, is never 0, and gives NaN a place too. */
BT_INLINE uint32_t bt_logit_rank(float logit)
{
    const uint32_t bits = bt_float_bits(logit == 0 ? 0.0f : logit);
    return logit != logit ? 1 : bits >> 31 ? ~bits : bits | 1u << 31;
}

#ifdef __cplusplus
}
#endif

#endif
