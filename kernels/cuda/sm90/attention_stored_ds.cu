/* The kernels around a stored dS: the statistics before it is made, and the GEMMs that read it.
 *
 * Such a GEMM is block-sparse and persistent. One warp plans and loads its steps, and the
 * warpgroups do what each step says, with 64 rows of the result each. */
#include "kernels/cuda/sm90/attention/key_gradients.cuh"
#include "kernels/cuda/sm90/attention/stored_ds.cuh"
#include "kernels/cuda/vector.cuh"

namespace bt::sm90::attention
{
namespace
{

/* The lanes of a query, which so read whole cache lines. */
constexpr int ROW_LANES = ROW_BYTES / sizeof(uint4);

/* A block finds the statistics of 64 queries. */
__global__ void __launch_bounds__(TOKENS *ROW_LANES)
    stats_kernel(const __grid_constant__ BackwardParameters parameters)
{
    constexpr int N = WIDE<bf16>, BATCH = 2;
    const bt_attention_args &args = parameters.args;
    const int heads = args.batch * args.heads * args.group, index = blockIdx.x % heads;
    const int row = threadIdx.x / ROW_LANES, query = blockIdx.x / heads * TOKENS + row;
    const bool inside = query < args.sequence;
    const Head head = Head::of(args, index);
    const bt_attention_operand out = bt_like_out(&args, args.out);
    const int64_t at = head.offset(out) + query * out.heads.token_stride;
    const int64_t place = head.first_row(args) + query;
    await_inputs();
    const float logsumexp = inside ? args.logsumexp[place] : INFINITY;
    float delta = 0;
    for (int first = threadIdx.x % ROW_LANES * N; first < int(out.width);
         first += BATCH * ROW_LANES * N) {
        Packed<bf16, N> x[BATCH] = {}, y[BATCH] = {};
#pragma unroll
        for (int i = 0, column = first; i < BATCH; i++, column += ROW_LANES * N) {
            if (inside && column < int(out.width)) {
                x[i] = load_packed<bf16, N>(args.out, at + column);
                y[i] = load_packed<bf16, N>(parameters.d_out_data, at + column);
            }
        }
#pragma unroll
        for (int i = 0; i < BATCH * N; i++)
            delta = fmaf(x[i / N].unpack()[i % N], y[i / N].unpack()[i % N], delta);
    }
    delta = warp_sum<ROW_LANES>(delta);
    if (threadIdx.x % ROW_LANES > 0)
        return;
    if (parameters.d_logsumexp && inside)
        delta -= parameters.d_logsumexp[place];
    auto &stats = *parameters.stats<false>(index, query);
    stats.deltas[stats.place_of(row)] = delta;
    stats.logsumexp[stats.place_of(row)] = logsumexp * LOG2_E;
    if (row == 0 && parameters.ds.wave_heads)
        stats.ds_row = parameters.ds_row(index, query);
}

template <int WIDTH, DsResult RESULT>
struct DsGemm {
    using Parameters = BackwardParameters;
    static constexpr bool OF_KEYS = RESULT == DsResult::DK;
    /* dk follows the items of the pass that stored dS, which wrote no tile outside them. */
    static constexpr int GROUPS = OF_KEYS || WIDTH > 128 ? 2 : 3, STAGES = WIDTH > 128 ? 4 : 5;
    using S = Shape<bf16, WIDTH, true, GROUPS, false, 1, STAGES, Order::TOGETHER>;
    using Plan = std::conditional_t<OF_KEYS, KeyGradientPass<S>, QueryPass<S>>;
    static constexpr int ROWS = S::ROWS;

    struct Step {
        int parts; /* a bit for each warpgroup that has a tile of dS */
        enum { GOES_ON, ENDS_ITEM, ENDS_ALL } state;
        Head head; /* of the result */
        int first;
    };

    struct Stage {
        typename S::Rows rows;
        DsTile tiles[GROUPS];
    };

    struct Storage {
        Stage stages[STAGES];
        EpilogueStaging<bf16, GROUPS == 2 ? 2 : 1> stagings[S::WORKERS / WARP];
        Step steps[STAGES];
        Channel<STAGES> ring;
    };

    static __host__ BT_DEVICE int heads(const Parameters &parameters)
    {
        return parameters.heads * (OF_KEYS ? parameters.splits : int(parameters.args.group));
    }

    static __host__ BT_DEVICE int resident_tokens(const bt_attention_args &args)
    {
        return Plan::resident_tokens(args);
    }

    static BT_DEVICE Item plan(const Parameters &parameters, int index, int rank)
    {
        const int before = OF_KEYS ? 0 : parameters.first_head * int(parameters.args.group);
        return Plan::plan(parameters, before + index, rank);
    }

    /* Only a tile in which some query sees some key is sure to have been stored. */
    static BT_DEVICE Span span(const Parameters &parameters, const Item &item, int first)
    {
        const bt_attention_args &args = parameters.args;
        if (first < 0 || first >= resident_tokens(args))
            return {0, 0};
        if constexpr (OF_KEYS)
            return Plan::span(parameters, item, first);
        const int query = first + threadIdx.x % WARP;
        const Window upper = Window::of(args, item.head.sample, query),
                     lower = Window::of(args, item.head.sample, query + WARP);
        return {(__reduce_min_sync(ALL_LANES, min(upper.first, lower.first)) - item.start) / TOKENS,
                (__reduce_max_sync(ALL_LANES, max(upper.last, lower.last)) - item.start) / TOKENS +
                    1};
    }

    /* dS is read once, so it should leave the L2 cache before q and k do. */
    static BT_DEVICE void load_tile(DsTile &to, const DsTile *from, Barrier &full)
    {
        asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;\n"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1], %2, [%3], once; }" ::"r"(shared_address(&to)),
                     "l"(from), "n"(sizeof to), "r"(shared_address(&full))
                     : "memory");
    }

    /* Lane p looks after the tiles of warpgroup p. */
    static BT_DEVICE void load_item(const Parameters &parameters, const Item &item,
                                    Ring<STAGES> &place, Storage &storage)
    {
        const bt_attention_args &args = parameters.args;
        const int lane = threadIdx.x % WARP, first = item.first + lane * TOKENS;
        Span own = {0, 0};
#pragma unroll 1
        for (int part = 0; part < GROUPS; part++) {
            const Span steps = span(parameters, item, item.first + part * TOKENS);
            own = part == lane ? steps : own;
        }
        const Head result = {item.head.sample, item.head.head,
                             OF_KEYS ? item.index : item.head.member};
        const int members = (result.sample * int(args.heads) + result.head) * int(args.group);
        DsRow row = OF_KEYS ? DsRow{} : parameters.ds_row(item.index, max(first, 0));
        Head head = item.head;
        for (int step = 0, token = item.start; step < item.steps; step++, place.advance()) {
            if constexpr (OF_KEYS)
                row = parameters.ds_row(members + head.member, token);
            const DsTile *tile = step >= own.begin && step < own.end
                                     ? parameters.ds_tile(row, OF_KEYS ? first : token)
                                     : nullptr;
            const int parts = __ballot_sync(ALL_LANES, tile != nullptr);
            Stage &stage = storage.stages[place.stage];
            Barrier &full = storage.ring.claim(place);
            if (lane == 0) {
                const auto state = step + 1 < item.steps ? Step::GOES_ON : Step::ENDS_ITEM;
                storage.steps[place.stage] = {parts, state, result, item.first};
                full.arrive_expecting(sizeof stage.rows + __popc(parts) * sizeof(DsTile));
                stage.rows.load(OF_KEYS ? parameters.q : parameters.k,
                                OF_KEYS ? head : head.shared(), token, full);
            }
            __syncwarp();
            if (tile)
                load_tile(stage.tiles[lane], tile, full);
            Plan::advance(parameters, item, head, token);
        }
    }

    static BT_DEVICE void load(const Parameters &parameters, Storage &storage)
    {
        Ring<STAGES> place;
        TileScheduler<DsGemm>::each_item(
            parameters, [&](const Item &item) { load_item(parameters, item, place, storage); });
        Barrier &full = storage.ring.claim(place);
        if (elect_one()) {
            storage.steps[place.stage].state = Step::ENDS_ALL;
            full.arrive();
        }
    }

    static BT_DEVICE uint32_t transposed(uint32_t matrix)
    {
        asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
        return matrix;
    }

    /* For dq, a warp's queries are one slice of each warp that stored the tile. */
    static BT_DEVICE typename S::Weights operand_of(const DsTile &tile)
    {
        const int lane = threadIdx.x % WARP, warp = threadIdx.x % WARPGROUP / WARP;
        typename S::Weights operand;
#pragma unroll
        for (int i = 0; i < operand.SLICES; i++) {
            const uint4 x =
                OF_KEYS ? tile.slices[i][warp * WARP + lane] : tile.slices[warp][i * WARP + lane];
            operand.slices[i] = OF_KEYS ? Words<4>{x.x, x.y, x.z, x.w}
                                        : Words<4>{transposed(x.x), transposed(x.z),
                                                   transposed(x.y), transposed(x.w)};
        }
        return operand;
    }

    static BT_DEVICE void multiply(const Parameters &parameters, Storage &storage, int warp)
    {
        const int part = warp / (WARPGROUP / WARP);
        Sums<WIDTH> result = {};
        for (Ring<STAGES> place;; place.advance()) {
            storage.ring.await(place);
            const Step &step = storage.steps[place.stage];
            const int state = __shfl_sync(ALL_LANES, step.state, 0);
            if (state == Step::ENDS_ALL)
                return wait_stores_read<0>();
            const Head head = step.head;
            const int first = step.first + part * TOKENS;
            const bool sends =
                state == Step::ENDS_ITEM && first >= 0 && first < resident_tokens(parameters.args);
            const int2 positions =
                sends ? parameters.rope.positions_at(parameters.args, head.sample, first) : int2{};
            if (__any_sync(ALL_LANES, step.parts >> part & 1)) {
                auto operand = operand_of(storage.stages[place.stage].tiles[part]);
                operand.pin();
                result.pin();
                wgmma_fence();
                start_mix(result, operand, storage.stages[place.stage].rows);
                wgmma_commit();
                wgmma_wait<0>();
                result.pin();
                operand.pin();
            }
            fence_async_shared();
            storage.ring.release(place);
            if (sends) {
                parameters.rope.finish(result, parameters.args.scale, positions);
                send(storage.stagings[warp], result, OF_KEYS ? parameters.dk : parameters.dq, head,
                     first);
                result = {};
            }
        }
    }

    /* With an odd number of panels, the first would take the buffer that the last one had. */
    template <typename Staging>
    static BT_DEVICE void send(Staging &staging, Sums<WIDTH> &result, const CUtensorMap &map,
                               Head head, int first)
    {
        wait_stores_read<0>();
        staging.send(result, map, head, first);
    }
};

template <typename Gemm>
__global__ void __launch_bounds__(Gemm::S::WORKERS + WARPGROUP, 1)
    ds_gemm_kernel(const __grid_constant__ BackwardParameters parameters)
{
    extern __shared__ __align__(TILE_ALIGNMENT) char aligned_bytes[];
    auto &storage = *reinterpret_cast<typename Gemm::Storage *>(aligned_bytes);
    constexpr int WORKING_WARPS = Gemm::S::WORKERS / WARP;
    if (threadIdx.x == 0) {
        storage.ring.init(1, Gemm::S::WORKERS);
        fence_barrier_init();
    }
    __syncthreads();
    await_inputs();
    const int warp = warp_index();
    if (warp >= WORKING_WARPS) {
        shrink_registers<64>();
        if (warp == WORKING_WARPS)
            Gemm::load(parameters, storage);
    } else {
        grow_registers<Gemm::GROUPS == 2 ? 216 : 144>();
        Gemm::multiply(parameters, storage, warp);
    }
}

template <int WIDTH, DsResult RESULT>
bt_fault launch_ds_gemm(const BackwardParameters &wave, const bt_launch *launch)
{
    using Gemm = DsGemm<WIDTH, RESULT>;
    constexpr size_t BYTES = sizeof(typename Gemm::Storage);
    static_assert(BYTES <= 227 << 10, "more shared memory than a block can have");
    const int blocks = std::min<int64_t>(TileScheduler<Gemm>::most_blocks(wave), launch->workers);
    BT_PASS_FAULT(allow_shared_bytes(ds_gemm_kernel<Gemm>, BYTES));
    launch_early(ds_gemm_kernel<Gemm>, blocks, Gemm::S::WORKERS + WARPGROUP, BYTES, launch, wave);
    return launch_fault();
}

} // namespace

void write_stats(const BackwardParameters &parameters, const bt_launch *launch)
{
    const bt_attention_args &args = parameters.args;
    const int64_t blocks =
        args.batch * args.heads * args.group * bt_ceil_div(args.sequence, TOKENS);
    launch_early(stats_kernel, blocks, TOKENS * ROW_LANES, 0, launch, parameters);
}

bt_fault multiply_ds(const BackwardParameters &wave, DsResult result, const bt_launch *launch)
{
    const int64_t width = wave.args.width;
    if (result == DsResult::DK)
        return width <= 128   ? launch_ds_gemm<128, DsResult::DK>(wave, launch)
               : width <= 192 ? launch_ds_gemm<192, DsResult::DK>(wave, launch)
                              : launch_ds_gemm<256, DsResult::DK>(wave, launch);
    return width <= 128   ? launch_ds_gemm<128, DsResult::DQ>(wave, launch)
           : width <= 192 ? launch_ds_gemm<192, DsResult::DQ>(wave, launch)
                          : launch_ds_gemm<256, DsResult::DQ>(wave, launch);
}

} // namespace bt::sm90::attention
