/* The steps of the MoE experts: sort, dispatch, grouped GEMM and combine. */
#include "kernels/experts.h"
#include "kernels/cpu/activation.h"
#include "kernels/cpu/fp8.h"
#include "kernels/cpu/tile.h"

enum { RUN = 512 };

static int64_t expert_of(const bt_experts_args *args, int64_t choice)
{
    const int64_t expert = args->choices[choice] - args->first;
    return expert >= 0 && expert < args->experts ? expert : args->experts;
}

static bt_fault sort(const bt_experts_args *args, const bt_sorting *sorting,
                     const bt_launch *launch)
{
    (void)launch;
    int32_t tallies[BT_MAX_EXPERTS + 1] = {0}, next[BT_MAX_EXPERTS];
    for (int64_t choice = 0; choice < sorting->count; choice++)
        tallies[expert_of(args, choice)]++;
    sorting->offsets[0] = sorting->bare_offsets[0] = 0;
    for (int32_t expert = 0; expert < args->experts; expert++) {
        next[expert] = sorting->offsets[expert];
        sorting->offsets[expert + 1] = next[expert] + bt_group_rows(sorting, tallies[expert]);
        sorting->bare_offsets[expert + 1] = sorting->bare_offsets[expert] + tallies[expert];
    }
    for (int64_t row = 0; row < sorting->capacity; row++)
        sorting->sources[row] = BT_NO_ROW;
    for (int32_t choice = 0; choice < sorting->count; choice++) {
        const int64_t expert = expert_of(args, choice);
        sorting->places[choice] = expert < args->experts ? next[expert]++ : BT_NO_ROW;
        if (expert < args->experts)
            sorting->sources[sorting->places[choice]] = choice;
    }
    return NULL;
}

static bt_fault gather(const bt_rows_args *step, const bt_launch *launch)
{
    const bt_experts_args *args = &step->args;
    const int64_t rows = step->sorting.offsets[args->experts];
    const size_t bytes = args->width * bt_real_bytes(args->type);
#pragma omp parallel for num_threads(threads_for(launch, rows * args->width))
    for (int64_t row = 0; row < rows; row++) {
        const int32_t choice = step->sorting.sources[row];
        char *to = (char *)step->to + row * bytes;
        if (choice == BT_NO_ROW)
            memset(to, 0, bytes);
        else
            memcpy(to, (const char *)step->from + choice / args->top_k * bytes, bytes);
    }
    return NULL;
}

static bt_fault combine(const bt_rows_args *step, const bt_launch *launch)
{
    const bt_experts_args *args = &step->args;
    const int64_t width = args->width;
#pragma omp parallel for num_threads(threads_for(launch, args->tokens *width))
    for (int64_t token = 0; token < args->tokens; token++) {
        const reals addend = reals_at(args->addend, args->type, token * width);
        for (int64_t i = 0; i < width; i += LANES) {
            vector sum = splat(0);
            for (int64_t choice = token * args->top_k; choice < (token + 1) * args->top_k;
                 choice++) {
                const int64_t row = step->sorting.places[choice];
                if (row == BT_NO_ROW)
                    continue;
                const reals bias =
                    reals_at(args->down_bias, BT_REAL_F32, expert_of(args, choice) * width);
                const vector x = load(reals_at(step->from, args->type, row * width), i, width);
                sum += plus(x, bias, i, width) * (args->gates ? args->gates[choice] : 1);
            }
            store(reals_at(step->to, args->type, token * width), i, width,
                  plus(sum, addend, i, width));
        }
    }
    return NULL;
}

static bt_gemm_args matmul_of(const bt_grouped_gemm_args *args, int64_t group)
{
    bt_gemm_args p = args->matmul;
    const int64_t first = args->offsets[group], rows = args->offsets[group + 1] - first;
    const int64_t bytes = (int64_t)bt_gemm_operand_bytes(&p);
    const bool divides_k = args->grouping == BT_GROUPS_DIVIDE_K;
    const int64_t corner = divides_k ? group * p.m * p.n : first * p.n;
    p.a.data = (const char *)p.a.data + first * (divides_k && p.a.k_major ? 1 : p.a.stride) * bytes;
    p.b.data = (const char *)p.b.data + bytes * (divides_k ? first * (p.b.k_major ? 1 : p.b.stride)
                                                           : group * bt_grouped_gemm_b_step(args));
    p.maximum = NULL;
    p.out = reals_at(p.out, p.out_type, corner).data;
    p.addend = reals_at(p.addend, p.out_type, corner).data;
    p.activated = reals_at(p.activated, p.type, corner / bt_inputs_per_output(p.function)).data;
    *(divides_k ? &p.k : &p.m) = rows;
    return p;
}

static bt_fault multiply(const bt_grouped_gemm_args *args, const bt_launch *launch)
{
    bt_fault fault = NULL;
    for (int64_t group = 0; group < args->groups && !fault; group++) {
        const bt_gemm_args matmul = matmul_of(args, group);
        fault = matmul.m > 0 ? ISA(gemm)(&matmul, launch) : NULL;
    }
    return fault;
}

static bt_fault activate(const bt_expert_activation_args *step, const bt_launch *launch)
{
    const bt_experts_args *args = &step->args;
    const int64_t rows = step->sorting.offsets[args->experts], width = 2 * args->hidden;
#pragma omp parallel for num_threads(threads_for(launch, rows *width))
    for (int64_t row = 0; row < rows; row++) {
        const int32_t choice = step->sorting.sources[row];
        if (choice == BT_NO_ROW)
            continue;
        const reals pairs = reals_at(step->pairs, args->type, row * width);
        const reals bias = reals_at(args->up_bias, BT_REAL_F32, expert_of(args, choice) * width);
        for (int64_t i = 0; bias.data && i < width; i += LANES)
            store(pairs, i, width, load(pairs, i, width) + load(bias, i, width));
        const reals hidden = reals_at(step->hidden, args->type, row * args->hidden);
        ISA(activate)(bt_expert_function(args), args->limit, pairs, hidden, args->hidden);
    }
    return NULL;
}

static bt_fault bias_gradient(const bt_bias_gradient_args *step, const bt_launch *launch)
{
    const bt_sorting *sorting = &step->sorting;
    const int64_t width = step->width;
#pragma omp parallel for num_threads(threads_for(launch, sorting->count *width))
    for (int64_t expert = 0; expert < step->experts; expert++) {
        const reals addend = reals_at(step->addend, BT_REAL_F32, expert * width);
        for (int64_t i = 0; i < width; i += LANES) {
            vector sum = {0};
            for (int64_t row = sorting->offsets[expert];
                 row < sorting->offsets[expert + 1] && sorting->sources[row] != BT_NO_ROW; row++)
                sum += load(reals_at(step->rows, step->type, row * width), i, width) *
                       (step->gates ? step->gates[sorting->sources[row]] : 1);
            store(floats(step->sums + expert * width), i, width, plus(sum, addend, i, width));
        }
    }
    return NULL;
}

/* For `count` hidden values of a row. Returns their share of the gate's gradient. */
static float gate_gradient_run(const bt_experts_args *args, float gate, reals pairs, reals hidden,
                               reals d_pairs, int64_t count)
{
    float values[RUN], gated[RUN];
    vector total = splat(0);
    ISA(activate)(bt_expert_function(args), args->limit, pairs, floats(values), count);
    for (int64_t i = 0; i < count; i += LANES) {
        const vector h = load(floats(values), i, count), g = load(hidden, i, count);
        total += g * h;
        put(gated + i, g * gate);
        store(hidden, i, count, h * gate);
    }
    ISA(differentiate)(bt_expert_function(args), args->limit, floats(gated), pairs, d_pairs, count);
    return sum_of_lanes(total);
}

static bt_fault gate_gradient(const bt_gate_gradient_args *step, const bt_launch *launch)
{
    const bt_experts_args *args = &step->args;
    const int64_t rows = step->sorting.offsets[args->experts], width = args->hidden;
    const bt_fault fault = multiply(&step->d_hidden, launch);
    if (fault)
        return fault;
    memset(step->d_gates, 0, step->sorting.count * sizeof(float));
#pragma omp parallel for num_threads(threads_for(launch, rows *width))
    for (int64_t row = 0; row < rows; row++) {
        const int32_t choice = step->sorting.sources[row];
        const reals hidden = reals_at(step->hidden, args->type, row * width);
        const reals d_pairs = reals_at(step->d_pairs, args->type, 2 * row * width);
        if (choice == BT_NO_ROW) {
            memset(d_pairs.data, 0, 2 * width * bt_real_bytes(args->type));
            continue;
        }
        const reals pairs =
            reals_at(step->pairs, args->type, 2 * bt_pairs_row(step, row, choice) * width);
        for (int64_t i = 0; i < width; i += RUN)
            step->d_gates[choice] +=
                gate_gradient_run(args, args->gates[choice], skip(pairs, 2 * i), skip(hidden, i),
                                  skip(d_pairs, 2 * i), lesser(RUN, width - i));
        if (args->down_bias)
            step->d_gates[choice] += ISA(dot)(
                reals_at(step->dy, args->type, row * args->width),
                floats(args->down_bias + expert_of(args, choice) * args->width), args->width);
    }
    return NULL;
}

static bt_fault quantize_rows(const bt_quantize_rows_args *step, const bt_launch *launch)
{
    const row_order order = {step->sorting.offsets[step->args.experts],
                             step->gathers ? step->sorting.sources : NULL, step->args.top_k};
    ISA(quantize_in_order)(&step->matrix, order, launch);
    return NULL;
}

static const bt_experts_steps STEPS = {sort,          gather,   combine,       multiply,
                                       gate_gradient, activate, bias_gradient, quantize_rows};

bt_fault ISA(experts)(const bt_experts_args *args, const bt_launch *launch)
{
    return bt_experts_run(args, &STEPS, launch);
}

bt_fault ISA(experts_backward)(const bt_experts_backward_args *args, const bt_launch *launch)
{
    return bt_experts_run_backward(args, &STEPS, launch);
}
