#include "kernels/cuda/common.cuh"

bt_fault bt_cuda_generated(const bt_generated_args *args, const bt_launch *launch)
{
    bt_generated_args own = *args;
    void *parameters[BT_GENERATED_TENSORS + 2];
    for (int i = 0; i < BT_GENERATED_TENSORS; i++)
        parameters[i] = &own.tensors[i];
    parameters[BT_GENERATED_TENSORS] = &own.tiling.rows;
    parameters[BT_GENERATED_TENSORS + 1] = &own.tiling.parts;
    const bt_tiling &t = own.tiling;
    cudaError_t result =
        cudaLaunchKernel(own.entry, dim3((unsigned)(t.parts * t.tiles)),
                         dim3(t.row_threads * t.block_rows), parameters, 0, bt::stream_of(launch));
    return result == cudaSuccess ? nullptr : cudaGetErrorString(result);
}
