/* Rows of one head in shared memory, padded with zeros to a compiled width. */
#ifndef BT_KERNELS_CUDA_ATTENTION_TILE_CUH
#define BT_KERNELS_CUDA_ATTENTION_TILE_CUH

#include "kernels/cuda/attention/problem.cuh"

namespace bt::attention
{

constexpr int THREADS = 128;

/* The tokens of one head in global memory. */
template <typename T>
struct Rows {
    T *data;
    int64_t stride;
    int count, width;

    __device__ Rows(const bt_attention_operand &x, Head head)
        : data(static_cast<T *>(x.heads.data) + head.offset(x)), stride(x.heads.token_stride),
          count(x.tokens), width(x.width)
    {
    }

    __device__ bool aligned() const
    {
        return (reinterpret_cast<uintptr_t>(data) | (stride | width) * sizeof(T)) % 16 == 0;
    }
};

/* The 16-byte chunks of a row are permuted so that a column of eight covers every bank. */
template <typename T, int ROWS, int WIDTH>
struct alignas(128) Tile {
    static constexpr int CHUNK = 16 / sizeof(T), CHUNKS = WIDTH / CHUNK;
    static constexpr int ROWS_AT_ONCE = THREADS / CHUNKS;

    T elements[ROWS][CHUNKS][CHUNK];

    __device__ T *chunk(int row, int index)
    {
        return elements[row][index ^ (row & 7)];
    }

    __device__ T &at(int row, int column)
    {
        return chunk(row, column / CHUNK)[column % CHUNK];
    }

    /* The whole block starts the copy; await_loads() and a barrier end it. */
    __device__ void load(const Rows<T> &rows, int first)
    {
        if (!rows.aligned()) {
#pragma unroll 1
            for (int i = threadIdx.x; i < ROWS * WIDTH; i += THREADS) {
                const int row = i / WIDTH, column = i % WIDTH;
                const bool inside = first + row < rows.count && column < rows.width;
                at(row, column) = inside ? rows.data[(first + row) * rows.stride + column] : T(0.f);
            }
            return;
        }
        const int index = threadIdx.x % CHUNKS, top = threadIdx.x / CHUNKS;
        const int limit = index * CHUNK < rows.width ? rows.count - first : 0;
        const T *source = rows.data + (first + top) * rows.stride + index * CHUNK;
#pragma unroll
        for (int i = 0; i < ROWS; i += ROWS_AT_ONCE, source += ROWS_AT_ONCE * rows.stride) {
            const bool inside = top + i < limit;
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                             shared_address(chunk(top + i, index))),
                         "l"(inside ? source : rows.data), "r"(inside ? 16 : 0)
                         : "memory");
        }
    }

    __device__ void store(const Rows<T> &rows, int first)
    {
        const int unit = rows.aligned() ? CHUNK : 1, count = min(ROWS, rows.count - first);
#pragma unroll 1
        for (int i = threadIdx.x * unit; i < count * WIDTH; i += THREADS * unit) {
            const int row = i / WIDTH, column = i % WIDTH;
            T *target = rows.data + (first + row) * rows.stride + column;
            if (column >= rows.width)
                continue;
            if (unit == CHUNK)
                *reinterpret_cast<uint4 *>(target) = *reinterpret_cast<uint4 *>(&at(row, column));
            else
                *target = at(row, column);
        }
    }
};

BT_DEVICE void await_loads()
{
    asm volatile("cp.async.wait_all;" ::: "memory");
}

} // namespace bt::attention

#endif
