/* Where dS is not stored, the first backward pass: dq, and each query's logsumexp and delta. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_QUERY_GRADIENTS_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_QUERY_GRADIENTS_CUH

#include "kernels/cuda/sm90/attention/backward.cuh"

namespace bt::sm90::attention
{

template <typename S>
class QueryGradientPass : public QueryPass<S>
{
    using Base = QueryPass<S>;
    using Base::args, Base::first, Base::head;
    using Rows = typename S::Rows;
    static_assert(S::HELD, "the deltas are found from registers");

  public:
    static constexpr int SCORINGS = 2;
    using Parameters = BackwardParameters;
    struct Slot {
        Rows queries[S::GROUPS], out[S::GROUPS], d_out[S::GROUPS];
    };
    struct SlotStats {
        float logsumexp[S::ROWS];
    };

    static BT_DEVICE void load_slot(const Parameters &parameters, const Item &item, Slot &slot,
                                    Barrier &full)
    {
        for (int part = 0, query = item.first; part < S::GROUPS; part++, query += TOKENS) {
            slot.queries[part].load(parameters.q, item.head, query, full);
            slot.out[part].load(parameters.out, item.head, query, full);
            slot.d_out[part].load(parameters.d_out, item.head, query, full);
        }
    }

    static BT_DEVICE void write_stats(const bt_attention_args &args, const Item &item,
                                      SlotStats &stats)
    {
        const float *logsumexp = args.logsumexp + item.head.first_row(args);
#pragma unroll
        for (int i = 0; i < S::ROWS; i += WARP) {
            const int row = i + threadIdx.x % WARP, query = item.first + row;
            const bool inside = query >= 0 && query < int(args.sequence);
            stats.logsumexp[row] = inside ? __ldg(logsumexp + query) * LOG2_E : INFINITY;
        }
    }

    BT_DEVICE QueryGradientPass(const Parameters &given, const Item &item, int part,
                                const Slot &slot, const SlotStats &stats)
        : Base(given.args, item, part), parameters(given),
          positions(given.rope.positions_at(args, head.sample, first))
    {
        queries.load(slot.queries[part]);
        d_out.load(slot.d_out[part]);
        out.load(slot.out[part]);
        for (int row = 0; row < 2; row++)
            logsumexp[row] = stats.logsumexp[part * TOKENS + thread_row(row)];
    }

    BT_DEVICE void start_scoring(const typename Base::Stage &stage)
    {
        start_scores(scores, queries, stage.keys);
        start_scores(d_scores, d_out, stage.values);
    }

    BT_DEVICE void start_mixing(const typename Base::Stage &stage)
    {
        start_mix(dq, weights, stage.keys);
    }

    BT_DEVICE void prepare(const Nothing &, bool first_step)
    {
        if (first_step) {
            find_deltas();
            leave_stats();
            __syncwarp();
            dq = {};
            dq.pin();
        }
    }

    BT_DEVICE void weigh(const Nothing &, bool)
    {
        scores.pin();
        Base::mask(scores);
        scores.each([&](int i, int row, int) {
            scores[i] = fast_exp2(scores[i] * (args.scale * LOG2_E) - logsumexp[row]);
        });
        scores.pin();
    }

    BT_DEVICE void pin_result()
    {
        dq.pin();
        weights.pin();
    }

    BT_DEVICE void round_weights(const Nothing &)
    {
        d_scores.pin();
        Base::drop(d_scores);
        scores.each([&](int i, int row, int) { scores[i] *= d_scores[i] - deltas[row]; });
        weights.round(scores);
        weights.pin();
        Base::key += TOKENS;
    }

    BT_DEVICE void finish(typename Base::Results &staging)
    {
        parameters.rope.finish(dq, args.scale, positions);
        staging.send(dq, parameters.dq, head, first);
    }

  private:
    const Parameters &parameters;
    const int2 positions;
    typename S::Resident queries, d_out, out;
    Sums<TOKENS> scores, d_scores;
    typename S::Weights weights;
    Sums<S::WIDTH> dq;
    float logsumexp[2], deltas[2] = {};

    BT_DEVICE void leave_stats()
    {
        auto &stats = *parameters.stats<S::EXTRAS>(Base::index, first);
        const int row = threadIdx.x % QUAD, query = thread_row(row);
        if (row >= 2)
            return;
        stats.logsumexp[stats.place_of(query)] = row == 0 ? logsumexp[0] : logsumexp[1];
        stats.deltas[stats.place_of(query)] = row == 0 ? deltas[0] : deltas[1];
        if constexpr (S::EXTRAS)
            stats.extras[query] = row == 0 ? Base::extras[0] : Base::extras[1];
    }

    BT_DEVICE void find_deltas()
    {
#pragma unroll
        for (int i = 0; i < 4 * out.SLICES; i++) {
            const uint32_t x = out.slice(i / 4).word[i % 4], y = d_out.slice(i / 4).word[i % 4];
            if constexpr (is_bf16<typename S::T>)
                deltas[i % 2] +=
                    unpack_bf16(x).x * unpack_bf16(y).x + unpack_bf16(x).y * unpack_bf16(y).y;
            else
                deltas[i % 2] += __uint_as_float(x) * __uint_as_float(y);
        }
        deltas[0] = warp_sum<QUAD>(deltas[0]);
        deltas[1] = warp_sum<QUAD>(deltas[1]);
        if constexpr (S::EXTRAS)
            subtract_logsumexp_gradient();
    }

    BT_DEVICE void subtract_logsumexp_gradient()
    {
        if (!parameters.d_logsumexp)
            return;
#pragma unroll
        for (int row = 0; row < 2; row++)
            if (const int query = first + thread_row(row); query < int(args.sequence))
                deltas[row] -= parameters.d_logsumexp[Base::index * args.sequence + query];
    }
};

} // namespace bt::sm90::attention

#endif
