#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

__global__ void pad_kernel(const __grid_constant__ bt_pad_args args)
{
    if (flat_index() < bt_pad_count(&args))
        bt_pad_element(&args, flat_index());
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_pad(const bt_pad_args *args, const bt_launch *launch)
{
    pad_kernel<<<bt_ceil_div(bt_pad_count(args), FLAT_THREADS), FLAT_THREADS, 0,
                 stream_of(launch)>>>(*args);
    return launch_fault();
}
