/* A warp routes a token. Lane l has experts l, l + 32 and so on, and also choice l. */
#include <algorithm>

#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/pending.cuh"
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

constexpr int MOST_EXPERTS = 256;
constexpr int SHARE = MOST_EXPERTS / WARP, WARPS = MOST_EXPERTS / WARP, PART_TOKENS = 32;
using Share = Floats<SHARE>;

BT_DEVICE int expert_at(int i)
{
    return i * WARP + threadIdx.x % WARP;
}

template <typename T>
BT_DEVICE Share load_share(const void *array, int64_t row, int experts, float absent)
{
    Share x;
    BT_UNROLL
    for (int i = 0; i < SHARE; i++)
        x[i] = expert_at(i) < experts ? load<T, 1>(array, row * experts + expert_at(i))[0] : absent;
    return x;
}

template <int N>
BT_DEVICE Floats<N> warp_softmax(Floats<N> x)
{
    float largest = x[0];
    BT_UNROLL
    for (int i = 1; i < N; i++)
        largest = fmaxf(largest, x[i]);
    largest = warp_max(largest);
    BT_UNROLL
    for (int i = 0; i < N; i++)
        x[i] = expf(x[i] - largest);
    float share = 1.0f / warp_sum(x.sum());
    BT_UNROLL
    for (int i = 0; i < N; i++)
        x[i] *= share;
    return x;
}

template <typename T, typename Args>
BT_DEVICE float gate_of_choice(const Args &args, int64_t token, int choice)
{
    bool chosen = threadIdx.x % WARP < args.top_k;
    return warp_softmax(chosen ? load<T, 1>(args.logits, token * args.experts + choice)
                               : Floats<1>{-INFINITY})[0];
}

BT_DEVICE int choose(const bt_route_args &args, const Share &logits, Share &tallies)
{
    uint32_t ranks[SHARE];
    BT_UNROLL
    for (int i = 0; i < SHARE; i++)
        ranks[i] = expert_at(i) < args.experts ? bt_logit_rank(logits[i]) : 0;
    int own = 0;
    for (int c = 0; c < args.top_k; c++) {
        uint32_t best = 0;
        int expert = 0;
        BT_UNROLL
        for (int i = 0; i < SHARE; i++) {
            expert = ranks[i] > best ? expert_at(i) : expert;
            best = max(best, ranks[i]);
        }
        bool tied = best == __reduce_max_sync(ALL_LANES, best);
        expert = __reduce_min_sync(ALL_LANES, tied ? expert : MOST_EXPERTS);
        own = threadIdx.x % WARP == c ? expert : own;
        BT_UNROLL
        for (int i = 0; i < SHARE; i++) {
            ranks[i] = expert_at(i) == expert ? 0 : ranks[i];
            tallies[i] += expert_at(i) == expert;
        }
    }
    return own;
}

/* Block (sample, part) leaves its sums in row `part` of load and importance. */
template <typename T>
__global__ void route_kernel(bt_route_args args)
{
    __shared__ float2 sums[WARPS][MOST_EXPERTS];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    Share tallies = {}, importance = {};
    for (int64_t t = blockIdx.y * WARPS + warp; t < args.sequence; t += gridDim.y * WARPS) {
        int64_t token = blockIdx.x * args.sequence + t;
        Share logits = load_share<T>(args.logits, token, args.experts, -INFINITY);
        importance += warp_softmax(logits);
        int choice = choose(args, logits, tallies);
        float gate = gate_of_choice<T>(args, token, choice);
        if (lane < args.top_k) {
            args.choices[token * args.top_k + lane] = choice;
            args.gates[token * args.top_k + lane] = gate;
        }
    }
    BT_UNROLL
    for (int i = 0; i < SHARE; i++)
        sums[warp][expert_at(i)] = {tallies[i], importance[i]};
    __syncthreads();
    if (threadIdx.x >= args.experts)
        return;
    float2 total = {};
    for (const auto &row : sums)
        total = {total.x + row[threadIdx.x].x, total.y + row[threadIdx.x].y};
    int64_t at = (blockIdx.y * args.batch + blockIdx.x) * args.experts + threadIdx.x;
    args.load[at] = total.x;
    args.importance[at] = total.y;
}

template <typename T>
__global__ void route_backward_kernel(bt_route_backward_args args)
{
    const int64_t token = flat_index() / WARP, at = token * args.top_k + threadIdx.x % WARP;
    if (token >= args.batch * args.sequence)
        return;
    Share d_logits = {};
    if (args.d_importance) {
        Share p = warp_softmax(load_share<T>(args.logits, token, args.experts, -INFINITY));
        Share d_p = load_share<float>(args.d_importance, token / args.sequence, args.experts, 0);
        float mean = 0.0f;
        BT_UNROLL
        for (int i = 0; i < SHARE; i++)
            mean = fmaf(p[i], d_p[i], mean);
        mean = warp_sum(mean);
        BT_UNROLL
        for (int i = 0; i < SHARE; i++)
            d_logits[i] = p[i] * (d_p[i] - mean);
    }
    bool chosen = threadIdx.x % WARP < args.top_k;
    int choice = chosen ? args.choices[at] : 0;
    float gate = gate_of_choice<T>(args, token, choice), d_gate = chosen ? args.d_gates[at] : 0.0f;
    float d_chosen = gate * (d_gate - warp_sum(gate * d_gate));
    for (int c = 0; c < args.top_k; c++) {
        int expert = __shfl_sync(ALL_LANES, choice, c);
        float term = __shfl_sync(ALL_LANES, d_chosen, c);
        BT_UNROLL
        for (int i = 0; i < SHARE; i++)
            d_logits[i] += expert_at(i) == expert ? term : 0.0f;
    }
    BT_UNROLL
    for (int i = 0; i < SHARE; i++) {
        if (expert_at(i) < args.experts)
            store<T, 1>(args.d_logits, token * args.experts + expert_at(i), {d_logits[i]});
    }
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_route(const bt_route_args *args, const bt_launch *launch)
{
    BT_REFUSE(args->experts > MOST_EXPERTS, "routing among more than 256 experts");
    BT_REFUSE(args->unnormalized || args->sigmoid ||
                  (args->gate_scale != 0 && args->gate_scale != 1),
              "unnormalized, sigmoid and scaled gates");
    BT_REFUSE(args->bias || bt_route_is_grouped(args), "biased and grouped routing");
    const int64_t width = args->batch * args->experts;
    const int64_t room = sizeof(Scratch::staging) / (2 * width * sizeof(float));
    const int parts =
        std::clamp<int64_t>(room, 1, bt_least(bt_ceil_div(args->sequence, PART_TOKENS), 256));
    bt_route_args partial = *args;
    if (parts > 1) {
        partial.load = reinterpret_cast<float *>(scratch_of(launch)->staging);
        partial.importance = partial.load + parts * width;
    }
    with_real(args->type, [&](auto t) {
        route_kernel<decltype(t)>
            <<<dim3(args->batch, parts), WARPS * WARP, 0, stream_of(launch)>>>(partial);
    });
    if (parts == 1)
        return launch_fault();
    return finish_sums(parts, width, {partial.load, nullptr, args->load},
                       {partial.importance, nullptr, args->importance}, launch);
}

bt_fault bt_cuda_route_backward(const bt_route_backward_args *args, const bt_launch *launch)
{
    BT_REFUSE(args->experts > MOST_EXPERTS, "routing among more than 256 experts");
    BT_REFUSE(args->unnormalized || args->sigmoid ||
                  (args->gate_scale != 0 && args->gate_scale != 1),
              "unnormalized, sigmoid and scaled gates");
    with_real(args->type, [&](auto t) {
        launch_flat(route_backward_kernel<decltype(t)>, args->batch * args->sequence * WARP, args,
                    launch);
    });
    return launch_fault();
}
