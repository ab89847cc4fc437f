/* FlashAttention for heads of up to 256 columns, where one result fills half of a thread's
 * registers and one tile a seventh of shared memory. It also serves the soft cap.
 *
 * So each of out, dq, dk and dv has a pass of its own, and all four have one form. Where dS is
 * stored, the pass for dv makes it, and dq and dk are plain GEMMs (stored_ds.cuh). A block keeps
 * 128 tokens resident and streams the tokens that they meet through a ring of single tiles. Each
 * warpgroup runs its GEMMs and its softmax in turn; the other keeps the tensor cores busy. */
#include "kernels/cuda/sm90/attention/forward.cuh"
#include "kernels/cuda/sm90/attention/key_gradients.cuh"
#include "kernels/cuda/sm90/attention/stored_ds.cuh"
#include "kernels/cuda/sm90/attention/wide.cuh"
#include "kernels/cuda/vector.cuh"

namespace bt::sm90::attention
{
namespace
{

constexpr int HEADS_IN_FLIGHT = 8; /* so that their keys and values stay in the L2 cache */

/* It lends this file the other passes' planning of items. */
using Planned = Shape<bf16, BT_MAX_HEAD_DIM, true, 2, false, 1, 1, Order::TOGETHER>;
using Stats = QueryStats<false>;

enum class Result { OUT, DQ, DK, DV, DV_AND_DS };

/* The padded head_dims of q and k and of v, and whether scores are capped. */
template <int KEY_WIDTH_, int VALUE_WIDTH_, bool CAPPED_>
struct Form {
    static constexpr int KEY_WIDTH = KEY_WIDTH_, VALUE_WIDTH = VALUE_WIDTH_;
    static constexpr bool CAPPED = CAPPED_;
};

template <typename F, Result RESULT>
struct Pass {
    static constexpr bool KEYS_RESIDENT = RESULT != Result::OUT && RESULT != Result::DQ;
    static constexpr bool GRADIENT_OF_SCORES = RESULT != Result::OUT && RESULT != Result::DV;
    static constexpr int RESIDENTS = GRADIENT_OF_SCORES ? 2 : 1;
    using Rows = Tile<bf16, F::KEY_WIDTH>;
    static constexpr int TILES = std::min<int>((224 << 10) / sizeof(Rows) - 2 * RESIDENTS, 8);
    using Parameters =
        std::conditional_t<RESULT == Result::OUT, ForwardParameters, BackwardParameters>;
    using Plan = std::conditional_t<KEYS_RESIDENT, KeyGradientPass<Planned>, QueryPass<Planned>>;

    struct Storage {
        Rows resident[RESIDENTS][Planned::GROUPS], tiles[TILES];
        Stats stats[TILES];
        Channel<TILES> ring;
        Barrier loaded;
    };

    /* Side 0 is queries and keys, whose GEMM gives the scores. Side 1 is d_out and values,
     * which may fill only the first panels of a tile. */
    template <int SIDE>
    using Side = Tile<bf16, SIDE == 0 ? F::KEY_WIDTH : F::VALUE_WIDTH>;
    static constexpr int SCORED = RESULT == Result::DQ || RESULT == Result::DK, MIXED = !SCORED;
    static constexpr int RESULT_WIDTH = MIXED == 0 ? F::KEY_WIDTH : F::VALUE_WIDTH;

    template <int SIDE>
    static BT_DEVICE Side<SIDE> &as_side(Rows &tile)
    {
        return reinterpret_cast<Side<SIDE> &>(tile);
    }

    static BT_DEVICE const CUtensorMap &map_of(const Parameters &parameters, int side, bool keys)
    {
        if constexpr (RESULT != Result::OUT)
            if (!keys && side == 1)
                return parameters.d_out;
        return !keys ? parameters.q : side == 0 ? parameters.k : parameters.v;
    }

    static BT_DEVICE const CUtensorMap &target_of(const Parameters &parameters)
    {
        if constexpr (RESULT == Result::OUT)
            return parameters.out;
        else
            return RESULT == Result::DQ   ? parameters.dq
                   : RESULT == Result::DK ? parameters.dk
                                          : parameters.dv;
    }

    template <int SIDE>
    static BT_DEVICE void load_resident(const Parameters &parameters, const Item &item,
                                        Storage &storage)
    {
        for (int part = 0; part < Planned::GROUPS; part++)
            as_side<SIDE>(storage.resident[SIDE][part])
                .load(map_of(parameters, SIDE, KEYS_RESIDENT),
                      KEYS_RESIDENT ? item.head.shared() : item.head, item.first + part * TOKENS,
                      storage.loaded);
    }

    template <int SIDE>
    static BT_DEVICE void load_tile(const Parameters &parameters, Head head, int token,
                                    Ring<TILES> &place, Storage &storage)
    {
        constexpr bool WITH_STATS = KEYS_RESIDENT && SIDE == MIXED;
        auto &tile = as_side<SIDE>(storage.tiles[place.stage]);
        Barrier &full = storage.ring.claim(place);
        full.arrive_expecting(sizeof tile + WITH_STATS * sizeof(Stats));
        tile.load(map_of(parameters, SIDE, !KEYS_RESIDENT), KEYS_RESIDENT ? head : head.shared(),
                  token, full);
        if constexpr (WITH_STATS) {
            const bt_attention_args &args = parameters.args;
            const int index =
                (head.sample * int(args.heads) + head.head) * int(args.group) + head.member;
            load_object(storage.stats[place.stage], parameters.template stats<false>(index, token),
                        full);
        }
        place.advance();
    }

    /* A step's first tile is only scored, and its second is the one that is mixed. */
    static BT_DEVICE void load(const Parameters &parameters, const Item &item, Storage &storage)
    {
        storage.loaded.arrive_expecting(Planned::GROUPS *
                                        (sizeof(Rows) + (RESIDENTS - 1) * sizeof(Side<1>)));
        load_resident<0>(parameters, item, storage);
        if constexpr (RESIDENTS == 2)
            load_resident<1>(parameters, item, storage);
        Ring<TILES> place;
        Head head = item.head;
        for (int step = 0, token = item.start; step < item.steps; step++) {
            load_tile<SCORED>(parameters, head, token, place, storage);
            load_tile<MIXED>(parameters, head, token, place, storage);
            Plan::advance(parameters, item, head, token);
        }
    }
};

/* A warpgroup's 64 resident tokens, and their result. */
template <typename F, Result RESULT>
class Consumer
{
    using P = Pass<F, RESULT>;

  public:
    BT_DEVICE Consumer(const typename P::Parameters &given, const Item &planned,
                       typename P::Storage &shared, int own_part)
        : parameters(given), args(given.args), item(planned), storage(shared), part(own_part),
          first(planned.first + own_part * TOKENS)
    {
    }

    BT_DEVICE void run()
    {
        const bool inside = first >= 0 && first < P::Plan::resident_tokens(args);
        const Span span = inside ? P::Plan::span(parameters, item, first) : Span{0, 0};
        if constexpr (!P::KEYS_RESIDENT)
            if (inside)
                read_query_stats();
        storage.loaded.wait(0);
        Head head = item.head;
        skip(span.begin);
        int token = item.start;
        for (int step = 0; step < span.begin; step++)
            P::Plan::advance(parameters, item, head, token);
#pragma unroll 1
        for (int step = span.begin; step < span.end; step++) {
            if constexpr (RESULT == Result::DV_AND_DS)
                work_and_store(token);
            else
                work(token);
            P::Plan::advance(parameters, item, head, token);
        }
        skip(item.steps - span.end);
        if (inside)
            finish();
    }

  private:
    const typename P::Parameters &parameters;
    const bt_attention_args &args;
    const Item &item;
    typename P::Storage &storage;
    const int part, first;
    Ring<P::TILES> place;
    Sums<P::RESULT_WIDTH> result = {};
    /* Of the thread's two rows, where those are queries. Forward, a base is a running maximum, and
     * backward the logsumexp; both are in base 2. */
    Window windows[2];
    float bases[2] = {-FLT_MAX, -FLT_MAX}, sums[2] = {}, deltas[2];

    BT_DEVICE void read_query_stats()
    {
#pragma unroll
        for (int row = 0; row < 2; row++) {
            windows[row] = Window::of(args, item.head.sample, first + thread_row(row));
            if constexpr (RESULT == Result::DQ) {
                const Stats &stats = *parameters.template stats<false>(item.index, first);
                bases[row] = stats.logsumexp[Stats::place_of(thread_row(row))];
                deltas[row] = stats.deltas[Stats::place_of(thread_row(row))];
            }
        }
    }

    BT_DEVICE void skip(int steps)
    {
#pragma unroll 1
        for (int tile = 0; tile < 2 * steps; tile++, place.advance()) {
            storage.ring.await(place);
            storage.ring.release(place);
        }
    }

    BT_DEVICE Ring<P::TILES> next_tile()
    {
        const Ring<P::TILES> tile = place;
        storage.ring.await(tile);
        place.advance();
        return tile;
    }

    template <int SIDE>
    BT_DEVICE void score(Sums<TOKENS> &scores, Ring<P::TILES> tile)
    {
        const InPlace<bf16, SIDE == 0 ? F::KEY_WIDTH : F::VALUE_WIDTH> resident = {
            &P::template as_side<SIDE>(storage.resident[SIDE][part])};
        wgmma_fence();
        start_scores(scores, resident, P::template as_side<SIDE>(storage.tiles[tile.stage]));
    }

    /* The factor from what `scores` holds to a score in base 2. */
    BT_DEVICE float score_scale() const
    {
        return (F::CAPPED ? args.soft_cap : args.scale) * LOG2_E;
    }

    BT_DEVICE void work(int token)
    {
        Sums<TOKENS> scores, d_scores;
        const auto scored = next_tile();
        score<P::SCORED>(P::GRADIENT_OF_SCORES ? d_scores : scores, scored);
        const bool masks = needs_mask(token);
        const auto mixed = next_tile();
        if constexpr (P::GRADIENT_OF_SCORES)
            score<0>(scores, mixed);
        wgmma_wait<P::GRADIENT_OF_SCORES>();
        storage.ring.release(scored);
        wgmma_wait<0>();
        scores.pin();
        if constexpr (P::GRADIENT_OF_SCORES)
            d_scores.pin();
        if constexpr (F::CAPPED)
            cap(scores, d_scores, storage.stats[mixed.stage]);
        if (masks)
            mask(scores, token);
        if constexpr (RESULT == Result::OUT)
            raise_bases(scores);
        exponentiate(scores, storage.stats[mixed.stage]);
        if constexpr (P::GRADIENT_OF_SCORES)
            differentiate(scores, d_scores, storage.stats[mixed.stage]);
        Planned::Weights weights;
        start_mixing(weights, scores, mixed);
        end_mix(weights, mixed);
    }

    /* The probabilities are found while dP is multiplied, and dS while dv is. */
    BT_DEVICE void work_and_store(int token)
    {
        Sums<TOKENS> scores, d_scores;
        const auto scored = next_tile();
        score<0>(scores, scored);
        const bool masks = needs_mask(token);
        const auto mixed = next_tile();
        const Stats &stats = storage.stats[mixed.stage];
        score<1>(d_scores, mixed);
        wgmma_wait<1>();
        storage.ring.release(scored);
        scores.pin();
        if constexpr (F::CAPPED) {
            wgmma_wait<0>();
            d_scores.pin();
            cap(scores, d_scores, stats);
        }
        if (masks)
            mask(scores, token);
        exponentiate(scores, stats);
        Planned::Weights weights, d_weights;
        start_mixing(weights, scores, mixed);
        wgmma_wait<1>();
        d_scores.pin();
        differentiate(scores, d_scores, stats);
        d_weights.round(scores);
        parameters.store_ds(d_weights, stats.ds_row, first);
        end_mix(weights, mixed);
    }

    BT_DEVICE void start_mixing(Planned::Weights &weights, Sums<TOKENS> &scores,
                                Ring<P::TILES> mixed)
    {
        weights.round(scores);
        weights.pin();
        result.pin();
        wgmma_fence();
        start_mix(result, weights, P::template as_side<P::MIXED>(storage.tiles[mixed.stage]));
        wgmma_commit();
    }

    BT_DEVICE void end_mix(Planned::Weights &weights, Ring<P::TILES> mixed)
    {
        wgmma_wait<0>();
        result.pin();
        weights.pin();
        if constexpr (P::KEYS_RESIDENT)
            fence_async_shared(); /* the statistics were read with ordinary loads */
        storage.ring.release(mixed);
    }

    BT_DEVICE bool needs_mask(int token) const
    {
        bool sees_all = true;
#pragma unroll
        for (int i = 0; i < 2; i++)
            if constexpr (P::KEYS_RESIDENT)
                sees_all &=
                    Window::of(args, item.head.sample, token + i * WARP + threadIdx.x % WARP)
                        .holds_all(first, TOKENS);
            else
                sees_all &= windows[i].holds_all(token, TOKENS);
        return !__all_sync(ALL_LANES, sees_all);
    }

    BT_DEVICE void mask(Sums<TOKENS> &scores, int token) const
    {
        scores.each([&](int i, int row, int column) {
            const int streamed = token + thread_column() + column;
            const bool seen =
                P::KEYS_RESIDENT
                    ? Window::of(args, item.head.sample, streamed).holds(first + thread_row(row))
                    : windows[row].holds(streamed);
            scores[i] = seen ? scores[i] : -INFINITY;
        });
    }

    /* Turns q.k into the soft cap's tanh. Backward, `d_scores` loses its delta and takes the cap's
     * slope here, before the mask makes scores infinite. */
    BT_DEVICE void cap(Sums<TOKENS> &scores, Sums<TOKENS> &d_scores, const Stats &stats) const
    {
        const SoftCap<bf16> soft_cap(args);
        ColumnStats of_column;
        if constexpr (P::KEYS_RESIDENT && P::GRADIENT_OF_SCORES)
            of_column.load(stats.deltas);
        scores.each([&](int i, int row, int column) {
            const float t = scores[i] = soft_cap.tanh_of(scores[i]);
            if constexpr (P::GRADIENT_OF_SCORES)
                d_scores[i] = (d_scores[i] - (P::KEYS_RESIDENT ? of_column[column] : deltas[row])) *
                              (1 - t * t);
        });
    }

    /* Online softmax. A base may lag its row's maximum, so most steps rescale nothing. */
    BT_DEVICE void raise_bases(Sums<TOKENS> &scores)
    {
        constexpr float SLACK = 16;
        float maxima[2] = {-INFINITY, -INFINITY}, shrink[2];
        scores.each([&](int i, int row, int) { maxima[row] = fmaxf(maxima[row], scores[i]); });
        const float scale = score_scale();
        if (!__any_sync(ALL_LANES, maxima[0] * scale > bases[0] + SLACK ||
                                       maxima[1] * scale > bases[1] + SLACK))
            return;
#pragma unroll
        for (int row = 0; row < 2; row++) {
            const float base = fmaxf(bases[row], warp_max<QUAD>(maxima[row]) * scale);
            shrink[row] = fast_exp2(bases[row] - base);
            sums[row] *= shrink[row];
            bases[row] = base;
        }
        result.scale(shrink[0], shrink[1]);
    }

    /* Turns the scores into probabilities. */
    BT_DEVICE void exponentiate(Sums<TOKENS> &scores, const Stats &stats)
    {
        const float scale = score_scale();
        ColumnStats of_column;
        if constexpr (P::KEYS_RESIDENT)
            of_column.load(stats.logsumexp);
        scores.each([&](int i, int row, int column) {
            scores[i] =
                fast_exp2(scores[i] * scale - (P::KEYS_RESIDENT ? of_column[column] : bases[row]));
            if constexpr (RESULT == Result::OUT)
                sums[row] += scores[i];
        });
    }

    /* Turns the probabilities into dS. */
    BT_DEVICE void differentiate(Sums<TOKENS> &scores, Sums<TOKENS> &d_scores, const Stats &stats)
    {
        ColumnStats of_column;
        if constexpr (P::KEYS_RESIDENT && !F::CAPPED)
            of_column.load(stats.deltas);
        if constexpr (F::CAPPED)
            scores.each([&](int i, int, int) { scores[i] *= d_scores[i]; });
        else
            scores.each([&](int i, int row, int column) {
                scores[i] *= d_scores[i] - (P::KEYS_RESIDENT ? of_column[column] : deltas[row]);
            });
    }

    BT_DEVICE void finish()
    {
        if constexpr (RESULT == Result::OUT) {
            float upper = warp_sum<QUAD>(sums[0]), lower = warp_sum<QUAD>(sums[1]);
            const float upper_shrink = args.sinks ? item.head.add_sink(args, bases[0], upper) : 1;
            const float lower_shrink = args.sinks ? item.head.add_sink(args, bases[1], lower) : 1;
            result.scale(__fdividef(upper_shrink, upper), __fdividef(lower_shrink, lower));
            const int row = threadIdx.x % QUAD, query = first + thread_row(row);
            if (row < 2 && query < int(args.sequence))
                args.logsumexp[item.head.first_row(args) + query] =
                    ((row == 0 ? bases[0] : bases[1]) + __log2f(row == 0 ? upper : lower)) * LN_2;
        } else if constexpr (P::MIXED == 0) {
            result.scale(args.scale, args.scale);
        }
        /* The warpgroup's resident tile is free now, and stages the result. */
        named_sync(1 + part, WARPGROUP);
        using Staging = EpilogueStaging<bf16, P::Rows::PANELS>;
        const Head head = {item.head.sample, item.head.head,
                           P::KEYS_RESIDENT ? item.index : item.head.member};
        reinterpret_cast<Staging *>(&storage.resident[0][part])[warp_row() / WARP_ROWS].send(
            result, P::target_of(parameters), head, first);
        wait_stores_read<0>();
    }
};

/* Within a few heads at a time, the longest items go first. */
template <typename F, Result RESULT>
__global__ void __launch_bounds__(Planned::WORKERS + WARPGROUP, 1)
    run_wide_pass(const __grid_constant__ typename Pass<F, RESULT>::Parameters parameters)
{
    using P = Pass<F, RESULT>;
    extern __shared__ __align__(TILE_ALIGNMENT) char aligned_bytes[];
    auto &storage = *reinterpret_cast<typename P::Storage *>(aligned_bytes);
    if (threadIdx.x == 0) {
        storage.ring.init(1, Planned::WORKERS);
        storage.loaded.init(1);
        fence_barrier_init();
    }
    __syncthreads();
    await_inputs();

    const int tiles = bt_ceil_div(P::Plan::resident_tokens(parameters.args), Planned::ROWS);
    const int section = blockIdx.x / (tiles * HEADS_IN_FLIGHT) * HEADS_IN_FLIGHT;
    const int heads = min(HEADS_IN_FLIGHT, P::Plan::heads(parameters) - section);
    const int within = blockIdx.x - section * tiles, warp = warp_index();
    const Item item = P::Plan::plan(parameters, section + within % heads, within / heads).uniform();
    if (warp >= Planned::WORKERS / WARP) {
        shrink_registers<24>();
        if (warp == Planned::WORKERS / WARP && elect_one())
            P::load(parameters, item, storage);
    } else {
        grow_registers<240>();
        Consumer<F, RESULT>(parameters, item, storage, warp / (WARPGROUP / WARP)).run();
    }
}

template <typename F, Result RESULT>
bt_fault launch_wide(const typename Pass<F, RESULT>::Parameters &parameters,
                     const bt_launch *launch)
{
    constexpr size_t BYTES = sizeof(typename Pass<F, RESULT>::Storage);
    static_assert(BYTES <= 227 << 10, "more shared memory than a block can have");
    const int64_t blocks =
        Pass<F, RESULT>::Plan::heads(parameters) *
        bt_ceil_div(Pass<F, RESULT>::Plan::resident_tokens(parameters.args), Planned::ROWS);
    BT_PASS_FAULT(allow_shared_bytes(run_wide_pass<F, RESULT>, BYTES));
    launch_early(run_wide_pass<F, RESULT>, blocks, Planned::WORKERS + WARPGROUP, BYTES, launch,
                 parameters);
    return launch_fault();
}

template <typename Run>
bt_fault with_form(const bt_attention_args &args, Run run)
{
    if (args.soft_cap > 0)
        return args.width <= 128 ? run(Form<128, 128, true>{}) : run(Form<256, 256, true>{});
    const bool like_mla = args.width <= 192 && args.value_width <= 128;
    return like_mla ? run(Form<192, 128, false>{}) : run(Form<256, 256, false>{});
}

} // namespace

bt_fault wide_forward(const bt_attention_args &args, const bt_launch *launch)
{
    ForwardParameters parameters;
    BT_PASS_FAULT(describe(parameters, args));
    return with_form(args, [&](auto form) {
        return launch_wide<decltype(form), Result::OUT>(parameters, launch);
    });
}

bt_fault wide_backward(const BackwardParameters &parameters, const bt_launch *launch)
{
    write_stats(parameters, launch);
    return with_form(parameters.args, [&](auto form) {
        using F = decltype(form);
        if (parameters.ds.wave_heads)
            return each_wave(parameters, [&](const BackwardParameters &wave) {
                BT_PASS_FAULT((launch_wide<F, Result::DV_AND_DS>(wave, launch)));
                BT_PASS_FAULT(multiply_ds(wave, DsResult::DK, launch));
                return multiply_ds(wave, DsResult::DQ, launch);
            });
        BT_PASS_FAULT((launch_wide<F, Result::DQ>(parameters, launch)));
        BT_PASS_FAULT((launch_wide<F, Result::DK>(parameters, launch)));
        return launch_wide<F, Result::DV>(parameters, launch);
    });
}

} // namespace bt::sm90::attention
