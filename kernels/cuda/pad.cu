#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

__global__ void pad_kernel(const __grid_constant__ bt_pad_args args)
{
    await_inputs();
    if (flat_index() < bt_pad_count(&args))
        bt_pad_element(&args, flat_index());
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_pad(const bt_pad_args *args, const bt_launch *launch)
{
    launch_flat_early(pad_kernel, bt_pad_count(args), args, launch);
    return launch_fault();
}
