/* Chooses a Hopper GEMM's tile order, and whether split-K pays. */
#include <algorithm>

#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/sm90/gemm/problem.cuh"
#include "kernels/workspace.h"

namespace bt::sm90::gemm
{
namespace
{

/* Times, in blocks of k: to hand over a tile of fp32 sums, and to add up the slots. */
constexpr int HANDOVER_COST = 3, REDUCE_COST = 16;
constexpr int SHORTEST_SLICE = 8;

/* What stays in the L2 cache while the other operand and the output stream past. */
constexpr int64_t CACHED_BYTES = 12 << 20;

/* There are at most two slots for each cluster. */
constexpr int MAX_CLUSTERS = offsetof(Scratch, amax) / sizeof(Slot) / 2;

int band_of(const Schedule &schedule)
{
    constexpr int SQUARE_WAVE = 8;
    int cached = CACHED_BYTES / (int64_t{schedule.blocks} * TILE * ROW_BYTES);
    int fitting = std::max(cached, SQUARE_WAVE);
    if (schedule.tiles_across <= fitting)
        return 1;
    return bt_ceil_div(schedule.tiles_down, bt_ceil_div(schedule.tiles_down, fitting));
}

/* Moves blocks from the slices to the spare clusters for as long as those end no later. */
void balance(Schedule &schedule)
{
    int spares =
        std::min(schedule.clusters - schedule.slices * schedule.split_tiles, schedule.split_tiles);
    schedule.sliced_blocks = schedule.blocks;
    if (spares == 0)
        return;
    int handovers = bt_ceil_div(schedule.split_tiles, spares) * HANDOVER_COST;
    for (int rest = 1;; rest++) {
        int share = bt_ceil_div(int64_t{rest} * schedule.split_tiles, spares);
        if (share + handovers > (schedule.blocks - rest) / schedule.slices)
            return;
        schedule.sliced_blocks = schedule.blocks - rest;
        schedule.spare_blocks = share;
    }
}

bool may_split(const bt_gemm_args &args)
{
    return args.out_type == BT_REAL_F32 && args.epilogue == BT_EPILOGUE_STORE && !args.bias &&
           args.n % WIDE<float> == 0;
}

} // namespace

Schedule plan_schedule(const bt_gemm_args &args, bool linear, int workers, int64_t *cost)
{
    Schedule whole = {};
    whole.clusters = std::clamp(workers / CLUSTER, 1, MAX_CLUSTERS);
    whole.rows = args.m;
    whole.tiles_down = bt_ceil_div(args.m, TILE);
    whole.columns = tile_columns(bt_gemm_is_3xtf32(&args));
    whole.tiles_across = bt_ceil_div(args.n, whole.columns);
    whole.blocks = blocks_in(args, args.k) + blocks_in(args, args.rank);
    if (args.bias)
        whole.blocks = std::max(whole.blocks, LEAST_BLOCKS);
    whole.band = band_of(whole);
    whole.whole_tiles = whole.tiles_down * whole.tiles_across;
    *cost = bt_ceil_div(whole.whole_tiles, whole.clusters) * whole.blocks;

    Schedule split = whole;
    split.split_tiles = whole.whole_tiles % whole.clusters;
    if (!linear || !may_split(args) || split.split_tiles == 0 || split.blocks <= REDUCE_COST)
        return whole;
    split.whole_tiles -= split.split_tiles;
    split.slices = std::min(split.clusters / split.split_tiles, split.blocks / SHORTEST_SLICE);
    balance(split);
    int64_t saving = split.blocks - bt_ceil_div(split.sliced_blocks, split.slices) - REDUCE_COST;
    if (saving <= 0)
        return whole;
    *cost -= saving;
    return split;
}

} // namespace bt::sm90::gemm
