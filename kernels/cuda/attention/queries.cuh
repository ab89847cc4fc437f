/* A block whose resident tokens are queries, and which streams their keys and values. */
#ifndef BT_KERNELS_CUDA_ATTENTION_QUERIES_CUH
#define BT_KERNELS_CUDA_ATTENTION_QUERIES_CUH

#include "kernels/cuda/attention/warp.cuh"

namespace bt::attention
{

template <typename W>
struct KeyStream {
    typename W::Streamed keys[2], values[2];
    int earliest[THREADS / 32];
};

template <typename W>
struct QueryBlock : W {
    using T = typename W::T;

    const bt_attention_args &args;
    Head head;
    int first;
    Window windows[W::LANE_ROWS];
    uint64_t dropout_keys[W::LANE_ROWS];

    static int64_t count(const bt_attention_args &args)
    {
        return args.batch * args.heads * args.group * bt_ceil_div(args.sequence, W::RESIDENT);
    }

    /* A head's late queries see the most keys, so they start first. */
    __device__ explicit QueryBlock(const bt_attention_args &arguments) : args(arguments)
    {
        const int tiles = bt_ceil_div(args.sequence, W::RESIDENT);
        head = Head::of(args, blockIdx.x / tiles);
        first = (tiles - 1 - blockIdx.x % tiles) * W::RESIDENT;
#pragma unroll
        for (int row = 0; row < W::LANE_ROWS; row++) {
            windows[row] = Window::of(args, head.sample, query(row));
            dropout_keys[row] = head.dropout_key(args, query(row));
        }
    }

    __device__ int query(int row) const
    {
        return first + W::resident(row);
    }

    __device__ Rows<T> rows(const bt_attention_operand &x) const
    {
        return {x, head};
    }

    /* Sets the scores of unseen keys to minus infinity. */
    __device__ void mask(typename W::Scores &scores, int key) const
    {
        bool whole = true;
#pragma unroll
        for (const Window &window : windows)
            whole &= window.holds_all(key, W::STEP);
        if (!whole)
            scores.each([&](int row, int column) {
                if (!windows[row].holds(key + W::streamed(column)))
                    scores(row, column) = -INFINITY;
            });
    }

    __device__ void drop(typename W::Scores &scores, int key) const
    {
        if (args.dropout.rate == 0)
            return;
        const Dropout dropout(args);
        scores.each([&](int row, int column) {
            scores(row, column) *= dropout.factor(dropout_keys[row], key + W::streamed(column));
        });
    }

    /* Calls step(first key, keys, values) for each step in which the warp sees a key. */
    template <typename Step>
    __device__ void stream(KeyStream<W> &stream, Step step) const
    {
        const Rows<T> keys(bt_like_k(&args, args.k), head.shared()),
            values(bt_like_v(&args, args.v), head.shared());
        const int end = args.causal ? min(first + int(args.query_offset) + W::RESIDENT, keys.count)
                                    : keys.count;
        /* The first round only loads. */
        const int start = earliest_key(stream.earliest) / W::STEP * W::STEP;
        for (int key = start - W::STEP, stage = 0; key < end; key += W::STEP, stage ^= 1) {
            if (key >= start) {
                await_loads();
                __syncthreads();
            }
            if (key + W::STEP < end) {
                stream.keys[stage ^ 1].load(keys, key + W::STEP);
                stream.values[stage ^ 1].load(values, key + W::STEP);
            }
            bool seen = false;
#pragma unroll
            for (const Window &window : windows)
                seen |= window.holds_any(key, W::STEP);
            if (__any_sync(ALL_LANES, seen))
                step(key, stream.keys[stage], stream.values[stage]);
        }
    }

  private:
    __device__ int earliest_key(int (&of_warp)[THREADS / 32]) const
    {
        if (!args.positions && !args.window)
            return 0;
        int key = first + int(args.query_offset);
#pragma unroll
        for (const Window &window : windows)
            key = min(key, window.first);
        key = __reduce_min_sync(ALL_LANES, key);
        if (W::lane == 0)
            of_warp[threadIdx.x / 32] = key;
        __syncthreads();
        for (int other : of_warp)
            key = min(key, other);
        return key;
    }
};

} // namespace bt::attention

#endif
