/* FlashAttention's backward pass for any GPU from Ampere on. One kernel owns queries and another
 * keys. Each computes the scores anew, so that no sum is shared between blocks. */
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/attention/queries.cuh"
#include "kernels/cuda/attention/sinks.cuh"

namespace bt::attention
{
namespace
{

template <typename W>
struct QueryStorage {
    typename W::Resident queries, d_out;
    KeyStream<W> stream;
};

/* A query's out . d_out, which is the mean of its probabilities' gradients. */
template <typename T>
__device__ float delta_of(const Rows<T> &out, const Rows<T> &d_out, int query)
{
    float sum = 0;
    if (query < out.count)
#pragma unroll 8
        for (int i = threadIdx.x % 4; i < out.width; i += 4)
            sum +=
                float(out.data[query * out.stride + i]) * float(d_out.data[query * out.stride + i]);
    return warp_sum<QUAD>(sum);
}

/* Also leaves each query's delta for key_gradients(). */
template <typename W>
__global__ void __launch_bounds__(THREADS)
    query_gradients(const __grid_constant__ bt_attention_backward_args backward, float *all_deltas)
{
    const bt_attention_args &args = backward.forward;
    auto &storage = shared_storage<QueryStorage<W>>();
    const QueryBlock<W> block(args);
    const auto d_out = block.rows(bt_like_out(&args, backward.d_out));
    storage.queries.load(block.rows(bt_like_q(&args, args.q)), block.first);
    storage.d_out.load(d_out, block.first);

    float logsumexp[W::LANE_ROWS], deltas[W::LANE_ROWS];
#pragma unroll
    for (int row = 0; row < W::LANE_ROWS; row++) {
        const bool inside = block.query(row) < args.sequence;
        const int64_t index = block.head.first_row(args) + block.query(row);
        logsumexp[row] = inside ? args.logsumexp[index] * LOG2_E : 0;
        deltas[row] = delta_of(block.rows(bt_like_out(&args, args.out)), d_out, block.query(row));
        if (inside && backward.d_logsumexp)
            deltas[row] -= backward.d_logsumexp[index];
        if (inside && block.left == 0 && block.lane % 4 == 0)
            all_deltas[index] = deltas[row];
    }

    const float scale = args.scale * LOG2_E;
    typename W::Result dq;
    block.stream(storage.stream, [&](int key, auto &keys, auto &values) {
        auto scores = block.score(storage.queries, keys);
        auto d_scores = block.score(storage.d_out, values);
        block.drop(d_scores, key);
        scores.each([&](int row, int column) { d_scores(row, column) -= deltas[row]; });
        if (args.soft_cap > 0) {
            const SoftCap<typename W::T> cap(args);
            scores.each([&](int row, int column) {
                const float t = cap.tanh_of(scores(row, column));
                scores(row, column) = t * cap.height - logsumexp[row];
                d_scores(row, column) *= 1 - t * t;
            });
        } else {
            scores.each([&](int row, int column) {
                scores(row, column) = scores(row, column) * scale - logsumexp[row];
            });
        }
        block.mask(scores, key);
        scores.each(
            [&](int row, int column) { d_scores(row, column) *= fast_exp2(scores(row, column)); });
        block.mix(dq, d_scores, keys);
    });
    dq.each([&](int row, int column) { dq(row, column) *= args.scale; });
    block.store(dq, storage.queries, block.rows(bt_like_q(&args, backward.dq)), block.first);
}

/* What the block that owns a key must know of a streamed query. */
struct QueryStats {
    float logsumexp, delta;
    Window window;
    uint64_t dropout_key;

    __device__ static QueryStats of(const bt_attention_args &args, const float *deltas, Head head,
                                    int query)
    {
        const int64_t index = head.first_row(args) + min(query, int(args.sequence) - 1);
        return {args.logsumexp[index], deltas[index], Window::of(args, head.sample, query),
                head.dropout_key(args, query)};
    }
};

template <typename W>
struct KeyStorage {
    typename W::Resident keys, values;
    struct Stage {
        typename W::Streamed queries, d_out;
        QueryStats stats[W::STEP];
    } stages[2];
};

template <typename W>
struct KeyBlock : W {
    const bt_attention_args &args;
    KeyStorage<W> &storage;
    int first;
    typename W::Result dk, dv;

    __device__ void step(typename KeyStorage<W>::Stage &stage)
    {
        const Window &window = stage.stats[W::lane % W::STEP].window;
        if (!__any_sync(ALL_LANES, window.holds_any(first + W::top, W::ROWS)))
            return;
        auto weights = W::score(storage.keys, stage.queries);
        auto d_scores = W::score(storage.values, stage.d_out);
        if (args.soft_cap > 0)
            weigh_capped(stage, weights, d_scores);
        else
            weigh(stage, weights, d_scores);
        W::mix(dv, weights, stage.d_out);
        W::mix(dk, d_scores, stage.queries);
    }

    __device__ void weigh_capped(const typename KeyStorage<W>::Stage &stage,
                                 typename W::Scores &weights, typename W::Scores &d_scores) const
    {
        const SoftCap<typename W::T> cap(args);
        const Dropout dropout(args);
        weights.each([&](int row, int column) {
            const QueryStats &query = stage.stats[W::streamed(column)];
            const int key = first + W::resident(row);
            const float t = cap.tanh_of(weights(row, column));
            const float p =
                query.window.holds(key) ? fast_exp2(t * cap.height - query.logsumexp * LOG2_E) : 0;
            const float kept = dropout.factor(query.dropout_key, key);
            d_scores(row, column) = p * (1 - t * t) * (d_scores(row, column) * kept - query.delta);
            weights(row, column) = p * kept;
        });
    }

    /* Turns q.k into the dropped probabilities, and their gradients into those of the scores. */
    __device__ void weigh(const typename KeyStorage<W>::Stage &stage, typename W::Scores &weights,
                          typename W::Scores &d_scores) const
    {
        const Window &window = stage.stats[W::lane % W::STEP].window;
        const auto stats = [&](int column) -> auto &
        {
            return stage.stats[W::streamed(column)];
        };
        const float scale = args.scale * LOG2_E;
        weights.each([&](int row, int column) {
            weights(row, column) =
                fast_exp2(weights(row, column) * scale - stats(column).logsumexp * LOG2_E);
        });
        if (!__all_sync(ALL_LANES, window.holds_all(first + W::top, W::ROWS)))
            weights.each([&](int row, int column) {
                if (!stats(column).window.holds(first + W::resident(row)))
                    weights(row, column) = 0;
            });
        const auto differentiate = [&](int row, int column, float kept) {
            float &weight = weights(row, column), &d_score = d_scores(row, column);
            d_score = weight * (d_score * kept - stats(column).delta);
            weight *= kept;
        };
        if (args.dropout.rate > 0) {
            const Dropout dropout(args);
            weights.each([&](int row, int column) {
                differentiate(row, column,
                              dropout.factor(stats(column).dropout_key, first + W::resident(row)));
            });
        } else {
            weights.each([&](int row, int column) { differentiate(row, column, 1); });
        }
    }
};

template <typename W>
__global__ void __launch_bounds__(THREADS)
    key_gradients(const __grid_constant__ bt_attention_backward_args backward, float *deltas)
{
    const bt_attention_args &args = backward.forward;
    auto &storage = shared_storage<KeyStorage<W>>();
    const int tiles = bt_ceil_div(args.key_sequence, W::RESIDENT);
    const Head owner = Head::of(args, blockIdx.x / tiles * args.group);
    KeyBlock<W> block{{}, args, storage, int(blockIdx.x % tiles * W::RESIDENT), {}, {}};
    storage.keys.load({bt_like_k(&args, args.k), owner}, block.first);
    storage.values.load({bt_like_v(&args, args.v), owner}, block.first);

    /* Each round loads the step at (head, query) and works on the one before. */
    const QueryRange range = QueryRange::seeing(args, block.first, W::RESIDENT);
    Head head = owner;
    for (int round = 0, query = range.first;; round++) {
        const bool more = head.member < args.group;
        auto &next = storage.stages[round % 2];
        QueryStats stats;
        if (more) {
            next.queries.load({bt_like_q(&args, args.q), head}, query);
            next.d_out.load({bt_like_out(&args, backward.d_out), head}, query);
            if (threadIdx.x < W::STEP)
                stats = QueryStats::of(args, deltas, head, query + threadIdx.x);
        }
        if (round > 0)
            block.step(storage.stages[(round + 1) % 2]);
        if (!more)
            break;
        if (threadIdx.x < W::STEP)
            next.stats[threadIdx.x] = stats;
        query += W::STEP;
        if (query > range.last) {
            query = range.first;
            head.member++;
        }
        await_loads();
        __syncthreads();
    }
    block.dk.each([&](int row, int column) { block.dk(row, column) *= args.scale; });
    block.store(block.dk, storage.keys, {bt_like_k(&args, backward.dk), owner}, block.first);
    block.store(block.dv, storage.values, {bt_like_v(&args, backward.dv), owner}, block.first);
}

struct DenseDeltas {
    const float *deltas;
    int64_t sequence;

    __device__ float operator()(int index, int query) const
    {
        return deltas[index * sequence + query];
    }
};

} // namespace
} // namespace bt::attention

bt_fault bt_cuda_attention_backward(const bt_attention_backward_args *given,
                                    const bt_launch *launch)
{
    bt_attention_backward_args resolved = *given, *args = &resolved;
    BT_PASS_FAULT(bt_attention_resolve(&args->forward));
    using namespace bt;
    using namespace bt::attention;
    if (sm90::attention::serves(*args, launch))
        return sm90::attention::backward(*args, launch);
    float *deltas = static_cast<float *>(launch->workspace);
    const bt_attention_args &forward = args->forward;
    BT_PASS_FAULT(with_instance(forward, [&](auto math, auto width) {
        using W = Warp<decltype(math), decltype(width)::value, 8 << 10>;
        BT_PASS_FAULT(start<QueryStorage<W>>(query_gradients<W>, QueryBlock<W>::count(forward),
                                             launch, *args, deltas));
        const int64_t blocks =
            forward.batch * forward.heads * bt_ceil_div(forward.key_sequence, W::RESIDENT);
        return start<KeyStorage<W>>(key_gradients<W>, blocks, launch, *args, deltas);
    }));
    return differentiate_sinks(*args, DenseDeltas{deltas, forward.sequence}, launch);
}

bt_fault bt_cuda_attention_rope_backward(const bt_attention_rope_backward_args *given,
                                         const bt_launch *launch)
{
    bt_attention_rope_backward_args args = *given;
    BT_PASS_FAULT(bt_attention_resolve(&args.attention.forward));
    BT_PASS_FAULT(bt_rope_resolve(&args.rope));
    if (bt::sm90::attention::serves(args, launch))
        return bt::sm90::attention::backward(args.attention, launch, &args.rope);
    BT_PASS_FAULT(bt_cuda_attention_backward(&args.attention, launch));
    return bt_cuda_rope(&args.rope, launch);
}
