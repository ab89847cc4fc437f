/* The schedule of a grouped GEMM, whose groups' sizes are known only on the device. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_GROUPS_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_GROUPS_CUH

#include "kernels/cuda/sm90/gemm/schedule.cuh"

namespace bt::sm90::gemm
{

/* When the groups divide the rows, each is cut into strips of a tile's height. */
struct Strips {
    struct alignas(16) Strip {
        int row, rows_end, group;
    };

    int count;
    Strip strips[MAX_SIZE / TILE + BT_MAX_EXPERTS];
};

struct Groups {
    struct alignas(16) Span {
        int begin, end, group;
    };

    int count;            /* 0 in a plain GEMM */
    const Strips *strips; /* or NULL when the groups divide k */
    const Span *spans;    /* then their parts of it, longest first */
    /* From one group to the next. */
    int b_rows, b_depth;
    int64_t out_elements;

    template <int BLOCK_K>
    BT_DEVICE Work work(Schedule schedule, int cluster, int index) const
    {
        int tile = index * schedule.clusters + cluster;
        if (strips) {
            schedule.tiles_down = strips->count;
            if (tile >= schedule.tiles_down * schedule.tiles_across)
                return {};
            Work work = schedule.part_of(tile, 0, schedule.blocks, NO_SLOT);
            Strips::Strip strip = strips->strips[work.row / TILE];
            return {strip.row, work.column,    work.begin, work.end,
                    NO_SLOT,   strip.rows_end, strip.group};
        }
        /* Dealing the longest tiles first, back and forth, evens out the clusters' work. */
        tile += index % 2 * (schedule.clusters - 1 - 2 * cluster);
        if (tile >= count * schedule.whole_tiles)
            return {};
        const Span span = spans[tile / schedule.whole_tiles];
        Work work = schedule.part_of(tile % schedule.whole_tiles, span.begin / BLOCK_K,
                                     span.end / BLOCK_K, NO_SLOT);
        work.group = span.group;
        return work;
    }
};

/* A thread for each group. */
static __global__ void cut_strips_kernel(const int32_t *offsets, Strips *strips)
{
    __shared__ int counts[BT_MAX_EXPERTS];
    await_inputs();
    const int group = threadIdx.x, first = offsets[group], end = offsets[group + 1];
    counts[group] = bt_ceil_div(end - first, TILE);
    __syncthreads();
    int strip = 0;
    for (int other = 0; other < group; other++)
        strip += counts[other];
    for (int row = first; row < end; row += TILE)
        strips->strips[strip++] = {row, end, group};
    if (group == blockDim.x - 1)
        strips->count = strip;
}

/* A thread for each group. */
static __global__ void order_groups_kernel(const int32_t *offsets, Groups::Span *spans)
{
    __shared__ int lengths[BT_MAX_EXPERTS];
    await_inputs();
    const int group = threadIdx.x, begin = offsets[group], end = offsets[group + 1];
    lengths[group] = end - begin;
    __syncthreads();
    int longer = 0;
    for (int other = 0; other < blockDim.x; other++)
        longer += lengths[other] + (other < group) > end - begin;
    spans[longer] = {begin, end, group};
}

} // namespace bt::sm90::gemm

#endif
