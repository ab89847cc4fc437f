/* The three precisions of mma.sync. One instruction contracts 32 bytes of each operand's rows. */
#ifndef BT_KERNELS_CUDA_ATTENTION_MATH_CUH
#define BT_KERNELS_CUDA_ATTENTION_MATH_CUH

#include "kernels/cuda/attention/problem.cuh"

namespace bt::attention
{

template <int COUNT>
struct Words {
    uint32_t word[COUNT];
};

template <bool TRANSPOSED>
BT_DEVICE Words<4> load_matrices(const void *row)
{
    Words<4> x;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                     : "r"(shared_address(row))
                     : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                     : "r"(shared_address(row))
                     : "memory");
    return x;
}

/* Eight columns of sums as a tf32 operand. A lane's two adjacent columns stand four apart in it, so
 * the other operand's rows must be taken in that order too. */
BT_DEVICE Words<4> as_left_operand(const float *sums)
{
    return {__float_as_uint(sums[0]), __float_as_uint(sums[2]), __float_as_uint(sums[1]),
            __float_as_uint(sums[3])};
}

#define BT_MMA(shape_and_types, sum, a, b)                                                         \
    asm("mma.sync.aligned." shape_and_types                                                        \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                   \
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]),          \
          "r"(b.word[1]))

struct Bf16Math {
    using Element = bf16;

    template <int COUNT>
    __device__ static Words<COUNT> prepare(Words<COUNT> x)
    {
        return x;
    }

    __device__ static void multiply_add(float *sum, const Words<4> &a, const Words<2> &b)
    {
        BT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", sum, a, b);
    }
};

struct Tf32Math {
    using Element = float;

    /* The tensor cores truncate, which would shrink every product. Growing each operand by what
     * it loses on average removes that bias in one instruction, and keeps a NaN. */
    template <int COUNT>
    __device__ static Words<COUNT> prepare(Words<COUNT> x)
    {
#pragma unroll
        for (uint32_t &word : x.word)
            word = __float_as_uint(__uint_as_float(word) * 1.000352f);
        return x;
    }

    __device__ static void multiply_add(float *sum, const Words<4> &a, const Words<2> &b)
    {
        BT_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", sum, a, b);
    }
};

/* 3xTF32: each operand is the sum of two tf32 numbers; the product of the two small ones is
 * dropped. */
struct Fp32Math {
    using Element = float;

    template <int COUNT>
    struct Split {
        Words<COUNT> high, low;
    };

    template <int COUNT>
    __device__ static Split<COUNT> prepare(Words<COUNT> x)
    {
        Split<COUNT> split;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const uint32_t high = (x.word[i] + 0x1000) & 0xffffe000; /* a NaN lives on in `low` */
            split.high.word[i] = high;
            split.low.word[i] = __float_as_uint(__uint_as_float(x.word[i]) - __uint_as_float(high));
        }
        return split;
    }

    /* The tensor cores truncate their sums too, so long ones are kept outside them. */
    __device__ static void multiply_add(float *sum, const Split<4> &a, const Split<2> &b)
    {
        float part[4] = {};
        Tf32Math::multiply_add(part, a.low, b.high);
        Tf32Math::multiply_add(part, a.high, b.low);
        Tf32Math::multiply_add(part, a.high, b.high);
#pragma unroll
        for (int i = 0; i < 4; i++)
            sum[i] += part[i];
    }
};

#undef BT_MMA

} // namespace bt::attention

#endif
