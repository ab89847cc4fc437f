/* Barriers, fences and clusters: how the warps of a Hopper kernel wait for one another. */
#ifndef BT_KERNELS_CUDA_SM90_BARRIER_CUH
#define BT_KERNELS_CUDA_SM90_BARRIER_CUH

#include "kernels/cuda/common.cuh"

namespace bt::sm90
{

constexpr int WARPGROUP = 128;

/* An mbarrier in shared memory. A phase ends when its arrivals and expected bytes have come. */
struct Barrier {
    uint64_t state;

    BT_DEVICE void init(int arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals));
    }

    BT_DEVICE void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    /* Arrives at this barrier's twin in a block of the cluster. */
    BT_DEVICE void arrive_in(uint32_t rank)
    {
        asm volatile("{ .reg .b32 twin;\n"
                     "mapa.shared::cluster.u32 twin, %0, %1;\n"
                     "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
                     "r"(rank)
                     : "memory");
    }

    /* Arrives, and holds the phase open until copies have delivered `bytes`. */
    BT_DEVICE void arrive_expecting(uint32_t bytes)
    {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    /* Whether wait() would return at once. */
    BT_DEVICE bool ended(uint32_t parity)
    {
        uint32_t result;
        asm volatile("{ .reg .pred ended;\n"
                     "mbarrier.test_wait.parity.shared::cta.b64 ended, [%1], %2;\n"
                     "selp.u32 %0, 1, 0, ended; }"
                     : "=r"(result)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return result;
    }

    /* Waits for the end of the phase with this parity. A fresh barrier passes parity 1 at once. */
    BT_DEVICE void wait(uint32_t parity)
    {
        asm volatile("{ .reg .pred ended;\n"
                     "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
                     "@!ended bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

/* A place in a ring of buffers, with the parity of the lap. */
template <int STAGES>
struct Ring {
    uint32_t stage = 0, parity = 0;

    BT_DEVICE void advance()
    {
        if (++stage == STAGES) {
            stage = 0;
            parity ^= 1;
        }
    }
};

/* Goes between Barrier::init and the block or cluster barrier that publishes it. */
BT_DEVICE void fence_barrier_init()
{
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

/* Orders this thread's accesses to shared memory before those of TMA and the tensor
 * cores. Loads need it too: an arrival does not wait for them, so a copy could overtake them. */
BT_DEVICE void fence_async_shared()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Named barriers 1 to 15; __syncthreads() has 0. */
BT_DEVICE void named_sync(int name, int threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

BT_DEVICE void named_arrive(int name, int threads)
{
    asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

BT_DEVICE void cluster_sync()
{
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

BT_DEVICE uint32_t cluster_rank()
{
    uint32_t rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

/* True in one lane of a converged warp. */
BT_DEVICE bool elect_one()
{
    uint32_t elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

/* The shuffle tells the compiler that the index is the same across the warp. */
BT_DEVICE int warp_index()
{
    return __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
}

/* A whole warpgroup gives registers up, or takes those that another gave. */
template <int REGISTERS>
BT_DEVICE void shrink_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
BT_DEVICE void grow_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

} // namespace bt::sm90

#endif
