#include "kernels/cuda/gemm.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = WARP * WARP;

/* One block scans the rows, a piece at a time. */
__global__ void __launch_bounds__(THREADS) compact_rows_kernel(bt_compact_rows_args args)
{
    __shared__ int counts[WARP];
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    int labelled = 0;
    for (int64_t row = threadIdx.x; row - threadIdx.x < args.rows; row += THREADS) {
        const int target = row < args.rows ? args.targets[row] : -1;
        const unsigned votes = __ballot_sync(ALL_LANES, target >= 0);
        if (lane == 0)
            counts[warp] = __popc(votes);
        __syncthreads();
        int place = labelled + __popc(votes & ((1u << lane) - 1));
        for (int other = 0; other < WARP; other++) {
            place += other < warp ? counts[other] : 0;
            labelled += counts[other];
        }
        __syncthreads();
        if (row < args.rows)
            args.places[row] = target >= 0 ? place : -1;
        if (target >= 0) {
            args.sources[place] = int(row);
            args.compact_targets[place] = target;
        }
    }
    for (int64_t place = labelled + threadIdx.x; place < args.rows; place += THREADS)
        args.sources[place] = args.compact_targets[place] = -1;
    for (int64_t chunk = threadIdx.x; chunk * args.chunk_rows < args.rows; chunk += THREADS) {
        args.bounds[2 * chunk] = 0;
        args.bounds[2 * chunk + 1] = bt_labelled_in_chunk(&args, labelled, chunk * args.chunk_rows);
    }
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_compact_rows(const bt_compact_rows_args *args, const bt_launch *launch)
{
    compact_rows_kernel<<<1, THREADS, 0, stream_of(launch)>>>(*args);
    return launch_fault();
}

bt_fault bt_cuda_bounded_gemm(const bt_bounded_gemm_args *args, const bt_launch *launch)
{
    static_assert(int(BT_LABELLED_UNIT) == int(BT_GROUP_UNIT), "it is a grouped GEMM of one group");
    const bt_grouped_gemm_args one = {args->gemm, 1, args->bounds,
                                      args->of_k             ? BT_GROUPS_DIVIDE_K
                                      : args->gemm.b.k_major ? BT_GROUPS_STACKED_N
                                                             : BT_GROUPS_STACKED_K};
    return grouped_gemm(&one, launch);
}
