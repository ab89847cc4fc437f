/* The Tensor Memory Accelerator (TMA): boxes of a tensor moved between global and shared memory.
 * Coordinates are in elements, innermost first. Loads give zeros outside the tensor, and stores
 * skip it. */
#ifndef BT_KERNELS_CUDA_SM90_TMA_CUH
#define BT_KERNELS_CUDA_SM90_TMA_CUH

#include <cuda.h>
#include <initializer_list>

#include "kernels/cuda/sm90/barrier.cuh"

namespace bt::sm90
{

struct Axis {
    int64_t size, stride; /* in elements; the innermost stride is 1, the others 16-byte multiples */
    int box;              /* up to 256 */
};

/* Describes a 16-byte aligned tensor of fp8, bf16 or fp32, with up to five axes, innermost first. A
 * box whose rows have 32, 64 or 128 bytes gets the swizzle of that width. Pass the map as a
 * __grid_constant__. With `tf32`, loads round fp32 to nearest; the tensor cores would cut the
 * digits off. */
bt_fault make_tensor_map(CUtensorMap *map, int element_bytes, const void *data,
                         std::initializer_list<Axis> axes, bool tf32 = false);

BT_DEVICE void prefetch_map(const CUtensorMap *map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

BT_DEVICE void load_box(void *to, const CUtensorMap *map, Barrier *barrier, int x, int y)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4}], [%2];" ::"r"(shared_address(to)),
                 "l"(map), "r"(shared_address(barrier)), "r"(x), "r"(y)
                 : "memory");
}

/* Delivers to the same place, and the same barrier, in each block of the `ranks` bit mask. */
BT_DEVICE void multicast_box(void *to, const CUtensorMap *map, Barrier *barrier, uint16_t ranks,
                             int x, int y)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%4, %5}], [%2], %3;" ::"r"(shared_address(to)),
                 "l"(map), "r"(shared_address(barrier)), "h"(ranks), "r"(x), "r"(y)
                 : "memory");
}

BT_DEVICE void store_box(const CUtensorMap *map, const void *from, int x, int y)
{
    asm volatile(
        "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%2, %3}], [%1];" ::"l"(map),
        "r"(shared_address(from)), "r"(x), "r"(y)
        : "memory");
}

/* The same for a tensor of three axes. */
BT_DEVICE void load_box(void *to, const CUtensorMap *map, Barrier *barrier, int x, int y, int z)
{
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(shared_address(to)),
                 "l"(map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z)
                 : "memory");
}

BT_DEVICE void multicast_box(void *to, const CUtensorMap *map, Barrier *barrier, uint16_t ranks,
                             int x, int y, int z)
{
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%4, %5, %6}], [%2], %3;" ::"r"(shared_address(to)),
        "l"(map), "r"(shared_address(barrier)), "h"(ranks), "r"(x), "r"(y), "r"(z)
        : "memory");
}

BT_DEVICE void store_box(const CUtensorMap *map, const void *from, int x, int y, int z)
{
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(
            map),
        "r"(shared_address(from)), "r"(x), "r"(y), "r"(z)
        : "memory");
}

/* Like store_box, but adds to the tensor. */
BT_DEVICE void add_box(const CUtensorMap *map, const void *from, int x, int y, int z)
{
    asm volatile("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group"
                 " [%0, {%2, %3, %4}], [%1];" ::"l"(map),
                 "r"(shared_address(from)), "r"(x), "r"(y), "r"(z)
                 : "memory");
}

/* Closes a group of this thread's stores. */
BT_DEVICE void commit_stores()
{
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

/* Waits until all but the newest PENDING groups have read their shared memory. */
template <int PENDING>
BT_DEVICE void wait_stores_read()
{
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

/* Waits until all but the newest PENDING groups have been written. */
template <int PENDING>
BT_DEVICE void wait_stores_written()
{
    asm volatile("cp.async.bulk.wait_group %0;" ::"n"(PENDING) : "memory");
}

} // namespace bt::sm90

#endif
