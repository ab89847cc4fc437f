#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

constexpr int BATCH = 4;

/* cudaMemcpy2D limits its strides, and takes a nanosecond or more for each row, however short. */
template <typename Unit, typename Index>
__global__ void copy_rows_kernel(bt_copy_args args)
{
    const Index units = args.row_bytes / sizeof(Unit), count = args.rows * units;
    const Index first = Index{blockIdx.x} * BATCH * FLAT_THREADS + threadIdx.x;
    Unit batch[BATCH];
    BT_UNROLL
    for (Index i = 0, at = first; i < BATCH; i++, at += FLAT_THREADS)
        if (at < count)
            batch[i] = static_cast<const Unit *>(
                args.from)[at / units * (args.from_stride / sizeof(Unit)) + at % units];
    BT_UNROLL
    for (Index i = 0, at = first; i < BATCH; i++, at += FLAT_THREADS)
        if (at < count)
            static_cast<Unit *>(
                args.to)[at / units * (args.to_stride / sizeof(Unit)) + at % units] = batch[i];
}

template <typename Unit>
bt_fault copy_rows(const bt_copy_args &args, const bt_launch *launch)
{
    const int64_t count = args.rows * args.row_bytes / sizeof(Unit);
    const auto kernel =
        count <= INT32_MAX ? copy_rows_kernel<Unit, uint32_t> : copy_rows_kernel<Unit, uint64_t>;
    launch_flat(kernel, bt_ceil_div(count, BATCH * FLAT_THREADS) * FLAT_THREADS, &args, launch);
    return launch_fault();
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_copy(const bt_copy_args *args, const bt_launch *launch)
{
    /* Either side of a single run may be in pinned host memory. */
    if (args->rows <= 1 || args->row_bytes == 0)
        return fault_of(cudaMemcpyAsync(args->to, args->from, args->rows * args->row_bytes,
                                        cudaMemcpyDefault, stream_of(launch)));
    const size_t sizes = args->row_bytes | args->from_stride | args->to_stride |
                         reinterpret_cast<uintptr_t>(args->from) |
                         reinterpret_cast<uintptr_t>(args->to);
    return sizes % 16 == 0  ? copy_rows<uint4>(*args, launch)
           : sizes % 4 == 0 ? copy_rows<uint32_t>(*args, launch)
           : sizes % 2 == 0 ? copy_rows<uint16_t>(*args, launch)
                            : copy_rows<uint8_t>(*args, launch);
}
