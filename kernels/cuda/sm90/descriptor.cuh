/* Tiles in shared memory as wgmma reads them, and the ordering of its asynchronous instructions.
 *
 * A tile is what TMA leaves: rows of 128 bytes from a 1024-byte boundary, the 16-byte
 * pieces of row r permuted by XOR with r % 8. */
#ifndef BT_KERNELS_CUDA_SM90_DESCRIPTOR_CUH
#define BT_KERNELS_CUDA_SM90_DESCRIPTOR_CUH

#include "kernels/cuda/common.cuh"

namespace bt::sm90
{

constexpr int ROW_BYTES = 128;
constexpr int TILE_ALIGNMENT = 8 * ROW_BYTES;

/* The offset of a row's `piece`-th 16 bytes. */
BT_DEVICE uint32_t swizzled_offset(uint32_t row, uint32_t piece)
{
    return row * ROW_BYTES + ((piece ^ (row % 8)) << 4);
}

/* When k runs along the rows, the next wgmma's operand is 32 bytes on. When k runs down them it
 * is 16 rows on, and an operand wider than a row continues in a tile `next_tile_bytes` away. */
BT_DEVICE uint64_t tile_descriptor(uint32_t address, uint32_t next_tile_bytes = 16)
{
    constexpr uint64_t SWIZZLE_128 = 1ull << 62;
    constexpr uint64_t EIGHT_ROWS = uint64_t{TILE_ALIGNMENT >> 4} << 32;
    return SWIZZLE_128 | EIGHT_ROWS | (next_tile_bytes >> 4) << 16 | (address & 0x3ffff) >> 4;
}

/* Only the low word changes, which spares the carry. */
BT_DEVICE uint64_t advance_descriptor(uint64_t descriptor, uint32_t bytes)
{
    return (descriptor & 0xffffffff00000000u) | (static_cast<uint32_t>(descriptor) + (bytes >> 4));
}

/* Goes before a batch of wgmmas, after ordinary code has touched their registers. */
BT_DEVICE void wgmma_fence()
{
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

BT_DEVICE void wgmma_commit()
{
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits for all but the newest PENDING committed batches. */
template <int PENDING>
BT_DEVICE void wgmma_wait()
{
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving uses of an accumulator across a fence or a wait. */
template <int COUNT>
BT_DEVICE void pin_registers(float (&registers)[COUNT])
{
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        asm volatile("" : "+f"(registers[i])::"memory");
}

} // namespace bt::sm90

#endif
