/* How a block turns a square of a matrix into fp8, plain and transposed. Each thread has a patch,
 * which it transposes in its registers. With WHOLE, no patch crosses an edge and all are aligned.
 */
#ifndef BT_KERNELS_CUDA_QUANTIZE_CUH
#define BT_KERNELS_CUDA_QUANTIZE_CUH

#include <cuda_fp8.h>

#include "kernels/cuda/vector.cuh"

namespace bt
{

constexpr int PATCH = 8;

struct Codes {
    uint32_t words[PATCH][2];

    BT_DEVICE uint2 line(int i) const
    {
        return {words[i][0], words[i][1]};
    }

    BT_DEVICE Codes transposed() const
    {
        Codes turned;
        BT_UNROLL
        for (int i = 0; i < 8; i++) {
            const int top = i / 4 * 4, word = i / 2 % 2, half = i % 2, to = word * 4 + half * 2;
            const uint32_t zip = half ? 0x7362 : 0x5140;
            uint32_t upper = __byte_perm(words[top][word], words[top + 1][word], zip);
            uint32_t lower = __byte_perm(words[top + 2][word], words[top + 3][word], zip);
            turned.words[to][top / 4] = __byte_perm(upper, lower, 0x5410);
            turned.words[to + 1][top / 4] = __byte_perm(upper, lower, 0x7632);
        }
        return turned;
    }
};

struct Square {
    static constexpr int PATCHES = 16, SIDE = PATCHES * PATCH, THREADS = PATCHES * PATCHES;

    const int64_t rows, columns; /* of the matrix */
    int64_t top, left;
    const int down = threadIdx.x / PATCHES, across = threadIdx.x % PATCHES;

    static int count(int64_t rows, int64_t columns)
    {
        return bt_ceil_div(rows, SIDE) * bt_ceil_div(columns, SIDE);
    }

    /* The index of the square that comes `order`-th when slabs of columns are taken in turn. What
     * all rows gather from one slab then stays in the L2 cache. */
    BT_DEVICE static uint32_t in_slabs(int64_t rows, int64_t columns, uint32_t order)
    {
        constexpr uint32_t SLAB = 2;
        const uint32_t down = bt_ceil_div(rows, SIDE), across = bt_ceil_div(columns, SIDE);
        const uint32_t left = order / (down * SLAB) * SLAB, wide = min(SLAB, across - left);
        order -= left * down;
        return order / wide * across + left + order % wide;
    }

    BT_DEVICE Square(int64_t all_rows, int64_t all_columns, uint32_t index)
        : rows(all_rows), columns(all_columns)
    {
        const uint32_t in_a_row = bt_ceil_div(columns, SIDE);
        top = int64_t{index / in_a_row} * SIDE;
        left = int64_t{index % in_a_row} * SIDE;
    }

    /* Of the thread's patch. */
    BT_DEVICE int64_t row() const
    {
        return top + down * PATCH;
    }

    BT_DEVICE int64_t column() const
    {
        return left + across * PATCH;
    }

    template <bool WHOLE>
    BT_DEVICE static void write_line(uint8_t *matrix, int64_t height, int64_t width, int64_t y,
                                     int64_t x, uint2 codes)
    {
        if (y >= height || x >= width)
            return;
        if constexpr (WHOLE) {
            *reinterpret_cast<uint2 *>(matrix + y * width + x) = codes;
        } else {
            for (int i = 0; i < PATCH && x + i < width; i++)
                matrix[y * width + x + i] = (i < 4 ? codes.x : codes.y) >> i % 4 * 8;
        }
    }

    template <bool WHOLE>
    BT_DEVICE void write(const Codes &codes, uint8_t *plain, uint8_t *transposed) const
    {
        /* The places in a line are permuted, so that those written at once have their own banks. */
        __shared__ uint2 lines[SIDE][PATCHES];
        BT_UNROLL
        for (int i = 0; i < PATCH && plain; i++)
            write_line<WHOLE>(plain, rows, columns, row() + i, column(), codes.line(i));
        if (!transposed)
            return;
        const Codes turned = codes.transposed();
        BT_UNROLL
        for (int i = 0; i < PATCH; i++)
            lines[across * PATCH + i][down ^ across] = turned.line(i);
        __syncthreads();
        BT_UNROLL
        for (int i = 0; i < PATCH; i++)
            write_line<WHOLE>(transposed, columns, rows, left + down * PATCH + i,
                              top + across * PATCH, lines[down * PATCH + i][down ^ across]);
    }
};

template <typename T>
struct Patch {
    Packed<T, PATCH> lines[PATCH] = {};

    /* Line i is the matrix's row row_of(i), or zeros if that is negative. */
    template <bool WHOLE, typename Row>
    BT_DEVICE void read_lines(const Square &square, const void *x, int64_t stride, Row row_of)
    {
        const int64_t columns = square.columns - square.column();
        BT_UNROLL
        for (int i = 0; i < PATCH; i++) {
            const int64_t row = row_of(i);
            const T *from = static_cast<const T *>(x) + row * stride + square.column();
            if (row < 0 || columns <= 0)
                continue;
            if constexpr (WHOLE) {
                lines[i] = load_packed<T, PATCH>(from, 0);
            } else {
                Floats<PATCH> line;
                BT_UNROLL
                for (int j = 0; j < PATCH; j++)
                    line[j] = j < columns ? float(from[j]) : 0.0f;
                lines[i] = pack<T>(line);
            }
        }
    }

    template <bool WHOLE>
    BT_DEVICE void read(const Square &square, const void *x, int64_t stride)
    {
        read_lines<WHOLE>(square, x, stride, [&](int i) {
            return square.row() + (WHOLE ? 0 : i) < square.rows ? square.row() + i : -1;
        });
    }

    /* Line i is multiplied by factor_of(i). */
    template <__nv_fp8_interpretation_t FORMAT, typename Factor>
    BT_DEVICE Codes narrow(Factor factor_of) const
    {
        Codes codes;
        BT_UNROLL
        for (int i = 0; i < PATCH; i++) {
            const Floats<PATCH> x = lines[i].unpack();
            const float factor = factor_of(i);
            auto pair = [&](int j) -> uint32_t {
                return __nv_cvt_float2_to_fp8x2({x[j] * factor, x[j + 1] * factor}, __NV_SATFINITE,
                                                FORMAT);
            };
            codes.words[i][0] = pair(0) | pair(2) << 16;
            codes.words[i][1] = pair(4) | pair(6) << 16;
        }
        return codes;
    }
};

} // namespace bt

#endif
