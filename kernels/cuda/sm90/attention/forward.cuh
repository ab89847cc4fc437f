/* FlashAttention's forward pass: out = softmax(q k^T) v. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_FORWARD_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_FORWARD_CUH

#include "kernels/cuda/sm90/attention/queries.cuh"

namespace bt::sm90::attention
{

struct ForwardParameters {
    CUtensorMap q, k, v, out;
    bt_attention_args args;
};

/* Online softmax with lazy rescaling. Weights are taken relative to a base for each row. It need
 * not be the row's maximum, as bf16 has the range of fp32: it is the first step's, and moves only
 * when weights grow very large. Most steps thus look for no maximum and rescale nothing. */
template <typename S>
class ForwardPass : public QueryPass<S>
{
    using Base = QueryPass<S>;
    using Base::args, Base::first, Base::head, Base::index;
    static_assert(S::ORDER != Order::OVERLAPPED, "weigh() writes the operands of the mix");
    static constexpr float LARGE = 0x1p24f;

  public:
    static constexpr int SCORINGS = 1;
    using Parameters = ForwardParameters;
    using SlotStats = Nothing;
    struct Slot {
        typename S::Rows queries[S::GROUPS];
    };

    static BT_DEVICE void load_slot(const Parameters &parameters, const Item &item, Slot &slot,
                                    Barrier &full)
    {
        for (int part = 0; part < S::GROUPS; part++)
            slot.queries[part].load(parameters.q, item.head, item.first + part * TOKENS, full);
    }

    static BT_DEVICE void write_stats(const bt_attention_args &, const Item &, Nothing &)
    {
    }

    BT_DEVICE ForwardPass(const Parameters &parameters, const Item &item, int part,
                          const Slot &slot, const Nothing &)
        : Base(parameters.args, item, part), target(parameters.out)
    {
        queries.load(slot.queries[part]);
    }

    BT_DEVICE void start_scoring(const typename Base::Stage &stage)
    {
        start_scores(scores, queries, stage.keys);
    }

    BT_DEVICE void start_mixing(const typename Base::Stage &stage)
    {
        start_mix(out, weights, stage.values);
    }

    BT_DEVICE void prepare(const Nothing &, bool)
    {
    }

    BT_DEVICE void weigh(const Nothing &, bool first_step)
    {
        scores.pin();
        Base::mask(scores);
        float added[2];
        if (first_step)
            move_bases(first_step);
        exponentiate(added);
        if (__builtin_expect(
                !first_step && __any_sync(ALL_LANES, fmaxf(added[0], added[1]) > LARGE), 0)) {
            scores.pin();
            move_bases(first_step);
            exponentiate(added);
        }
        sums[0] += added[0];
        sums[1] += added[1];
        Base::key += TOKENS;
        pin_result();
    }

    BT_DEVICE void pin_result()
    {
        out.pin();
        weights.pin();
    }

    /* Done in weigh(), which keeps the scores until it knows that the bases can stay. */
    BT_DEVICE void round_weights(const Nothing &)
    {
    }

    BT_DEVICE void finish(typename Base::Results &staging)
    {
        const float2 factors = normalise();
        const float upper = sums[0], lower = sums[1];
        out.scale(factors.x, factors.y);
        staging.send(out, target, head, first);

        const int row = threadIdx.x % QUAD, query = first + thread_row(row);
        const int sequence = args.sequence;
        const float logsumexp =
            (row == 0 ? bases[0] : bases[1]) + __log2f(row == 0 ? upper : lower);
        if (row < 2 && query < sequence)
            args.logsumexp[int64_t(index) * sequence + query] = logsumexp * LN_2;
        __syncwarp();
    }

  protected:
    const CUtensorMap &target;
    typename S::Resident queries;
    Sums<TOKENS> scores;
    typename S::Weights weights;
    Sums<S::WIDTH> out = {};
    float bases[2] = {-FLT_MAX, -FLT_MAX}; /* finite, as a row may see no key in its first steps */
    float sums[2] = {};

    /* Completes both rows' sums, and returns the factors that turn `out` into a weighted mean. */
    BT_DEVICE float2 normalise()
    {
        float shrink[2] = {1, 1};
#pragma unroll
        for (int row = 0; row < 2; row++) {
            sums[row] = warp_sum<QUAD>(sums[row]);
            if (S::EXTRAS && args.sinks)
                shrink[row] = head.add_sink(args, bases[row], sums[row]);
        }
        return {__fdividef(shrink[0], sums[0]), __fdividef(shrink[1], sums[1])};
    }

    BT_DEVICE void move_bases(bool first_step)
    {
        float maxima[2] = {-INFINITY, -INFINITY}, shrink[2];
        scores.each([&](int i, int row, int) { maxima[row] = fmaxf(maxima[row], scores[i]); });
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const float base =
                fmaxf(bases[row], warp_max<QUAD>(maxima[row]) * (args.scale * LOG2_E));
            shrink[row] = fast_exp2(bases[row] - base);
            sums[row] *= shrink[row];
            bases[row] = base;
        }
        if (!first_step)
            out.scale(shrink[0], shrink[1]);
    }

    BT_DEVICE void exponentiate(float (&added)[2])
    {
        Sums<TOKENS> powers;
        scores.each([&](int i, int row, int column) {
            powers[i] = fast_exp2(scores[i] * (args.scale * LOG2_E) - bases[row]);
            added[row] = column == 0 ? powers[i] : added[row] + powers[i];
        });
        Base::drop(powers);
        weights.round(powers);
    }
};

inline bt_fault describe(ForwardParameters &parameters, const bt_attention_args &args)
{
    parameters.args = args;
    BT_PASS_FAULT(map_heads(&parameters.q, args, bt_like_q(&args, args.q), args.group));
    BT_PASS_FAULT(map_heads(&parameters.k, args, bt_like_k(&args, args.k), 1));
    BT_PASS_FAULT(map_heads(&parameters.v, args, bt_like_v(&args, args.v), 1));
    return map_heads(&parameters.out, args, bt_like_out(&args, args.out), args.group, Use::RESULT);
}

} // namespace bt::sm90::attention

#endif
