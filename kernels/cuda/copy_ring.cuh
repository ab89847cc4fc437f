/* A ring in shared memory that asynchronous copies fill, with places of its own for each thread. A
 * memory-bound kernel with long rounds of arithmetic keeps loads in flight so, through barriers and
 * shuffles, and spends no registers on them. */
#ifndef BT_KERNELS_CUDA_COPY_RING_CUH
#define BT_KERNELS_CUDA_COPY_RING_CUH

#include <cuda_pipeline.h>

#include "kernels/cuda/vector.cuh"

namespace bt
{

/* A thread has VECTORS of 16 bytes for each of DEPTH laps. It commits DEPTH laps at the start, even
 * empty ones, and one more after each that it has used. */
template <int DEPTH_, int VECTORS, int THREADS>
struct CopyRing {
    static constexpr int DEPTH = DEPTH_;
    static constexpr size_t BYTES = DEPTH * VECTORS * THREADS * sizeof(uint4);

    /* The block's dynamic shared memory. */
    static BT_DEVICE uint4 *memory()
    {
        extern __shared__ uint4 ring_memory[];
        return ring_memory;
    }

    static BT_DEVICE uint4 *place(uint32_t lap, int vector)
    {
        return memory() + (lap % DEPTH * VECTORS + vector) * THREADS + threadIdx.y * blockDim.x +
               threadIdx.x;
    }

    static BT_DEVICE void request(uint32_t lap, int vector, const void *from)
    {
        __pipeline_memcpy_async(place(lap, vector), from, sizeof(uint4));
    }

    static BT_DEVICE void commit()
    {
        __pipeline_commit();
    }

    static BT_DEVICE void await_oldest()
    {
        __pipeline_wait_prior(DEPTH - 1);
    }
};

} // namespace bt

#endif
