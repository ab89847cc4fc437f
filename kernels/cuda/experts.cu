/* The MoE experts' steps other than the grouped GEMMs: sort, dispatch, activation and combine. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/maximum.cuh"
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

static_assert(int{BT_MAX_EXPERTS} <= BT_SORT_PIECE,
              "a block of the sort has a thread for each expert");

/* A block has a piece of the choices, and a thread one of them. */
BT_DEVICE int own_choice()
{
    return blockIdx.x * BT_SORT_PIECE + threadIdx.x;
}

BT_DEVICE int own_expert(const bt_experts_args &args, const bt_sorting &sorting)
{
    int64_t expert = own_choice() < sorting.count ? args.choices[own_choice()] - args.first : -1;
    return expert >= 0 && expert < args.experts ? expert : BT_NO_ROW;
}

__global__ void tally_kernel(bt_experts_args args, bt_sorting sorting)
{
    __shared__ int tallies[BT_MAX_EXPERTS];
    await_inputs();
    if (threadIdx.x < args.experts)
        tallies[threadIdx.x] = 0;
    __syncthreads();
    if (int expert = own_expert(args, sorting); expert != BT_NO_ROW)
        atomicAdd(&tallies[expert], 1);
    __syncthreads();
    if (threadIdx.x < args.experts)
        sorting.tallies[blockIdx.x * args.experts + threadIdx.x] = tallies[threadIdx.x];
}

/* A thread for each expert. Its tallies become the sums of those before them. */
__global__ __launch_bounds__(BT_MAX_EXPERTS) void offsets_kernel(bt_sorting sorting, int pieces)
{
    __shared__ int totals[BT_MAX_EXPERTS];
    const int expert = threadIdx.x, experts = blockDim.x;
    int total = 0, first = 0, bare_first = 0;
    await_inputs();
#pragma unroll 8
    for (int piece = 0; piece < pieces; piece++) {
        int tally = sorting.tallies[piece * experts + expert];
        sorting.tallies[piece * experts + expert] = total;
        total += tally;
    }
    totals[expert] = total;
    __syncthreads();
    for (int other = 0; other < expert; other++) {
        first += bt_group_rows(&sorting, totals[other]);
        bare_first += totals[other];
    }
    int end = first + bt_group_rows(&sorting, total);
    sorting.offsets[expert] = first;
    sorting.bare_offsets[expert] = bare_first;
    if (expert == experts - 1) {
        sorting.offsets[experts] = end;
        sorting.bare_offsets[experts] = bare_first + total;
    }
    for (int row = first + total; row < end; row++)
        sorting.sources[row] = BT_NO_ROW;
}

__global__ __launch_bounds__(BT_SORT_PIECE) void place_kernel(bt_experts_args args,
                                                              bt_sorting sorting)
{
    __shared__ unsigned char tallies[BT_SORT_PIECE / WARP][BT_MAX_EXPERTS];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    await_inputs();
    const int expert = own_expert(args, sorting);
    for (int i = lane; i < args.experts; i += WARP)
        tallies[warp][i] = 0;
    __syncwarp();
    unsigned alike = __match_any_sync(ALL_LANES, expert);
    int row = __popc(alike & ((1u << lane) - 1));
    if (expert != BT_NO_ROW && row == 0)
        tallies[warp][expert] = __popc(alike);
    __syncthreads();
    if (expert != BT_NO_ROW) {
        row += sorting.offsets[expert] + sorting.tallies[blockIdx.x * args.experts + expert];
        for (int other = 0; other < warp; other++)
            row += tallies[other][expert];
        sorting.sources[row] = own_choice();
    }
    if (own_choice() < sorting.count)
        sorting.places[own_choice()] = expert == BT_NO_ROW ? BT_NO_ROW : row;
}

bt_fault sort(const bt_experts_args *args, const bt_sorting *sorting, const bt_launch *launch)
{
    int pieces = bt_ceil_div(sorting->count, BT_SORT_PIECE);
    launch_early(tally_kernel, pieces, BT_SORT_PIECE, 0, launch, *args, *sorting);
    launch_early(offsets_kernel, 1, args->experts, 0, launch, *sorting, pieces);
    launch_early(place_kernel, pieces, BT_SORT_PIECE, 0, launch, *args, *sorting);
    return launch_fault();
}

/* The kernels below give a row, or a token, to a warp or a block. */
constexpr int ROW_THREADS = 128;

/* A block reads a token once, and copies it to all its rows: the tokens do not fit the L2 cache.
 * The blocks after those look at each expert's last unit of rows, and clear its padding. */
template <typename T, int N>
__global__ void gather_kernel(const __grid_constant__ bt_rows_args step)
{
    const int64_t width = step.args.width, token = blockIdx.x;
    const int top_k = step.args.top_k;
    const auto place = [&](int row, int column) -> Packed<T, N> & {
        return *reinterpret_cast<Packed<T, N> *>(static_cast<T *>(step.to) + row * width + column);
    };
    for (int column = threadIdx.x * N; column < width; column += blockDim.x * N) {
        if (token < step.args.tokens) {
            const Packed<T, N> x = load_packed<T, N>(step.from, token * width + column);
#pragma unroll 4
            for (int choice = 0; choice < top_k; choice++)
                if (const int row = __ldg(step.sorting.places + token * top_k + choice);
                    row != BT_NO_ROW)
                    place(row, column) = x;
        } else {
            const int padding = token - step.args.tokens, unit = step.sorting.unit;
            const int row = step.sorting.offsets[padding / unit + 1] - 1 - padding % unit;
            if (step.sorting.sources[row] == BT_NO_ROW)
                place(row, column) = {};
        }
    }
}

/* The bias of a choice's expert, or NULL if there are none. */
BT_DEVICE const float *bias_of(const bt_experts_args &args, const float *biases, int choice,
                               int64_t width)
{
    return biases ? biases + (args.choices[choice] - args.first) * width : nullptr;
}

template <typename T, int N, bool BIASED>
__global__ void combine_kernel(bt_rows_args step)
{
    const bt_experts_args &args = step.args;
    const int64_t token = blockIdx.x;
    for (int64_t column = threadIdx.x * N; column < args.width; column += blockDim.x * N) {
        Floats<N> total = {};
#pragma unroll 2
        for (int choice = token * args.top_k; choice < (token + 1) * args.top_k; choice++) {
            int row = step.sorting.places[choice];
            float gate = args.gates ? args.gates[choice] : 1.0f;
            if (row == BT_NO_ROW)
                continue;
            Floats<N> x = load<T, N>(step.from, row * args.width + column);
            if constexpr (BIASED)
                x += load<float, N>(bias_of(args, args.down_bias, choice, args.width), column);
            BT_UNROLL
            for (int i = 0; i < N; i++)
                total[i] = fmaf(gate, x[i], total[i]);
        }
        total += load_addend<T, N>(args.addend, token * args.width + column);
        store<T>(step.to, token * args.width + column, total);
    }
}

template <typename T, int N>
__global__ void activate_rows_kernel(bt_expert_activation_args step)
{
    const bt_experts_args &args = step.args;
    const int64_t row = blockIdx.x, width = args.hidden;
    if (row >= step.sorting.offsets[args.experts] || step.sorting.sources[row] == BT_NO_ROW)
        return;
    const float *bias = bias_of(args, args.up_bias, step.sorting.sources[row], 2 * width);
    for (int64_t column = threadIdx.x * PAIRS<N>; column < width; column += blockDim.x * PAIRS<N>) {
        auto pairs = load_pairs<T, N>(step.pairs, 2 * (row * width + column));
        if (bias) {
            pairs += load_pairs<float, N>(bias, 2 * column);
            pairs = pack<T>(pairs).unpack(); /* as the backward pass will find them */
            store_pairs<T, N>(step.pairs, 2 * (row * width + column), pairs);
        }
        store<T>(step.hidden, row * width + column,
                 gated<T>(bt_expert_function(&args), args.limit, pairs));
    }
}

constexpr int BIAS_WARPS = 16;

/* Block (columns, expert). Each warp sums every BIAS_WARPS-th row. */
template <typename T, int N>
__global__ __launch_bounds__(BIAS_WARPS *WARP) void bias_gradient_kernel(bt_bias_gradient_args step)
{
    __shared__ Floats<N> of_warps[BIAS_WARPS][WARP];
    const int64_t column = (blockIdx.x * WARP + threadIdx.x) * N, expert = blockIdx.y;
    const int end = column < step.width ? step.sorting.offsets[expert + 1] : 0;
    Floats<N> sum = {};
#pragma unroll 4
    for (int row = step.sorting.offsets[expert] + threadIdx.y; row < end; row += BIAS_WARPS) {
        const int choice = step.sorting.sources[row];
        const Floats<N> x = load<T, N>(step.rows, row * step.width + column);
        const float gate = step.gates && choice != BT_NO_ROW ? step.gates[choice] : 1.0f;
        BT_UNROLL
        for (int i = 0; i < N; i++)
            sum[i] = fmaf(gate, x[i], sum[i]); /* a row that only pads is zeros */
    }
    of_warps[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y > 0 || column >= step.width)
        return;
    for (int warp = 1; warp < BIAS_WARPS; warp++)
        sum += of_warps[warp][threadIdx.x];
    sum += load_addend<float, N>(step.addend, expert * step.width + column);
    store<float>(step.sums, expert * step.width + column, sum);
}

/* PLAIN is SwiGLU with no down_bias. */
template <typename T, int N, bool PLAIN>
__global__ void gate_gradient_kernel(bt_gate_gradient_args step)
{
    __shared__ TeamSlots<1> slots;
    const int64_t row = blockIdx.x, width = step.args.hidden;
    if (row >= step.sorting.offsets[step.args.experts])
        return;
    const int choice = step.sorting.sources[row];
    if (choice == BT_NO_ROW) {
        for (int64_t column = threadIdx.x * N; column < 2 * width; column += blockDim.x * N)
            store<T, N>(step.d_pairs, 2 * row * width + column, {});
        return;
    }
    const int64_t from = bt_pairs_row(&step, row, choice) * width;
    const float gate = step.args.gates[choice];
    const bt_activate function = PLAIN ? BT_ACTIVATE_SWIGLU : bt_expert_function(&step.args);
    float d_gate = 0.0f;
    Magnitude<T> of_hidden, of_pairs;
    for (int64_t column = threadIdx.x * PAIRS<N>; column < width; column += blockDim.x * PAIRS<N>) {
        auto pairs = load_pairs<T, N>(step.pairs, 2 * (from + column));
        auto g = load<T, PAIRS<N>>(step.hidden, row * width + column);
        auto h = gated<T>(function, step.args.limit, pairs);
        BT_UNROLL
        for (int i = 0; i < PAIRS<N>; i++) {
            d_gate = fmaf(g[i], h[i], d_gate);
            g[i] *= gate;
            h[i] *= gate;
        }
        store<T>(step.hidden, row * width + column, h);
        pairs = gated_gradient<T>(function, step.args.limit, pairs, g);
        store_pairs<T, N>(step.d_pairs, 2 * (row * width + column), pairs);
        of_hidden.see(pack<T>(h));
        of_pairs.see(pack<T>(pairs));
    }
    if (step.maxima) {
        raise_amax(step.maxima, of_hidden.of_warp());
        raise_amax(step.maxima + 1, of_pairs.of_warp());
    }
    if (!PLAIN && step.args.down_bias) {
        const int outputs = step.args.width;
        const float *bias = bias_of(step.args, step.args.down_bias, choice, outputs);
#pragma unroll 2
        for (int column = threadIdx.x * N; column < outputs; column += blockDim.x * N) {
            const Floats<N> dy = load<T, N>(step.dy, row * outputs + column),
                            b = load<float, N>(bias, column);
            BT_UNROLL
            for (int i = 0; i < N; i++)
                d_gate = fmaf(dy[i], b[i], d_gate);
        }
    }
    d_gate = team_sum(d_gate, slots);
    if (threadIdx.x == 0)
        step.d_gates[choice] = d_gate;
}

/* Before and after the GEMM that has the gate's gradient as its epilogue. */
__global__ void row_gates_kernel(bt_gate_gradient_args step)
{
    const int64_t choice = flat_index();
    if (choice < step.sorting.count && step.sorting.places[choice] != BT_NO_ROW)
        step.row_gates[step.sorting.places[choice]] = step.args.gates[choice];
}

constexpr int PARTIAL_LANES = 4;

/* A partial is of four columns and the four that lie 64 on, and exists if the first does. */
__global__ void sum_partials_kernel(bt_gate_gradient_args step)
{
    const int64_t choice = flat_index() / PARTIAL_LANES,
                  count = bt_gate_gradient_partials(&step.args);
    const int row = choice < step.sorting.count ? step.sorting.places[choice] : BT_NO_ROW;
    float sum = 0;
#pragma unroll 4
    for (int first = threadIdx.x % PARTIAL_LANES * 4; first < count && row != BT_NO_ROW;
         first += 16) {
        const Floats<4> partials = load<float, 4>(step.partials, row * count + first);
        BT_UNROLL
        for (int i = 0; i < 4; i++)
            sum += first / 16 * 128 + (first % 16 + i) * 4 < step.args.hidden ? partials[i] : 0.0f;
    }
    sum = warp_sum<PARTIAL_LANES>(sum);
    if (choice < step.sorting.count && threadIdx.x % PARTIAL_LANES == 0)
        step.d_gates[choice] = sum;
}

bt_fault gather(const bt_rows_args *step, const bt_launch *launch)
{
    return with_vector(step->args.type, step->args.width, aligned(step->from), [&](auto t, auto n) {
        const int64_t blocks = step->args.tokens + step->args.experts * step->sorting.unit;
        const int threads = team_threads(step->args.width / n, 2 * ROW_THREADS);
        gather_kernel<decltype(t), n><<<blocks, threads, 0, stream_of(launch)>>>(*step);
    });
}

bt_fault combine(const bt_rows_args *step, const bt_launch *launch)
{
    const bt_experts_args &args = step->args;
    return with_vector(
        args.type, args.width, aligned(args.addend, args.down_bias, step->to), [&](auto t, auto n) {
            int threads = team_threads(args.width / n, ROW_THREADS);
            using T = decltype(t);
            auto kernel = args.down_bias ? combine_kernel<T, n, true> : combine_kernel<T, n, false>;
            kernel<<<args.tokens, threads, 0, stream_of(launch)>>>(*step);
        });
}

bt_fault gate_gradient(const bt_gate_gradient_args *step, const bt_launch *launch)
{
    const bt_experts_args &args = step->args;
    if (step->maxima)
        BT_PASS_FAULT(
            fault_of(cudaMemsetAsync(step->maxima, 0, 2 * sizeof(float), stream_of(launch))));
    const bool plain = args.activation == BT_EXPERT_SWIGLU && !args.down_bias;
    if (plain && launch->hopper && hopper_gate_gradient_fits(*step)) {
        launch_flat(row_gates_kernel, step->sorting.count, step, launch);
        BT_PASS_FAULT(hopper_gate_gradient(*step, launch));
        launch_flat(sum_partials_kernel, step->sorting.count * PARTIAL_LANES, step, launch);
        return launch_fault();
    }
    BT_PASS_FAULT(grouped_gemm(&step->d_hidden, launch));
    BT_PASS_FAULT(fault_of(
        cudaMemsetAsync(step->d_gates, 0, step->sorting.count * sizeof(float), stream_of(launch))));
    return with_vector(args.type, args.hidden | (args.down_bias ? args.width : 0),
                       aligned(step->pairs, args.down_bias), [&](auto t, auto n) {
                           int threads = team_threads(args.hidden / PAIRS<n>, ROW_THREADS);
                           using T = decltype(t);
                           auto kernel = plain ? gate_gradient_kernel<T, n, true>
                                               : gate_gradient_kernel<T, n, false>;
                           kernel<<<step->sorting.capacity, threads, 0, stream_of(launch)>>>(*step);
                       });
}

bt_fault activate_rows(const bt_expert_activation_args *step, const bt_launch *launch)
{
    const bt_experts_args &args = step->args;
    const bool wide = aligned(step->pairs, args.up_bias);
    return with_vector(args.type, args.hidden, wide, [&](auto t, auto n) {
        int threads = team_threads(args.hidden / PAIRS<n>, ROW_THREADS);
        activate_rows_kernel<decltype(t), n>
            <<<step->sorting.capacity, threads, 0, stream_of(launch)>>>(*step);
    });
}

bt_fault bias_gradient(const bt_bias_gradient_args *step, const bt_launch *launch)
{
    const bool wide = aligned(step->addend, step->sums);
    return with_vector(step->type, step->width, wide, [&](auto t, auto n) {
        const dim3 grid(bt_ceil_div(step->width / n, WARP), step->experts);
        bias_gradient_kernel<decltype(t), n>
            <<<grid, dim3(WARP, BIAS_WARPS), 0, stream_of(launch)>>>(*step);
    });
}

constexpr bt_experts_steps STEPS = {sort,          gather,        combine,       grouped_gemm,
                                    gate_gradient, activate_rows, bias_gradient, quantize_rows};

} // namespace
} // namespace bt

bt_fault bt_cuda_experts(const bt_experts_args *args, const bt_launch *launch)
{
    return bt_experts_run(args, &bt::STEPS, launch);
}

bt_fault bt_cuda_experts_backward(const bt_experts_backward_args *args, const bt_launch *launch)
{
    return bt_experts_run_backward(args, &bt::STEPS, launch);
}
