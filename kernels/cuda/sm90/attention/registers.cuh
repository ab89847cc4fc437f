/* A warpgroup's 64 rows in registers, and the wgmma instructions that multiply them. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_REGISTERS_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_REGISTERS_CUH

#include "kernels/cuda/attention/math.cuh"
#include "kernels/cuda/sm90/attention/tile.cuh"

namespace bt::sm90::attention
{

/* A thread holds two rows of sums, and two adjacent columns of each eight. */
template <int COLUMNS>
struct Sums {
    float value[COLUMNS / 2];

    /* Calls visit(index, row, column): the thread's row 0 or 1, and the column less
     * thread_column(). */
    template <typename Visit>
    static BT_DEVICE void each(Visit visit)
    {
#pragma unroll
        for (int i = 0; i < COLUMNS / 2; i++)
            visit(i, i / 2 % 2, i / 4 * 8 + i % 2);
    }

    BT_DEVICE float &operator[](int index)
    {
        return value[index];
    }

    BT_DEVICE void scale(float upper, float lower)
    {
        each([&](int i, int row, int) { value[i] *= row == 0 ? upper : lower; });
    }

    BT_DEVICE void pin()
    {
        pin_registers(value);
    }
};

BT_DEVICE int warp_row()
{
    return threadIdx.x % WARPGROUP / WARP * WARP_ROWS;
}

BT_DEVICE int thread_row(int row)
{
    return warp_row() + threadIdx.x % WARP / QUAD + row * 8;
}

BT_DEVICE int thread_column()
{
    return threadIdx.x % QUAD * 2;
}

/* The left operand of a GEMM, in slices of 32 bytes a row. A slice's odd words are of the
 * thread's second row. */
template <typename T, int COLUMNS>
struct Fragments {
    static constexpr int SLICES = COLUMNS * sizeof(T) / SLICE_BYTES;
    Words<4> slices[SLICES];

    BT_DEVICE void load(const Tile<T, COLUMNS> &tile)
    {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < SLICES; i++)
            slices[i] = load_matrices<false>(
                tile.piece(i / 4, warp_row() + lane % 16, i % 4 * 2 + lane / 16));
    }

    /* In tf32 this permutes each eight columns, as start_mix() expects. */
    BT_DEVICE void round(Sums<COLUMNS> &sums)
    {
#pragma unroll
        for (int i = 0; i < SLICES; i++) {
            const float *x = sums.value + i * 16 / sizeof(T);
            if constexpr (is_bf16<T>)
                slices[i] = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]),
                             pack_bf16(x[6], x[7])};
            else
                slices[i] = Tf32Math::prepare(as_left_operand(x));
        }
    }

    BT_DEVICE const Words<4> &slice(int index) const
    {
        return slices[index];
    }

    BT_DEVICE void pin()
    {
#pragma unroll
        for (int i = 0; i < 4 * SLICES; i++)
            asm volatile("" : "+r"(slices[i / 4].word[i % 4])::"memory");
    }
};

#define BT_SUMS_8(mode, i)                                                                         \
    mode(sums[i]), mode(sums[i + 1]), mode(sums[i + 2]), mode(sums[i + 3]), mode(sums[i + 4]),     \
        mode(sums[i + 5]), mode(sums[i + 6]), mode(sums[i + 7])
#define BT_SUMS_32(mode, i)                                                                        \
    BT_SUMS_8(mode, i), BT_SUMS_8(mode, i + 8), BT_SUMS_8(mode, i + 16), BT_SUMS_8(mode, i + 24)
#define BT_FIRST_32                                                                                \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, "   \
    "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BT_NEXT_16 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define BT_SECOND_32                                                                               \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "             \
    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define BT_THIRD_32                                                                                \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, "             \
    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define BT_FOURTH_32                                                                               \
    "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, "   \
    "%127"
#define BT_WGMMA_64(mode, form, operands, ...)                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n64" form " {" BT_FIRST_32 "}, " operands ";"    \
                 : BT_SUMS_32(mode, 0)                                                             \
                 : __VA_ARGS__, "l"(b), "n"(ADD), "n"(DOWN))
#define BT_WGMMA_96(mode, form, operands, ...)                                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n96" form " {" BT_FIRST_32 ", " BT_NEXT_16       \
                 "}, " operands ";"                                                                \
                 : BT_SUMS_32(mode, 0), BT_SUMS_8(mode, 32), BT_SUMS_8(mode, 40)                   \
                 : __VA_ARGS__, "l"(b), "n"(ADD), "n"(DOWN))
#define BT_WGMMA_192(mode, form, operands, ...)                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n192" form " {" BT_FIRST_32 ", " BT_SECOND_32    \
                 ", " BT_THIRD_32 "}, " operands ";"                                               \
                 : BT_SUMS_32(mode, 0), BT_SUMS_32(mode, 32), BT_SUMS_32(mode, 64)                 \
                 : __VA_ARGS__, "l"(b), "n"(ADD), "n"(DOWN))
#define BT_WGMMA_256(mode, form, operands, ...)                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256" form " {" BT_FIRST_32 ", " BT_SECOND_32    \
                 ", " BT_THIRD_32 ", " BT_FOURTH_32 "}, " operands ";"                             \
                 : BT_SUMS_32(mode, 0), BT_SUMS_32(mode, 32), BT_SUMS_32(mode, 64),                \
                   BT_SUMS_32(mode, 96)                                                            \
                 : __VA_ARGS__, "l"(b), "n"(ADD), "n"(DOWN))
#define BT_WGMMA_128(mode, form, operands, ...)                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128" form " {" BT_FIRST_32 ", " BT_SECOND_32    \
                 "}, " operands ";"                                                                \
                 : BT_SUMS_32(mode, 0), BT_SUMS_32(mode, 32)                                       \
                 : __VA_ARGS__, "l"(b), "n"(ADD), "n"(DOWN))
/* A GEMM that does not add only writes its sums, which frees their registers until then. */
#define BT_WGMMA(columns, ...)                                                                     \
    do {                                                                                           \
        if constexpr (ADD)                                                                         \
            BT_WGMMA_##columns("+f", __VA_ARGS__);                                                 \
        else                                                                                       \
            BT_WGMMA_##columns("=f", __VA_ARGS__);                                                 \
    } while (0)
#define BT_BF16 "k16.f32.bf16.bf16"
#define BT_TF32 "k8.f32.tf32.tf32"
#define BT_WORDS "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3])

/* Contracts one slice, which in bf16 may run DOWN the rows of b. */
template <typename T, int ADD, int DOWN, int COLUMNS>
BT_DEVICE void multiply(Sums<COLUMNS> &sums, const Words<4> &a, uint64_t b)
{
    static_assert(COLUMNS == 64 || is_bf16<T>);
    if constexpr (!is_bf16<T>)
        BT_WGMMA(64, BT_TF32, "{%32, %33, %34, %35}, %36, %37, 1, 1", BT_WORDS);
    else if constexpr (COLUMNS == 64)
        BT_WGMMA(64, BT_BF16, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", BT_WORDS);
    else if constexpr (COLUMNS == 96)
        BT_WGMMA(96, BT_BF16, "{%48, %49, %50, %51}, %52, %53, 1, 1, %54", BT_WORDS);
    else if constexpr (COLUMNS == 128)
        BT_WGMMA(128, BT_BF16, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", BT_WORDS);
    else if constexpr (COLUMNS == 192)
        BT_WGMMA(192, BT_BF16, "{%96, %97, %98, %99}, %100, %101, 1, 1, %102", BT_WORDS);
    else
        BT_WGMMA(256, BT_BF16, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134", BT_WORDS);
}

template <typename T, int ADD, int DOWN>
BT_DEVICE void multiply(Sums<64> &sums, uint64_t a, uint64_t b)
{
    if constexpr (is_bf16<T>)
        BT_WGMMA(64, BT_BF16, "%32, %33, %34, 1, 1, 0, %35", "l"(a));
    else
        BT_WGMMA(64, BT_TF32, "%32, %33, %34, 1, 1", "l"(a));
}

/* Adds a slice that runs down the rows of both operands. */
BT_DEVICE void multiply_down(Sums<64> &sums, uint64_t a, uint64_t b)
{
    constexpr int ADD = 1, DOWN = 1;
    BT_WGMMA_64("+f", BT_BF16, "%32, %33, %34, 1, 1, %35, %35", "l"(a));
}

#undef BT_SUMS_8
#undef BT_SUMS_32
#undef BT_FIRST_32
#undef BT_NEXT_16
#undef BT_SECOND_32
#undef BT_THIRD_32
#undef BT_FOURTH_32
#undef BT_WGMMA_64
#undef BT_WGMMA_96
#undef BT_WGMMA_128
#undef BT_WGMMA_192
#undef BT_WGMMA_256
#undef BT_WGMMA
#undef BT_BF16
#undef BT_TF32
#undef BT_WORDS

} // namespace bt::sm90::attention

#endif
