/* Integer atomics commute, so the checksum repeats whatever the order of the blocks. */
#include "kernels/cuda/common.cuh"

using namespace bt;

static __global__ void add_checksum(bt_checksum_args args)
{
    unsigned long long sum = 0;
    const int64_t stride = int64_t(gridDim.x) * blockDim.x;
#pragma unroll 8
    for (int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; i < args.count; i += stride)
        sum += bt_checksum_term(&args, i);
    for (int distance = WARP / 2; distance > 0; distance /= 2)
        sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (threadIdx.x % WARP == 0)
        atomicAdd(reinterpret_cast<unsigned long long *>(args.sum), sum);
}

bt_fault bt_cuda_checksum(const bt_checksum_args *args, const bt_launch *launch)
{
    add_checksum<<<4 * launch->workers, 512, 0, stream_of(launch)>>>(*args);
    return launch_fault();
}
