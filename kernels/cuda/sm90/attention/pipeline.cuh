/* The persistent, warp-specialised kernel that runs each of FlashAttention's three passes.
 *
 * An item keeps some tokens resident, 64 for each working warpgroup, and streams the tokens that
 * they meet in steps of 64. One warp plans items and loads their resident tokens; another loads the
 * steps. No sum is shared between items, so the bits never depend on timing.
 *
 * A Pass's static functions say what an item is (heads, resident_tokens, plan, span), and fill a
 * slot (load_slot, write_stats) or a stage (load_stage, advance). */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_PIPELINE_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_PIPELINE_CUH

#include <algorithm>

#include "kernels/cuda/sm90/attention/worker.cuh"

namespace bt::sm90::attention
{

/* Calls take(item) for each of this block's. Under a causal mask a tile costs the less the higher
 * its rank, so a head's tiles form pairs of equal cost, and dealing pairs in turn balances the
 * blocks. Few heads are under way at once, and they stay in the cache. If a last round of pairs
 * would leave many blocks idle, the last two rounds are dealt as single tiles: the longest first,
 * back and forth. */
template <typename Pass>
struct TileScheduler {
    template <typename Take>
    static BT_DEVICE void each_item(const typename Pass::Parameters &parameters, Take take)
    {
        const uint32_t tiles = bt_ceil_div(Pass::resident_tokens(parameters.args), Pass::ROWS);
        const uint32_t pairs = (tiles + 1) / 2, all = Pass::heads(parameters) * pairs;
        /* Of an odd number of tiles, the longest has no partner. */
        const uint32_t rank_sum = 2 * pairs - 1;
        const uint32_t paired = dealt_as_pairs(all, pairs), first_head = paired / pairs;
        const uint32_t single_heads = Pass::heads(parameters) - first_head;
        const uint32_t pair_turns = (paired + gridDim.x - 1) / gridDim.x * 2;
#pragma unroll 1
        for (uint32_t turn = 0;; turn++) {
            uint32_t head, rank;
            if (turn < pair_turns) {
                const uint32_t pair = turn / 2 * gridDim.x + blockIdx.x;
                head = pair / pairs;
                rank = turn % 2 ? rank_sum - pair % pairs : pair % pairs;
                if (pair >= all || rank >= tiles)
                    continue;
            } else {
                const uint32_t place = (turn - pair_turns) * gridDim.x +
                                       (turn % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
                if (place >= single_heads * tiles)
                    return;
                head = first_head + place % single_heads;
                rank = place / single_heads;
                if (head * pairs + min(rank, rank_sum - rank) < paired)
                    continue;
            }
            take(Pass::plan(parameters, head, rank));
        }
    }

    /* A head of many tiles, if it were dealt partly in pairs, would leave gaps among the singles.
     */
    static BT_DEVICE uint32_t dealt_as_pairs(uint32_t all, uint32_t pairs)
    {
        const uint32_t rounds = all / gridDim.x, last = all % gridDim.x;
        const bool wasteful = last > 0 && 16 * (gridDim.x - last) > all;
        return wasteful && 8 * pairs <= gridDim.x ? (rounds - 1) * gridDim.x : all;
    }

    static int64_t most_blocks(const typename Pass::Parameters &parameters)
    {
        return Pass::heads(parameters) *
               bt_ceil_div(Pass::resident_tokens(parameters.args), 2 * Pass::ROWS);
    }
};

template <typename Pass>
BT_DEVICE void plan_items(const typename Pass::Parameters &parameters, Storage<Pass> &storage)
{
    Ring<Pass::SLOTS> place;
    TileScheduler<Pass>::each_item(parameters, [&](const Item &item) {
        Barrier &full = storage.resident.claim(place);
        if (elect_one()) {
            storage.items[place.stage] = item;
            full.arrive_expecting(sizeof(typename Pass::Slot));
            Pass::load_slot(parameters, item, storage.slots[place.stage], full);
        }
        Pass::write_stats(parameters.args, item, storage.slot_stats[place.stage]);
        full.arrive();
        place.advance();
    });
    Barrier &full = storage.resident.claim(place);
    if (elect_one()) {
        storage.items[place.stage].steps = 0;
        full.arrive();
    }
    full.arrive();
}

template <typename Pass>
BT_DEVICE void stream_steps(const typename Pass::Parameters &parameters, Storage<Pass> &storage)
{
    Ring<Pass::STAGES> place;
    for (Ring<Pass::SLOTS> slot;; slot.advance()) {
        storage.resident.await(slot);
        const Item item = storage.items[slot.stage];
        if (item.steps == 0)
            return;
        storage.resident.release(slot);
        Head head = item.head;
        for (int step = 0, token = item.start; step < item.steps; step++, place.advance()) {
            Barrier &full = storage.streamed.claim(place);
            if (elect_one())
                Pass::load_stage(parameters, head, token, storage.stages[place.stage],
                                 storage.stage_stats[place.stage], full);
            Pass::advance(parameters, item, head, token);
        }
    }
}

template <typename Pass>
__global__ void __launch_bounds__(Pass::WORKERS + WARPGROUP, 1)
    run_pass(const __grid_constant__ typename Pass::Parameters parameters)
{
    extern __shared__ __align__(TILE_ALIGNMENT) char aligned_bytes[];
    auto &storage = *reinterpret_cast<Storage<Pass> *>(aligned_bytes);
    constexpr int WORKING_WARPS = Pass::WORKERS / WARP;
    if (threadIdx.x == 0) {
        storage.resident.init(WARP + 1, Pass::WORKERS + WARP);
        storage.streamed.init(1, Pass::WORKERS);
        fence_barrier_init();
    }
    __syncthreads();
    await_inputs();

    const int warp = warp_index();
    if (warp >= WORKING_WARPS) {
        shrink_registers<Pass::GROUPS == 2 ? 24 : 32>();
        if (warp == WORKING_WARPS)
            plan_items(parameters, storage);
        else if (warp == WORKING_WARPS + 1)
            stream_steps(parameters, storage);
    } else {
        grow_registers<Pass::GROUPS == 2 ? 240 : Pass::GROUPS == 3 ? 160 : 112>();
        Worker<Pass>(parameters, storage, warp).run();
    }
}

template <typename Pass>
bt_fault launch_pass(const typename Pass::Parameters &parameters, const bt_launch *launch)
{
    static_assert(sizeof(Storage<Pass>) <= 227 << 10, "more shared memory than a block can have");
    const int blocks =
        std::min<int64_t>(TileScheduler<Pass>::most_blocks(parameters), launch->workers);
    BT_PASS_FAULT(allow_shared_bytes(run_pass<Pass>, sizeof(Storage<Pass>)));
    launch_early(run_pass<Pass>, blocks, Pass::WORKERS + WARPGROUP, sizeof(Storage<Pass>), launch,
                 parameters);
    return launch_fault();
}

} // namespace bt::sm90::attention

#endif
