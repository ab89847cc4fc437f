/* MoE routing. A warp routes a token. Lane l has N experts (l, l + 32 and so on), and also choice l
 * and group l. */
#include <algorithm>

#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/experts.h"

namespace bt
{
namespace
{

constexpr int WARPS = 8, PART_TOKENS = 32;
static_assert(BT_MAX_TOP_K <= WARP && BT_MAX_EXPERT_GROUPS <= WARP);

BT_DEVICE int expert_at(int i)
{
    return i * WARP + threadIdx.x % WARP;
}

template <typename T, int N>
BT_DEVICE Floats<N> load_experts(const void *array, int64_t row, int experts, float absent)
{
    Floats<N> x;
    BT_UNROLL
    for (int i = 0; i < N; i++)
        x[i] = expert_at(i) < experts ? load<T, 1>(array, row * experts + expert_at(i))[0] : absent;
    return x;
}

/* The softmax or the sigmoids of a warp's logits. A logit of minus infinity scores 0. */
template <int N>
struct Scores {
    Floats<N> p;
    bool sigmoid;
    float largest = 0, inverse_sum; /* of the logits; and of the exponentials, or the sigmoids */

    BT_DEVICE Scores(const Floats<N> &logits, bool of_sigmoids) : sigmoid(of_sigmoids)
    {
        if (sigmoid) {
            BT_UNROLL
            for (int i = 0; i < N; i++)
                p[i] = of(logits[i]);
            inverse_sum = 1.0f / (warp_sum(p.sum()) + BT_ROUTE_EPSILON);
            return;
        }
        largest = logits[0];
        BT_UNROLL
        for (int i = 1; i < N; i++)
            largest = fmaxf(largest, logits[i]);
        largest = warp_max(largest);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            p[i] = expf(logits[i] - largest);
        inverse_sum = 1.0f / warp_sum(p.sum());
        BT_UNROLL
        for (int i = 0; i < N; i++)
            p[i] *= inverse_sum;
    }

    BT_DEVICE float of(float logit) const
    {
        return sigmoid ? __fdividef(1.0f, 1.0f + expf(-logit))
                       : expf(logit - largest) * inverse_sum;
    }

    /* A score over the sum of all. */
    BT_DEVICE float normalized(int i) const
    {
        return sigmoid ? p[i] * inverse_sum : p[i];
    }
};

template <typename Args>
BT_DEVICE float gate_scale_of(const Args &args)
{
    return args.gate_scale != 0 ? args.gate_scale : 1.0f;
}

/* The lane's gate before gate_scale; 0 from top_k on. */
template <typename T, int N, typename Args>
BT_DEVICE float gate_of_choice(const Args &args, const Scores<N> &scores, int64_t token, int choice)
{
    const bool chosen = threadIdx.x % WARP < args.top_k;
    const Floats<1> logit =
        chosen ? load<T, 1>(args.logits, token * args.experts + choice) : Floats<1>{-INFINITY};
    return args.unnormalized ? scores.of(logit[0]) : Scores<1>(logit, args.sigmoid).normalized(0);
}

/* A bit for each of the `top_groups` groups whose best two scores have the greatest sum. */
template <int N>
BT_DEVICE uint32_t choose_groups(const bt_route_args &args, const Floats<N> &biased, int size)
{
    const int lane = threadIdx.x % WARP, groups = args.groups;
    uint32_t own = 0;
#pragma unroll 1
    for (int group = 0; group < groups; group++) {
        float best = -INFINITY, second = -INFINITY;
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            const bool inside = unsigned(expert_at(i) - group * size) < unsigned(size);
            const float x = inside ? biased[i] : -INFINITY;
            second = fmaxf(second, fminf(best, x));
            best = fmaxf(best, x);
        }
        BT_UNROLL
        for (int distance = WARP / 2; distance > 0; distance /= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, best, distance);
            const float other_second = __shfl_xor_sync(ALL_LANES, second, distance);
            second = fmaxf(fmaxf(second, other_second), fminf(best, other));
            best = fmaxf(best, other);
        }
        own = lane == group ? bt_logit_rank(best + second) : own;
    }
    int ahead = 0;
    for (int group = 0; group < groups; group++) {
        const uint32_t other = __shfl_sync(ALL_LANES, own, group);
        ahead += other > own || (other == own && group < lane);
    }
    return __ballot_sync(ALL_LANES, ahead < args.top_groups);
}

/* The order of the choice, with 0 for an expert that may not be chosen. With no bias the logits
 * give it, as they stay apart where the scores round alike. */
template <int N>
BT_DEVICE void rank_experts(const bt_route_args &args, const Floats<N> &logits, Floats<N> biased,
                            uint32_t (&ranks)[N])
{
    const int experts = args.experts;
    if (args.bias)
        biased += load_experts<float, N>(args.bias, 0, experts, 0);
    BT_UNROLL
    for (int i = 0; i < N; i++)
        ranks[i] = expert_at(i) < experts ? bt_logit_rank(args.bias ? biased[i] : logits[i]) : 0;
    if (!bt_route_is_grouped(&args))
        return;
    const int size = experts / int(args.groups);
    const uint32_t kept = choose_groups(args, biased, size);
    BT_UNROLL
    for (int i = 0; i < N; i++)
        ranks[i] = (kept >> (expert_at(i) / size % WARP) & 1) ? ranks[i] : 0;
}

template <int N>
BT_DEVICE int choose(int top_k, uint32_t (&ranks)[N], Floats<N> &counts)
{
    int own = 0;
    for (int c = 0; c < top_k; c++) {
        uint32_t best = 0;
        int expert = 0;
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            expert = ranks[i] > best ? expert_at(i) : expert;
            best = max(best, ranks[i]);
        }
        bool tied = best == __reduce_max_sync(ALL_LANES, best);
        expert = __reduce_min_sync(ALL_LANES, tied ? expert : BT_MAX_EXPERTS);
        own = threadIdx.x % WARP == c ? expert : own;
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            ranks[i] = expert_at(i) == expert ? 0 : ranks[i];
            counts[i] += expert_at(i) == expert;
        }
    }
    return own;
}

/* Block (sample, part) leaves its sums in row `part` of load and importance. */
template <typename T, int N>
__global__ void __launch_bounds__(WARPS *WARP)
    route_kernel(const __grid_constant__ bt_route_args args)
{
    __shared__ float2 sums[N * WARP];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    Floats<N> counts = {}, importance = {};
    for (int64_t t = blockIdx.y * WARPS + warp; t < args.sequence; t += gridDim.y * WARPS) {
        const int64_t token = blockIdx.x * args.sequence + t;
        const Floats<N> logits = load_experts<T, N>(args.logits, token, args.experts, -INFINITY);
        const Scores<N> scores(logits, args.sigmoid);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            importance[i] += scores.normalized(i);
        uint32_t ranks[N];
        rank_experts(args, logits, scores.p, ranks);
        const int choice = choose(args.top_k, ranks, counts);
        const float gate = gate_of_choice<T>(args, scores, token, choice);
        if (lane < args.top_k) {
            args.choices[token * args.top_k + lane] = choice;
            args.gates[token * args.top_k + lane] = gate * gate_scale_of(args);
        }
    }
#pragma unroll 1
    for (int turn = 0; turn < WARPS; turn++) {
        BT_UNROLL
        for (int i = 0; i < N && warp == turn; i++) {
            const float2 before = turn > 0 ? sums[expert_at(i)] : float2{};
            sums[expert_at(i)] = {before.x + counts[i], before.y + importance[i]};
        }
        __syncthreads();
    }
    const int64_t row = (blockIdx.y * args.batch + blockIdx.x) * args.experts;
    for (int expert = threadIdx.x; expert < args.experts; expert += WARPS * WARP) {
        args.load[row + expert] = sums[expert].x;
        args.importance[row + expert] = sums[expert].y;
    }
}

/* It finds the gradient of each score's logarithm. That logarithm's own slope is 1 - s for a
 * sigmoid. For a softmax, the sum of all those gradients comes off in proportion to the scores. */
template <typename T, int N>
__global__ void __launch_bounds__(FLAT_THREADS) route_backward_kernel(bt_route_backward_args args)
{
    const int64_t token = flat_index() / WARP, at = token * args.top_k + threadIdx.x % WARP;
    if (token >= args.batch * args.sequence)
        return;
    const Scores<N> scores(load_experts<T, N>(args.logits, token, args.experts, -INFINITY),
                           args.sigmoid);
    Floats<N> d_logs = {};
    if (args.d_importance) {
        const Floats<N> d_p =
            load_experts<float, N>(args.d_importance, token / args.sequence, args.experts, 0);
        float mean = 0.0f;
        BT_UNROLL
        for (int i = 0; i < N; i++)
            mean = fmaf(scores.normalized(i), d_p[i], mean);
        mean = warp_sum(mean);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            d_logs[i] = scores.normalized(i) * (d_p[i] - mean);
    }
    const bool chosen = threadIdx.x % WARP < args.top_k;
    const int choice = chosen ? args.choices[at] : 0;
    const float gate = gate_of_choice<T>(args, scores, token, choice);
    const float d_gate = chosen ? args.d_gates[at] * gate_scale_of(args) : 0.0f;
    const float sum = warp_sum(gate * d_gate);
    const float d_chosen = gate * (args.unnormalized ? d_gate : d_gate - sum);
    for (int c = 0; c < args.top_k; c++) {
        int expert = __shfl_sync(ALL_LANES, choice, c);
        float term = __shfl_sync(ALL_LANES, d_chosen, c);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            d_logs[i] += expert_at(i) == expert ? term : 0.0f;
    }
    BT_UNROLL
    for (int i = 0; i < N; i++) {
        const float d_logit = args.sigmoid        ? d_logs[i] * (1.0f - scores.p[i])
                              : args.unnormalized ? d_logs[i] - scores.p[i] * sum
                                                  : d_logs[i];
        if (expert_at(i) < args.experts)
            store<T, 1>(args.d_logits, token * args.experts + expert_at(i), {d_logit});
    }
}

/* Calls `body` with a value of the element type, and the experts of a lane as a constant. */
template <typename Args, typename Body>
bt_fault with_experts(const Args &args, Body body)
{
    with_real(args.type, [&](auto t) {
        if (args.experts <= 8 * WARP)
            body(t, std::integral_constant<int, 8>{});
        else
            body(t, std::integral_constant<int, BT_MAX_EXPERTS / WARP>{});
    });
    return launch_fault();
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_route(const bt_route_args *args, const bt_launch *launch)
{
    BT_PASS_FAULT(bt_route_fault(args));
    const int64_t width = args->batch * args->experts;
    const int64_t room = sizeof(Scratch::staging) / (2 * width * sizeof(float));
    const int parts =
        std::clamp<int64_t>(room, 1, bt_least(bt_ceil_div(args->sequence, PART_TOKENS), 256));
    bt_route_args partial = *args;
    if (parts > 1) {
        partial.load = reinterpret_cast<float *>(scratch_of(launch)->staging);
        partial.importance = partial.load + parts * width;
    }
    BT_PASS_FAULT(with_experts(*args, [&](auto t, auto n) {
        route_kernel<decltype(t), n>
            <<<dim3(args->batch, parts), WARPS * WARP, 0, stream_of(launch)>>>(partial);
    }));
    if (parts == 1)
        return nullptr;
    return finish_sums(parts, width, {partial.load, nullptr, args->load},
                       {partial.importance, nullptr, args->importance}, launch);
}

bt_fault bt_cuda_route_backward(const bt_route_backward_args *args, const bt_launch *launch)
{
    return with_experts(*args, [&](auto t, auto n) {
        launch_flat(route_backward_kernel<decltype(t), n>, args->batch * args->sequence * WARP,
                    args, launch);
    });
}
