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

/* Calls take(item) for each of this block's. Under a causal mask a head's longest and shortest
 * tiles together cost as much as any other such pair, so dealing pairs in turn balances the blocks.
 * Few heads are under way at once, and they stay in the cache. */
template <typename Pass>
struct TileScheduler {
    template <typename Take>
    static BT_DEVICE void each_item(const typename Pass::Parameters &parameters, Take take)
    {
        const int tiles = bt_ceil_div(Pass::resident_tokens(parameters.args), Pass::ROWS),
                  pairs = (tiles + 1) / 2;
        for (int pair = blockIdx.x; pair < Pass::heads(parameters) * pairs; pair += gridDim.x) {
            for (int rank = pair % pairs, half = 0; half < 2; rank = tiles - 1 - rank, half++) {
                if (half == 1 && 2 * rank + 1 == tiles)
                    break;
                take(Pass::plan(parameters, pair / pairs, rank));
            }
        }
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
    run_pass<Pass><<<blocks, Pass::WORKERS + WARPGROUP, sizeof(Storage<Pass>), stream_of(launch)>>>(
        parameters);
    return launch_fault();
}

} // namespace bt::sm90::attention

#endif
