/* The tile scheduler: which cluster computes which part of a GEMM. It follows from the sizes alone.
 *
 * The clusters take whole tiles in waves. The tiles of a last, partial wave may instead be split
 * along k (split-K, with stream-K for what is left over). Each then gets `slices` clusters that
 * share its first `sliced_blocks`, and the spare clusters divide all that remains evenly. So every
 * cluster is busy to the end, and most of them pass through k in step, which lets the cache serve
 * their common operands. Each part of a split tile goes to a slot, and a second kernel adds the
 * slots in order. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_SCHEDULE_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_SCHEDULE_CUH

#include "kernels/cuda/common.cuh"

namespace bt::sm90::gemm
{

/* Each block of a cluster has half of its tile's rows. */
constexpr int TILE = 256, CLUSTER = 2, BLOCK_ROWS = TILE / CLUSTER;

/* In a 3xTF32 GEMM, the high and low parts of half as many columns fill b's room. */
constexpr int tile_columns(bool tf32x3)
{
    return tf32x3 ? TILE / 2 : TILE;
}

/* Keeps the schedule, and the places in a tile, within 32 bits. */
constexpr int MAX_SIZE = 1 << 23;

constexpr int NO_SLOT = -1;

struct Work {
    int row, column; /* of the tile's corner */
    int begin, end;  /* in blocks of k */
    int slot;
    int rows_end, group;

    BT_DEVICE explicit operator bool() const
    {
        return begin < end;
    }
};

struct Schedule {
    int clusters;
    int rows;    /* of the GEMM */
    int columns; /* of a tile */
    int tiles_down, tiles_across, blocks;
    int band; /* rows of tiles that sweep across together, sharing their columns of b */
    int whole_tiles, split_tiles;
    int slices, sliced_blocks;
    int spare_blocks; /* the share of each spare cluster */

    BT_DEVICE Work part_of(int tile, int begin, int end, int slot) const
    {
        int first = tile / (band * tiles_across) * band, within = tile - first * tiles_across;
        int height = min(band, tiles_down - first);
        return {
            (first + within % height) * TILE, within / height * columns, begin, end, slot, rows, 0};
    }

    /* A cluster's `index`-th piece of work, or an empty one after its last. */
    template <bool MAY_SPLIT>
    BT_DEVICE Work work(int cluster, int index) const
    {
        int tile = index * clusters + cluster;
        if (tile < whole_tiles)
            return part_of(tile, 0, blocks, NO_SLOT);
        if (!MAY_SPLIT || split_tiles == 0)
            return {};
        index -= whole_tiles / clusters;
        int slice = cluster / split_tiles;
        if (slice >= slices)
            return spare_work(cluster - slices * split_tiles, index);
        if (index > 0)
            return {};
        return part_of(whole_tiles + cluster % split_tiles, slice * sliced_blocks / slices,
                       (slice + 1) * sliced_blocks / slices, cluster);
    }

    /* The tile that a spare cluster joins midway comes last, so that the others start in step. */
    BT_DEVICE Work spare_work(int spare, int index) const
    {
        int rest = blocks - sliced_blocks;
        int from = spare * spare_blocks, to = min(from + spare_blocks, split_tiles * rest);
        if (from >= to)
            return {};
        int first = from / rest, count = (to - 1) / rest - first + 1;
        if (index >= count)
            return {};
        int tile = index + 1 < count ? first + index + 1 : first;
        return part_of(whole_tiles + tile, sliced_blocks + max(from - tile * rest, 0),
                       sliced_blocks + min(to - tile * rest, rest), spare_slot(tile, spare));
    }

    BT_DEVICE int spare_slot(int split_tile, int spare) const
    {
        return slices * split_tiles + split_tile + spare;
    }

    template <typename Visit>
    BT_DEVICE void each_slot(int split_tile, Visit visit) const
    {
#pragma unroll 4
        for (int slice = 0; slice < slices; slice++)
            visit(slice * split_tiles + split_tile);
        int rest = blocks - sliced_blocks, from = split_tile * rest;
        if (rest > 0) {
            for (int spare = from / spare_blocks; spare * spare_blocks < from + rest; spare++)
                visit(spare_slot(split_tile, spare));
        }
    }
};

/* Only a `linear` epilogue lets tiles be split. The time of the busiest cluster, in blocks of k,
 * comes back in `cost`. */
Schedule plan_schedule(const bt_gemm_args &args, bool linear, int workers, int64_t *cost);

} // namespace bt::sm90::gemm

#endif
