/* The expert kernels' steps other than the GEMMs. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/pending.cuh"
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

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
__global__ void offsets_kernel(bt_sorting sorting, int pieces)
{
    __shared__ int totals[BT_MAX_EXPERTS];
    const int expert = threadIdx.x, experts = blockDim.x;
    int total = 0, first = 0, bare_first = 0;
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
    if (expert == experts - 1)
        sorting.offsets[experts] = end;
    for (int row = first + total; row < end; row++)
        sorting.sources[row] = BT_NO_ROW;
}

__global__ __launch_bounds__(BT_SORT_PIECE) void place_kernel(bt_experts_args args,
                                                              bt_sorting sorting)
{
    __shared__ unsigned char tallies[BT_SORT_PIECE / WARP][BT_MAX_EXPERTS];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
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
    tally_kernel<<<pieces, BT_SORT_PIECE, 0, stream_of(launch)>>>(*args, *sorting);
    offsets_kernel<<<1, args->experts, 0, stream_of(launch)>>>(*sorting, pieces);
    place_kernel<<<pieces, BT_SORT_PIECE, 0, stream_of(launch)>>>(*args, *sorting);
    return launch_fault();
}

/* The kernels below give a row, or a token, to a warp or a block. */
constexpr int ROW_THREADS = 128;

template <typename T, int N>
__global__ void gather_kernel(bt_rows_args step)
{
    const int64_t row = flat_index() / WARP, width = step.args.width;
    if (row >= step.sorting.offsets[step.args.experts])
        return;
    const int choice = step.sorting.sources[row];
    const int64_t from = choice / int(step.args.top_k) * width;
    auto *to = reinterpret_cast<Packed<T, N> *>(static_cast<T *>(step.to) + row * width);
#pragma unroll 4
    for (int i = threadIdx.x % WARP; i < width / N; i += WARP)
        to[i] = choice == BT_NO_ROW ? Packed<T, N>{} : load_packed<T, N>(step.from, from + i * N);
}

template <typename T, int N>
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
            BT_UNROLL
            for (int i = 0; i < N; i++)
                total[i] = fmaf(gate, x[i], total[i]);
        }
        total += load_addend<T, N>(args.addend, token * args.width + column);
        store<T>(step.to, token * args.width + column, total);
    }
}

template <typename T, int N>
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
    float d_gate = 0.0f;
    for (int64_t column = threadIdx.x * PAIRS<N>; column < width; column += blockDim.x * PAIRS<N>) {
        auto pairs = load_pairs<T, N>(step.pairs, 2 * (from + column));
        auto g = load<T, PAIRS<N>>(step.hidden, row * width + column), h = swiglu<T>(pairs);
        BT_UNROLL
        for (int i = 0; i < PAIRS<N>; i++) {
            d_gate = fmaf(g[i], h[i], d_gate);
            g[i] *= gate;
            h[i] *= gate;
        }
        store<T>(step.hidden, row * width + column, h);
        store_pairs<T, N>(step.d_pairs, 2 * (row * width + column), swiglu_gradient<T>(pairs, g));
    }
    d_gate = team_sum(d_gate, slots);
    if (threadIdx.x == 0)
        step.d_gates[choice] = d_gate;
}

bt_fault gather(const bt_rows_args *step, const bt_launch *launch)
{
    return with_vector(step->args.type, step->args.width, aligned(step->from), [&](auto t, auto n) {
        launch_flat(gather_kernel<decltype(t), n>, step->sorting.capacity * WARP, step, launch);
    });
}

bt_fault combine(const bt_rows_args *step, const bt_launch *launch)
{
    const bt_experts_args &args = step->args;
    return with_vector(args.type, args.width, aligned(args.addend, step->to), [&](auto t, auto n) {
        int threads = team_threads(args.width / n, ROW_THREADS);
        combine_kernel<decltype(t), n><<<args.tokens, threads, 0, stream_of(launch)>>>(*step);
    });
}

bt_fault gate_gradient(const bt_gate_gradient_args *step, const bt_launch *launch)
{
    const bt_experts_args &args = step->args;
    BT_PASS_FAULT(fault_of(
        cudaMemsetAsync(step->d_gates, 0, step->sorting.count * sizeof(float), stream_of(launch))));
    return with_vector(args.type, args.hidden, aligned(step->pairs), [&](auto t, auto n) {
        int threads = team_threads(args.hidden / PAIRS<n>, ROW_THREADS);
        gate_gradient_kernel<decltype(t), n>
            <<<step->sorting.capacity, threads, 0, stream_of(launch)>>>(*step);
    });
}

constexpr bt_experts_steps STEPS = {sort,          gather,  combine, grouped_gemm,
                                    gate_gradient, nullptr, nullptr};

} // namespace
} // namespace bt

bt_fault bt_cuda_experts(const bt_experts_args *args, const bt_launch *launch)
{
    BT_REFUSE(args->activation || args->up_bias || args->down_bias,
              "expert biases, and experts other than SwiGLU");
    return bt_experts_run(args, &bt::STEPS, launch);
}

bt_fault bt_cuda_experts_backward(const bt_experts_backward_args *args, const bt_launch *launch)
{
    BT_REFUSE(args->forward.activation || args->forward.up_bias || args->forward.down_bias,
              "expert biases, and experts other than SwiGLU");
    return bt_experts_run_backward(args, &bt::STEPS, launch);
}
