#include "kernels/cuda/common.cuh"

using namespace bt;

bt_fault bt_cuda_copy(const bt_copy_args *args, const bt_launch *launch)
{
    /* The two-dimensional copy limits its strides, which a single run does not need. Either side of
     * a single run may be in pinned host memory. */
    if (args->rows == 1)
        return fault_of(cudaMemcpyAsync(args->to, args->from, args->row_bytes, cudaMemcpyDefault,
                                        stream_of(launch)));
    return fault_of(cudaMemcpy2DAsync(args->to, args->to_stride, args->from, args->from_stride,
                                      args->row_bytes, args->rows, cudaMemcpyDeviceToDevice,
                                      stream_of(launch)));
}
