/* FlashAttention for heads of up to 256 columns, where one result fills half of a thread's
 * registers and one tile a seventh of shared memory.
 *
 * So each of out, dq, dk and dv has a pass of its own, and all four have one form. A block keeps
 * 128 tokens resident and streams the tokens that they meet through a ring of single tiles. Each
 * warpgroup runs its GEMMs and its softmax in turn; the other keeps the tensor cores busy. */
#include "kernels/cuda/sm90/attention/forward.cuh"
#include "kernels/cuda/sm90/attention/key_gradients.cuh"
#include "kernels/cuda/sm90/attention/wide.cuh"
#include "kernels/cuda/vector.cuh"

namespace bt::sm90::attention
{
namespace
{

constexpr int WIDTH = BT_MAX_HEAD_DIM;
constexpr int HEADS_IN_FLIGHT = 8; /* so that their keys and values stay in the L2 cache */

/* It lends this file the other passes' planning of items. */
using Planned = Shape<bf16, WIDTH, true, 2, false, 1, 1, Order::TOGETHER>;
using Rows = Planned::Rows;
using Stats = QueryStats<false>;

enum class Result { OUT, DQ, DK, DV };

template <Result RESULT>
struct Pass {
    static constexpr bool KEYS_RESIDENT = RESULT == Result::DK || RESULT == Result::DV;
    static constexpr bool GRADIENT_OF_SCORES = RESULT == Result::DQ || RESULT == Result::DK;
    static constexpr int RESIDENTS = GRADIENT_OF_SCORES ? 2 : 1, TILES = 7 - 2 * RESIDENTS;
    using Parameters =
        std::conditional_t<RESULT == Result::OUT, ForwardParameters, BackwardParameters>;
    using Plan = std::conditional_t<KEYS_RESIDENT, KeyGradientPass<Planned>, QueryPass<Planned>>;

    struct Storage {
        Rows resident[RESIDENTS][Planned::GROUPS], tiles[TILES];
        Stats stats[TILES];
        Channel<TILES> ring;
        Barrier loaded;
    };

    /* Side 0 is queries and keys, whose GEMM gives the scores. Side 1 is d_out and values. */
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

    /* A step's first tile is only scored, and its second is the one that is mixed. */
    static BT_DEVICE void load(const Parameters &parameters, const Item &item, Storage &storage)
    {
        const bt_attention_args &args = parameters.args;
        storage.loaded.arrive_expecting(sizeof storage.resident);
        for (int side = 0; side < RESIDENTS; side++)
            for (int part = 0; part < Planned::GROUPS; part++)
                storage.resident[side][part].load(map_of(parameters, side, KEYS_RESIDENT),
                                                  KEYS_RESIDENT ? item.head.shared() : item.head,
                                                  item.first + part * TOKENS, storage.loaded);
        Ring<TILES> place;
        Head head = item.head;
        for (int step = 0, token = item.start; step < item.steps; step++) {
            for (int second = 0; second < 2; second++, place.advance()) {
                Barrier &full = storage.ring.claim(place);
                const bool with_stats = KEYS_RESIDENT && second;
                full.arrive_expecting(sizeof(Rows) + with_stats * sizeof(Stats));
                storage.tiles[place.stage].load(
                    map_of(parameters, second != GRADIENT_OF_SCORES, !KEYS_RESIDENT),
                    KEYS_RESIDENT ? head : head.shared(), token, full);
                if constexpr (KEYS_RESIDENT)
                    if (second)
                        load_object(
                            storage.stats[place.stage],
                            parameters.template stats<false>(
                                (head.sample * int(args.heads) + head.head) * int(args.group) +
                                    head.member,
                                token),
                            full);
            }
            Plan::advance(parameters, item, head, token);
        }
    }
};

/* A warpgroup's 64 resident tokens, and their result. */
template <Result RESULT>
class Consumer
{
    using P = Pass<RESULT>;

  public:
    BT_DEVICE Consumer(const typename P::Parameters &given, const Item &planned,
                       typename P::Storage &shared, int own_part)
        : parameters(given), args(given.args), item(planned), storage(shared), part(own_part),
          first(planned.first + own_part * TOKENS)
    {
    }

    BT_DEVICE void run()
    {
        const bool inside = first >= 0 && first < int(args.sequence);
        const Span span = inside ? P::Plan::span(parameters, item, first) : Span{0, 0};
        if constexpr (!P::KEYS_RESIDENT)
            if (inside)
                read_query_facts();
        storage.loaded.wait(0);
        Head head = item.head;
        skip(span.begin);
        int token = item.start;
        for (int step = 0; step < span.begin; step++)
            P::Plan::advance(parameters, item, head, token);
#pragma unroll 1
        for (int step = span.begin; step < span.end; step++) {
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
    Sums<WIDTH> result = {};
    /* Of the thread's two rows, where those are queries. Forward, a base is a running maximum, and
     * backward the logsumexp; both are in base 2. */
    Window windows[2];
    float bases[2] = {-FLT_MAX, -FLT_MAX}, sums[2] = {}, deltas[2];

    BT_DEVICE void read_query_facts()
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

    BT_DEVICE void score(Sums<TOKENS> &scores, int side, Ring<P::TILES> tile)
    {
        wgmma_fence();
        start_scores(scores, InPlace<bf16, WIDTH>{&storage.resident[side][part]},
                     storage.tiles[tile.stage]);
    }

    BT_DEVICE void work(int token)
    {
        Sums<TOKENS> scores, d_scores;
        const auto scored = next_tile();
        score(P::GRADIENT_OF_SCORES ? d_scores : scores, P::GRADIENT_OF_SCORES, scored);
        const bool masks = needs_mask(token);
        const auto mixed = next_tile();
        if constexpr (P::GRADIENT_OF_SCORES)
            score(scores, 0, mixed);
        wgmma_wait<P::GRADIENT_OF_SCORES>();
        storage.ring.release(scored);
        wgmma_wait<0>();
        scores.pin();
        if constexpr (P::GRADIENT_OF_SCORES)
            d_scores.pin();
        if (masks)
            mask(scores, token);
        if constexpr (RESULT == Result::OUT)
            raise_bases(scores);
        weigh(scores, d_scores, storage.stats[mixed.stage]);

        Planned::Weights weights;
        weights.round(scores);
        weights.pin();
        result.pin();
        wgmma_fence();
        start_mix(result, weights, storage.tiles[mixed.stage]);
        wgmma_commit();
        wgmma_wait<0>();
        result.pin();
        weights.pin();
        if constexpr (P::KEYS_RESIDENT)
            fence_async_shared(); /* the notes were read with ordinary loads */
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

    /* Online softmax. A base may lag its row's maximum, so most steps rescale nothing. */
    BT_DEVICE void raise_bases(Sums<TOKENS> &scores)
    {
        constexpr float SLACK = 16;
        float maxima[2] = {-INFINITY, -INFINITY}, shrink[2];
        scores.each([&](int i, int row, int) { maxima[row] = fmaxf(maxima[row], scores[i]); });
        const float scale = args.scale * LOG2_E;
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

    /* Turns the scores into probabilities, or into their own gradients. */
    BT_DEVICE void weigh(Sums<TOKENS> &scores, Sums<TOKENS> &d_scores, const Stats &stats)
    {
        const float scale = args.scale * LOG2_E;
        ColumnStats of_column;
        if constexpr (P::KEYS_RESIDENT)
            of_column.load(stats.logsumexp);
        scores.each([&](int i, int row, int column) {
            scores[i] =
                fast_exp2(scores[i] * scale - (P::KEYS_RESIDENT ? of_column[column] : bases[row]));
            if constexpr (RESULT == Result::OUT)
                sums[row] += scores[i];
        });
        if constexpr (RESULT == Result::DK)
            of_column.load(stats.deltas);
        if constexpr (P::GRADIENT_OF_SCORES)
            scores.each([&](int i, int row, int column) {
                scores[i] *= d_scores[i] - (P::KEYS_RESIDENT ? of_column[column] : deltas[row]);
            });
    }

    BT_DEVICE void finish()
    {
        if constexpr (RESULT == Result::OUT) {
            const float upper = warp_sum<QUAD>(sums[0]), lower = warp_sum<QUAD>(sums[1]);
            result.scale(__fdividef(1, upper), __fdividef(1, lower));
            const int row = threadIdx.x % QUAD, query = first + thread_row(row);
            if (row < 2 && query < int(args.sequence))
                args.logsumexp[item.head.first_row(args) + query] =
                    ((row == 0 ? bases[0] : bases[1]) + __log2f(row == 0 ? upper : lower)) * LN_2;
        } else if constexpr (P::GRADIENT_OF_SCORES) {
            result.scale(args.scale, args.scale);
        }
        /* The warpgroup's resident tile is free now, and stages the result. */
        named_sync(1 + part, WARPGROUP);
        using Staging = EpilogueStaging<bf16, Rows::PANELS>;
        const Head head = {item.head.sample, item.head.head,
                           P::KEYS_RESIDENT ? item.index : item.head.member};
        reinterpret_cast<Staging *>(&storage.resident[0][part])[warp_row() / WARP_ROWS].send(
            result, P::target_of(parameters), head, first);
        wait_stores_read<0>();
    }
};

/* Within a few heads at a time, the longest items go first. */
template <Result RESULT>
__global__ void __launch_bounds__(Planned::WORKERS + WARPGROUP, 1)
    run_wide_pass(const __grid_constant__ typename Pass<RESULT>::Parameters parameters)
{
    using P = Pass<RESULT>;
    extern __shared__ __align__(TILE_ALIGNMENT) char aligned_bytes[];
    auto &storage = *reinterpret_cast<typename P::Storage *>(aligned_bytes);
    if (threadIdx.x == 0) {
        storage.ring.init(1, Planned::WORKERS);
        storage.loaded.init(1);
        fence_barrier_init();
    }
    __syncthreads();

    const int tiles = bt_ceil_div(parameters.args.sequence, Planned::ROWS);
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
        Consumer<RESULT>(parameters, item, storage, warp / (WARPGROUP / WARP)).run();
    }
}

template <Result RESULT>
bt_fault launch_wide(const typename Pass<RESULT>::Parameters &parameters, const bt_launch *launch)
{
    constexpr size_t BYTES = sizeof(typename Pass<RESULT>::Storage);
    static_assert(BYTES <= 227 << 10, "more shared memory than a block can have");
    const int64_t blocks = Pass<RESULT>::Plan::heads(parameters) *
                           bt_ceil_div(parameters.args.sequence, Planned::ROWS);
    BT_PASS_FAULT(allow_shared_bytes(run_wide_pass<RESULT>, BYTES));
    run_wide_pass<RESULT>
        <<<blocks, Planned::WORKERS + WARPGROUP, BYTES, stream_of(launch)>>>(parameters);
    return launch_fault();
}

/* A warp finds one query's logsumexp and delta. A block of notes is whole even past the end. */
__global__ void write_stats(const __grid_constant__ BackwardParameters parameters)
{
    const bt_attention_args &args = parameters.args;
    const int padded = bt_round_up(args.sequence, TOKENS), column = threadIdx.x % WARP * WIDE<bf16>;
    const int index = flat_index() / WARP / padded, query = flat_index() / WARP % padded;
    const Head head = Head::of(args, index);
    const bt_heads out = dense_heads(args, args.out);
    const int64_t at = head.offset(args, out) + query * out.token_stride + column;
    float delta = 0;
    if (query < args.sequence && column < args.width) {
        const auto x = load<bf16, WIDE<bf16>>(args.out, at);
        const auto y = load<bf16, WIDE<bf16>>(parameters.d_out_data, at);
#pragma unroll
        for (int i = 0; i < WIDE<bf16>; i++)
            delta += x[i] * y[i];
    }
    delta = warp_sum(delta);
    if (column > 0)
        return;
    Stats &stats = *parameters.stats<false>(index, query);
    stats.deltas[Stats::place_of(query % TOKENS)] = delta;
    stats.logsumexp[Stats::place_of(query % TOKENS)] =
        query < args.sequence ? args.logsumexp[head.first_row(args) + query] * LOG2_E : INFINITY;
}

} // namespace

bt_fault wide_forward(const bt_attention_args &args, const bt_launch *launch)
{
    ForwardParameters parameters;
    BT_PASS_FAULT(describe(parameters, args));
    return launch_wide<Result::OUT>(parameters, launch);
}

bt_fault wide_backward(const BackwardParameters &parameters, const bt_launch *launch)
{
    const bt_attention_args &args = parameters.args;
    const int64_t rows = args.batch * args.heads * args.group * bt_round_up(args.sequence, TOKENS);
    write_stats<<<rows * WARP / FLAT_THREADS, FLAT_THREADS, 0, stream_of(launch)>>>(parameters);
    BT_PASS_FAULT(launch_wide<Result::DQ>(parameters, launch));
    BT_PASS_FAULT(launch_wide<Result::DK>(parameters, launch));
    return launch_wide<Result::DV>(parameters, launch);
}

} // namespace bt::sm90::attention
