/* The backward pass for dk and dv. Keys are resident, so scores are held key by query. The
 * steps go through each member of a split of the group before they move on to later queries. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_KEY_GRADIENTS_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_KEY_GRADIENTS_CUH

#include "kernels/cuda/sm90/attention/backward.cuh"

namespace bt::sm90::attention
{

template <typename S, bool STORES_DS = false>
class KeyGradientPass : public S
{
    using Rows = typename S::Rows;

  public:
    static constexpr int SCORINGS = 2;
    using Parameters = BackwardParameters;
    struct Slot {
        Rows keys[S::GROUPS], values[S::GROUPS];
    };
    struct Stage {
        Rows queries, d_out;
    };
    using Results = EpilogueStaging<typename S::T, 2>;
    using SlotStats = Nothing;
    using StageStats = QueryStats<S::EXTRAS>;

    static __host__ BT_DEVICE int heads(const Parameters &parameters)
    {
        return parameters.heads * parameters.splits;
    }

    static __host__ BT_DEVICE int resident_tokens(const bt_attention_args &args)
    {
        return args.key_sequence;
    }

    /* The item's head is the first of its split. */
    static BT_DEVICE Item plan(const Parameters &parameters, int index, int rank)
    {
        const bt_attention_args &args = parameters.args;
        const Head head =
            Head::of(args, parameters.first_head * int(args.group) + index * parameters.members);
        const int first = rank * S::ROWS;
        int start = args.causal ? first : 0, last = int(args.sequence) - 1;
        if constexpr (S::EXTRAS) {
            const QueryRange range = QueryRange::seeing(args, first, S::ROWS);
            start = range.first / TOKENS * TOKENS;
            last = range.last;
        }
        if (S::EXTRAS && args.positions) {
            const int32_t *positions = args.positions + head.sample * args.sequence;
            const int end = last + 1, keys_end = first + S::ROWS - int(args.query_offset);
            last = start;
#pragma unroll 4
            for (int query = start + threadIdx.x % WARP; query < end; query += WARP)
                last = query - __ldg(positions + query) < keys_end ? query : last;
            last = __reduce_max_sync(ALL_LANES, last);
        }
        return {head, index % parameters.splits, first, start,
                ((last - start) / TOKENS + 1) * parameters.members};
    }

    static BT_DEVICE Span span(const Parameters &parameters, const Item &item, int first)
    {
        const int members = parameters.members;
        if (!S::EXTRAS)
            return {parameters.args.causal ? (first - item.start) / TOKENS * members : 0,
                    item.steps};
        const QueryRange range = QueryRange::seeing(parameters.args, first, TOKENS);
        const int end = min(((range.last - item.start) / TOKENS + 1) * members, item.steps);
        return {min((range.first - item.start) / TOKENS * members, end - members), end};
    }

    static BT_DEVICE void load_slot(const Parameters &parameters, const Item &item, Slot &slot,
                                    Barrier &full)
    {
        for (int part = 0, key = item.first; part < S::GROUPS; part++, key += TOKENS) {
            slot.keys[part].load(parameters.k, item.head.shared(), key, full);
            slot.values[part].load(parameters.v, item.head.shared(), key, full);
        }
    }

    static BT_DEVICE void write_stats(const bt_attention_args &, const Item &, Nothing &)
    {
    }

    static BT_DEVICE void load_stage(const Parameters &parameters, Head head, int query,
                                     Stage &stage, StageStats &stats, Barrier &full)
    {
        const bt_attention_args &args = parameters.args;
        const int index =
            (head.sample * int(args.heads) + head.head) * int(args.group) + head.member;
        full.arrive_expecting(sizeof stage + sizeof stats);
        stage.queries.load(parameters.q, head, query, full);
        stage.d_out.load(parameters.d_out, head, query, full);
        load_object(stats, parameters.stats<S::EXTRAS>(index, query), full);
    }

    static BT_DEVICE void advance(const Parameters &parameters, const Item &item, Head &head,
                                  int &query)
    {
        if (++head.member == item.head.member + parameters.members) {
            head.member = item.head.member;
            query += TOKENS;
        }
    }

    BT_DEVICE KeyGradientPass(const Parameters &given, const Item &item, int part, const Slot &slot,
                              const Nothing &)
        : parameters(given), head{item.head.sample, item.head.head, item.index},
          first(item.first + part * TOKENS), diagonal_steps(given.args.causal ? given.members : 0)
    {
        keys.load(slot.keys[part]);
        values.load(slot.values[part]);
    }

    BT_DEVICE void start_scoring(const Stage &stage)
    {
        start_first_scoring(stage);
        start_second_scoring(stage);
    }

    BT_DEVICE void start_first_scoring(const Stage &stage)
    {
        start_scores(scores, keys, stage.queries);
    }

    BT_DEVICE void start_second_scoring(const Stage &stage)
    {
        start_scores(d_scores, values, stage.d_out);
    }

    BT_DEVICE void start_mixing(const Stage &stage)
    {
        start_mix(dv, weights, stage.d_out);
        start_mix(dk, d_weights, stage.queries);
    }

    /* Shared memory is slow to answer while GEMMs read it, so statistics are asked for early. */
    BT_DEVICE void prepare(const StageStats &stats, bool first_step)
    {
        logsumexp.load(stats.logsumexp);
        if (first_step) {
            dk = dv = {};
            dk.pin();
            dv.pin();
        }
    }

    BT_DEVICE void weigh(const StageStats &stats, bool)
    {
        scores.pin();
        mask(stats);
        const float scale = parameters.args.scale * LOG2_E;
        scores.each([&](int i, int, int column) {
            scores[i] = fast_exp2(scores[i] * scale - logsumexp[column]);
        });
        deltas.load(stats.deltas);
        scores.pin();
    }

    BT_DEVICE void pin_result()
    {
        dk.pin();
        dv.pin();
        weights.pin();
        d_weights.pin();
    }

    BT_DEVICE void round_weights(const StageStats &stats)
    {
        d_scores.pin();
        differentiate(stats);
        weights.round(scores);
        d_weights.round(d_scores);
        if constexpr (STORES_DS)
            parameters.store_ds(d_weights, stats.ds_row, first);
        weights.pin();
        d_weights.pin();
    }

    BT_DEVICE void finish(Results &staging)
    {
        const int2 positions = parameters.rope.positions_at(parameters.args, head.sample, first);
        staging.template send<0>(dv, parameters.dv, head, first);
        parameters.rope.finish(dk, parameters.args.scale, positions);
        staging.template send<1>(dk, parameters.dk, head, first);
    }

  private:
    const Parameters &parameters;
    const Head head;
    const int first;
    int diagonal_steps; /* still to come */
    typename S::Resident keys, values;
    ColumnStats logsumexp, deltas;
    Sums<TOKENS> scores, d_scores;
    typename S::Weights weights, d_weights;
    Sums<S::WIDTH> dk, dv;

    BT_DEVICE void mask(const StageStats &stats)
    {
        if constexpr (S::EXTRAS) {
            const int lane = threadIdx.x % WARP;
            if (!__all_sync(ALL_LANES,
                            stats.extras[lane].window.holds_all(first, TOKENS) &&
                                stats.extras[WARP + lane].window.holds_all(first, TOKENS)))
                scores.each([&](int i, int row, int column) {
                    if (!stats.extras[thread_column() + column].window.holds(first +
                                                                             thread_row(row)))
                        scores[i] = -INFINITY;
                });
        } else if (__builtin_expect(diagonal_steps-- > 0, 0)) {
            scores.each([&](int i, int row, int column) {
                if (column < thread_row(row) - thread_column())
                    scores[i] = -INFINITY;
            });
        }
    }

    /* Drops weights, and turns the weights' gradients into the scores'. */
    BT_DEVICE void differentiate(const StageStats &stats)
    {
        if constexpr (S::EXTRAS) {
            const Dropout dropout(parameters.args);
            if (parameters.args.dropout.rate > 0)
                return scores.each([&](int i, int row, int column) {
                    const uint64_t key = stats.extras[thread_column() + column].dropout_key;
                    const float kept = dropout.factor(key, first + thread_row(row));
                    d_scores[i] = scores[i] * (d_scores[i] * kept - deltas[column]);
                    scores[i] *= kept;
                });
        }
        scores.each([&](int i, int, int column) {
            d_scores[i] = scores[i] * (d_scores[i] - deltas[column]);
        });
    }
};

} // namespace bt::sm90::attention

#endif
