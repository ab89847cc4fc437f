/* FlashAttention's forward pass for any GPU from Ampere on. */
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/attention/queries.cuh"

namespace bt::attention
{
namespace
{

template <typename W>
struct ForwardStorage {
    typename W::Resident queries;
    KeyStream<W> stream;
};

/* Online softmax over scores that arrive a step at a time, in base 2. */
template <typename W>
struct OnlineSoftmax {
    float maxima[W::LANE_ROWS], sums[W::LANE_ROWS] = {};

    __device__ OnlineSoftmax()
    {
#pragma unroll
        for (float &maximum : maxima)
            maximum = -FLT_MAX; /* finite, as a row may see no key in its first steps */
    }

    /* Turns scores into weights, and brings `result` to their scale. */
    __device__ void advance(typename W::Scores &scores, typename W::Result &result)
    {
        float shrink[W::LANE_ROWS];
#pragma unroll
        for (int row = 0; row < W::LANE_ROWS; row++) {
            float maximum = maxima[row];
#pragma unroll
            for (int column = 0; column < W::LANE_STEP; column++)
                maximum = fmaxf(maximum, scores(row, column));
            maximum = warp_max<QUAD>(maximum);
            shrink[row] = fast_exp2(maxima[row] - maximum);
            maxima[row] = maximum;
            sums[row] *= shrink[row];
        }
        scores.each([&](int row, int column) {
            sums[row] += scores(row, column) = fast_exp2(scores(row, column) - maxima[row]);
        });
        result.each([&](int row, int column) { result(row, column) *= shrink[row]; });
    }
};

template <typename W>
__global__ void __launch_bounds__(THREADS) forward(const __grid_constant__ bt_attention_args args)
{
    auto &storage = shared_storage<ForwardStorage<W>>();
    const QueryBlock<W> block(args);
    storage.queries.load(block.rows(bt_like_q(&args, args.q)), block.first);

    const float scale = args.scale * LOG2_E;
    OnlineSoftmax<W> softmax;
    typename W::Result result;
    block.stream(storage.stream, [&](int key, auto &keys, auto &values) {
        auto scores = block.score(storage.queries, keys);
        if (args.soft_cap > 0) {
            const SoftCap<typename W::T> cap(args);
            scores.each([&](int row, int column) {
                scores(row, column) = cap.height * cap.tanh_of(scores(row, column));
            });
        } else {
            scores.each([&](int row, int column) { scores(row, column) *= scale; });
        }
        block.mask(scores, key);
        softmax.advance(scores, result);
        block.drop(scores, key);
        block.mix(result, scores, values);
    });

    float *logsumexp = args.logsumexp + block.head.first_row(args), inverses[W::LANE_ROWS];
#pragma unroll
    for (int row = 0; row < W::LANE_ROWS; row++) {
        float sum = warp_sum<QUAD>(softmax.sums[row]);
        const float shrink = args.sinks ? block.head.add_sink(args, softmax.maxima[row], sum) : 1;
        inverses[row] = shrink / sum;
        if (block.left == 0 && block.lane % 4 == 0 && block.query(row) < args.sequence)
            logsumexp[block.query(row)] = (softmax.maxima[row] + log2f(sum)) * LN_2;
    }
    result.each([&](int row, int column) { result(row, column) *= inverses[row]; });
    block.store(result, storage.queries, block.rows(bt_like_out(&args, args.out)), block.first);
}

} // namespace
} // namespace bt::attention

bt_fault bt_cuda_attention(const bt_attention_args *given, const bt_launch *launch)
{
    bt_attention_args resolved = *given, *args = &resolved;
    BT_PASS_FAULT(bt_attention_resolve(args));
    using namespace bt;
    using namespace bt::attention;
    if (sm90::attention::serves(*args, launch))
        return sm90::attention::forward(*args, launch);
    return with_instance(*args, [&](auto math, auto width) {
        using W = Warp<decltype(math), decltype(width)::value, 16 << 10>;
        return start<ForwardStorage<W>>(forward<W>, QueryBlock<W>::count(*args), launch, *args);
    });
}
