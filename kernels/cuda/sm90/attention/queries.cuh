/* What the two passes share whose resident tokens are queries, and which stream keys and values. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_QUERIES_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_QUERIES_CUH

#include "kernels/cuda/sm90/attention/pipeline.cuh"

namespace bt::sm90::attention
{

/* A query's mask and dropout key. */
struct alignas(16) QueryExtras {
    Window window;
    uint64_t dropout_key;

    static BT_DEVICE QueryExtras of(const bt_attention_args &args, Head head, int query)
    {
        return {Window::of(args, head.sample, query), head.dropout_key(args, query)};
    }
};

struct Nothing {
};

template <typename S>
struct QueryPass : S {
    struct Stage {
        typename S::Rows keys, values;
    };
    using StageStats = Nothing;
    using Results = EpilogueStaging<typename S::T, S::SLOTS == 1 ? S::Rows::PANELS : 1>;

    template <typename Parameters>
    static __host__ BT_DEVICE int heads(const Parameters &parameters)
    {
        return parameters.args.batch * parameters.args.heads * parameters.args.group;
    }

    static __host__ BT_DEVICE int resident_tokens(const bt_attention_args &args)
    {
        return args.sequence;
    }

    /* Tiles are counted from the end, so that a partial one has the fewest keys. */
    template <typename Parameters>
    static BT_DEVICE Item plan(const Parameters &parameters, int index, int rank)
    {
        const bt_attention_args &args = parameters.args;
        const Head head = Head::of(args, index);
        const int first = bt_round_up(args.sequence, TOKENS) - (rank + 1) * S::ROWS;
        int start = 0;
        if constexpr (S::EXTRAS) {
            const int top = max(first, 0), offset = args.query_offset;
            if (args.positions) {
                const int32_t *positions = args.positions + head.sample * args.sequence;
                start = top;
#pragma unroll
                for (int i = 0; i < S::ROWS; i += WARP) {
                    const int query = min(top + i + int(threadIdx.x % WARP),
                                          min(first + S::ROWS, int(args.sequence)) - 1);
                    start = min(start, query - __ldg(positions + query));
                }
                start = __reduce_min_sync(ALL_LANES, start) + offset;
            }
            start = max(start, bt_window_start(args.window, top + offset + 1)) / TOKENS * TOKENS;
        }
        return {head, index, first, start, steps_until(args, start, first + S::ROWS)};
    }

    template <typename Parameters>
    static BT_DEVICE Span span(const Parameters &parameters, const Item &item, int first)
    {
        return {steps_before_window(parameters.args, item, first),
                steps_until(parameters.args, item.start, first + TOKENS)};
    }

    template <typename Parameters>
    static BT_DEVICE void load_stage(const Parameters &parameters, Head head, int key, Stage &stage,
                                     Nothing &, Barrier &full)
    {
        full.arrive_expecting(sizeof stage);
        stage.keys.load(parameters.k, head.shared(), key, full);
        stage.values.load(parameters.v, head.shared(), key, full);
    }

    template <typename Parameters>
    static BT_DEVICE void advance(const Parameters &, const Item &, Head &, int &key)
    {
        key += TOKENS;
    }

  protected:
    const bt_attention_args &args;
    const Head head;
    const int index, first;
    const int last_whole; /* the last step that needs no mask, without EXTRAS */
    int key;              /* of the step that is weighed next */
    QueryExtras extras[2];

    BT_DEVICE QueryPass(const bt_attention_args &arguments, const Item &item, int part)
        : args(arguments), head(item.head), index(item.index), first(item.first + part * TOKENS),
          last_whole((args.causal ? first : int(args.sequence)) - TOKENS),
          key(item.start + steps_before_window(arguments, item, first) * TOKENS)
    {
        if constexpr (S::EXTRAS)
            for (int row = 0; row < 2; row++)
                extras[row] = QueryExtras::of(args, head, first + thread_row(row));
    }

    /* The warpgroup of the queries from `first` on skips the steps before their sliding window. */
    static BT_DEVICE int steps_before_window(const bt_attention_args &args, const Item &item,
                                             int first)
    {
        const int window = S::EXTRAS ? args.window : 0;
        const int key = bt_window_start(window, first + int(args.query_offset) + 1);
        return window ? min(max(key - item.start, 0) / TOKENS, item.steps - 1) : 0;
    }

    /* Sets the scores of unseen keys to minus infinity. */
    BT_DEVICE void mask(Sums<TOKENS> &scores) const
    {
        const int own_key = key + thread_column(), sequence = args.sequence;
        if constexpr (S::EXTRAS) {
            if (!__all_sync(ALL_LANES, extras[0].window.holds_all(key, TOKENS) &&
                                           extras[1].window.holds_all(key, TOKENS)))
                scores.each([&](int i, int row, int column) {
                    if (!extras[row].window.holds(own_key + column))
                        scores[i] = -INFINITY;
                });
        } else if (__builtin_expect(key > last_whole, 0)) {
            scores.each([&](int i, int row, int column) {
                if (column > (args.causal ? first + thread_row(row) : sequence - 1) - own_key)
                    scores[i] = -INFINITY;
            });
        }
    }

    BT_DEVICE void drop(Sums<TOKENS> &x) const
    {
        if (!S::EXTRAS || args.dropout.rate == 0)
            return;
        const Dropout dropout(args);
        x.each([&](int i, int row, int column) {
            x[i] *= dropout.factor(extras[row].dropout_key, key + thread_column() + column);
        });
    }

  private:
    static BT_DEVICE int steps_until(const bt_attention_args &args, int start, int end_of_queries)
    {
        const int keys = S::EXTRAS ? args.key_sequence : args.sequence;
        const int end =
            S::EXTRAS ? min(end_of_queries + int(args.query_offset), keys) : end_of_queries;
        return ((args.causal ? end : keys) - start + TOKENS - 1) / TOKENS;
    }
};

} // namespace bt::sm90::attention

#endif
