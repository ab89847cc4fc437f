/* FlashAttention's backward pass for any GPU from Ampere on. One kernel owns queries and another
 * keys. Each computes the scores anew, so that no sum is shared between blocks. */
#include "kernels/cuda/attention/dispatch.cuh"
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/attention/queries.cuh"
#include "kernels/cuda/pending.cuh"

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
    const auto d_out = block.rows(dense_heads(args, backward.d_out));
    storage.queries.load(block.rows(args.q), block.first);
    storage.d_out.load(d_out, block.first);

    float logsumexp[W::LANE_ROWS], deltas[W::LANE_ROWS];
#pragma unroll
    for (int row = 0; row < W::LANE_ROWS; row++) {
        const bool inside = block.query(row) < args.sequence;
        const int64_t index = block.head.first_row(args) + block.query(row);
        logsumexp[row] = inside ? args.logsumexp[index] * LOG2_E : 0;
        deltas[row] = delta_of(block.rows(dense_heads(args, args.out)), d_out, block.query(row));
        if (inside && block.left == 0 && block.lane % 4 == 0)
            all_deltas[index] = deltas[row];
    }

    const float scale = args.scale * LOG2_E;
    typename W::Result dq;
    block.stream(storage.stream, [&](int key, auto &keys, auto &values) {
        auto scores = block.score(storage.queries, keys);
        auto d_scores = block.score(storage.d_out, values);
        scores.each([&](int row, int column) {
            scores(row, column) = scores(row, column) * scale - logsumexp[row];
        });
        block.mask(scores, key);
        block.drop(d_scores, key);
        scores.each([&](int row, int column) {
            d_scores(row, column) =
                fast_exp2(scores(row, column)) * (d_scores(row, column) - deltas[row]);
        });
        block.mix(dq, d_scores, keys);
    });
    dq.each([&](int row, int column) { dq(row, column) *= args.scale; });
    block.store(dq, storage.queries, block.rows(backward.dq), block.first);
}

/* What the block that owns a key must know of a streamed query. */
struct QueryFacts {
    float logsumexp, delta;
    Window window;
    uint64_t dropout_key;

    __device__ static QueryFacts of(const bt_attention_args &args, const float *deltas, Head head,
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
        QueryFacts facts[W::STEP];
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
        const Window &window = stage.facts[W::lane % W::STEP].window;
        if (!__any_sync(ALL_LANES, window.holds_any(first + W::top, W::ROWS)))
            return;
        const auto facts = [&](int column) -> auto &
        {
            return stage.facts[W::streamed(column)];
        };
        const float scale = args.scale * LOG2_E;

        auto weights = W::score(storage.keys, stage.queries);
        auto d_scores = W::score(storage.values, stage.d_out);
        weights.each([&](int row, int column) {
            weights(row, column) =
                fast_exp2(weights(row, column) * scale - facts(column).logsumexp * LOG2_E);
        });
        if (!__all_sync(ALL_LANES, window.holds_all(first + W::top, W::ROWS)))
            weights.each([&](int row, int column) {
                if (!facts(column).window.holds(first + W::resident(row)))
                    weights(row, column) = 0;
            });
        const auto differentiate = [&](int row, int column, float kept) {
            float &weight = weights(row, column), &d_score = d_scores(row, column);
            d_score = weight * (d_score * kept - facts(column).delta);
            weight *= kept;
        };
        if (args.dropout.rate > 0) {
            const Dropout dropout(args);
            weights.each([&](int row, int column) {
                differentiate(row, column,
                              dropout.factor(facts(column).dropout_key, first + W::resident(row)));
            });
        } else {
            weights.each([&](int row, int column) { differentiate(row, column, 1); });
        }
        W::mix(dv, weights, stage.d_out);
        W::mix(dk, d_scores, stage.queries);
    }
};

template <typename W>
__global__ void __launch_bounds__(THREADS)
    key_gradients(const __grid_constant__ bt_attention_backward_args backward, float *deltas)
{
    const bt_attention_args &args = backward.forward;
    auto &storage = shared_storage<KeyStorage<W>>();
    const int sequence = args.sequence, tiles = bt_ceil_div(sequence, W::RESIDENT);
    const Head owner = Head::of(args, blockIdx.x / tiles * args.group);
    KeyBlock<W> block{{}, args, storage, int(blockIdx.x % tiles * W::RESIDENT), {}, {}};
    storage.keys.load({args, args.k, owner}, block.first);
    storage.values.load({args, args.v, owner}, block.first);

    /* Each round loads the step at (head, query) and works on the one before. */
    const int start = args.causal ? block.first : 0;
    Head head = owner;
    for (int round = 0, query = start;; round++) {
        const bool more = head.member < args.group;
        auto &next = storage.stages[round % 2];
        QueryFacts facts;
        if (more) {
            next.queries.load({args, args.q, head}, query);
            next.d_out.load({args, dense_heads(args, backward.d_out), head}, query);
            if (threadIdx.x < W::STEP)
                facts = QueryFacts::of(args, deltas, head, query + threadIdx.x);
        }
        if (round > 0)
            block.step(storage.stages[(round + 1) % 2]);
        if (!more)
            break;
        if (threadIdx.x < W::STEP)
            next.facts[threadIdx.x] = facts;
        query += W::STEP;
        if (query >= sequence) {
            query = start;
            head.member++;
        }
        await_loads();
        __syncthreads();
    }
    block.dk.each([&](int row, int column) { block.dk(row, column) *= args.scale; });
    block.store(block.dk, storage.keys, {args, backward.dk, owner}, block.first);
    block.store(block.dv, storage.values, {args, backward.dv, owner}, block.first);
}

} // namespace
} // namespace bt::attention

bt_fault bt_cuda_attention_backward(const bt_attention_backward_args *given,
                                    const bt_launch *launch)
{
    bt_attention_backward_args resolved = *given, *args = &resolved;
    BT_PASS_FAULT(bt_attention_resolve(&args->forward));
    BT_PASS_FAULT(bt::pending_attention(args->forward));
    BT_REFUSE(args->d_logsumexp, "the gradient of attention's logsumexp");
    using namespace bt;
    using namespace bt::attention;
    if (sm90::attention::serves(*args, launch))
        return sm90::attention::backward(*args, launch);
    float *deltas = static_cast<float *>(launch->workspace);
    return with_instance(args->forward, [&](auto math, auto width) {
        using W = Warp<decltype(math), decltype(width)::value, 8 << 10>;
        const int64_t blocks = QueryBlock<W>::count(args->forward);
        BT_PASS_FAULT(start<QueryStorage<W>>(query_gradients<W>, blocks, launch, *args, deltas));
        return start<KeyStorage<W>>(key_gradients<W>, blocks / args->forward.group, launch, *args,
                                    deltas);
    });
}
