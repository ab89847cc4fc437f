/* A deterministic reduction across blocks in one launch. Blocks that share a sum leave their parts
 * in scratch memory, and the last to arrive adds them up in a fixed order. */
#ifndef BT_KERNELS_CUDA_ARRIVAL_CUH
#define BT_KERNELS_CUDA_ARRIVAL_CUH

#include "kernels/cuda/gemm.cuh"

namespace bt
{

/* The whole block calls this once it has written its part. The last block then reads the others'
 * parts with __ldcg. The counter is zero again afterwards. */
BT_DEVICE bool arrives_last(uint32_t *counter, uint32_t blocks)
{
    __syncthreads();
    bool last = false;
    if (threadIdx.x == 0) {
        __threadfence();
        last = atomicInc(counter, blocks - 1) == blocks - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}

} // namespace bt

#endif
