/* The tensor-core instruction, wgmma: 64 rows by 256 or 128 columns, over 32 bytes of k. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_WGMMA_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_WGMMA_CUH

#include "kernels/cuda/vector.cuh"

namespace bt::sm90::gemm
{

constexpr int STEP_BYTES = 32;

/* Of a warp's 16 rows, lane l has l / 4 and l / 4 + 8. Of each 8 columns it has 2 (l % 4) and the
 * next: first in the upper row, then in the lower. */
using Sums = float[128];
using HalfSums = float[64];

/* A lane's share of a tf32 `a`: its upper and lower row at k = l % 4, then at 4 more. */
using Fragment = Floats<4>;

/* Rounds x to tf32, and returns what that took from it, in tf32 too. */
BT_DEVICE float split_off_low(float &x)
{
    constexpr uint32_t HALF = 1 << 12, DIGITS = ~(2 * HALF - 1);
    float high = __uint_as_float((__float_as_uint(x) + HALF) & DIGITS), low = x - high;
    x = high;
    return __uint_as_float(__float_as_uint(low) + HALF); /* the tensor cores drop the rest */
}

#define BT_FIRST_NAMES                                                                             \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, "                                      \
    "%13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, "                            \
    "%26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, "                            \
    "%39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, "                            \
    "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define BT_SECOND_NAMES                                                                            \
    "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, "                            \
    "%77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, "                            \
    "%90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, "                         \
    "%103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, "               \
    "%116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define BT_SUM_NAMES "{" BT_FIRST_NAMES ", " BT_SECOND_NAMES "}"
#define BT_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BT_SUMS_16(i) BT_SUMS_4(i), BT_SUMS_4(i + 4), BT_SUMS_4(i + 8), BT_SUMS_4(i + 12)
#define BT_SUMS_64(i) BT_SUMS_16(i), BT_SUMS_16(i + 16), BT_SUMS_16(i + 32), BT_SUMS_16(i + 48)
#define BT_FRAGMENT                                                                                \
    "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),            \
        "r"(__float_as_uint(a[3]))

/* sums = a b, plus the old sums if `add`. Only bf16 may have k running down a tile. */
template <typename V>
BT_DEVICE void wgmma(Sums &sums, uint64_t a, uint64_t b, bool add)
{
    if constexpr (V::FP8)
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 " BT_SUM_NAMES
                     ", %128, %129, add, 1, 1; }"
                     : BT_SUMS_64(0), BT_SUMS_64(64)
                     : "l"(a), "l"(b), "r"(int{add}));
    else if constexpr (V::TF32)
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n256k8.f32.tf32.tf32 " BT_SUM_NAMES
                     ", %128, %129, add, 1, 1; }"
                     : BT_SUMS_64(0), BT_SUMS_64(64)
                     : "l"(a), "l"(b), "r"(int{add}));
    else
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;\n"
                     "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 " BT_SUM_NAMES
                     ", %128, %129, add, 1, 1, %131, %132; }"
                     : BT_SUMS_64(0), BT_SUMS_64(64)
                     : "l"(a), "l"(b), "r"(int{add}), "n"(int{!V::A_K_MAJOR}),
                       "n"(int{!V::B_K_MAJOR}));
}

BT_DEVICE void wgmma(Sums &sums, const Fragment &a, uint64_t b, bool add)
{
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %133, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n256k8.f32.tf32.tf32 " BT_SUM_NAMES
                 ", {%128, %129, %130, %131}, %132, add, 1, 1; }"
                 : BT_SUMS_64(0), BT_SUMS_64(64)
                 : BT_FRAGMENT, "l"(b), "r"(int{add}));
}

BT_DEVICE void wgmma(HalfSums &sums, const Fragment &a, uint64_t b, bool add)
{
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %69, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n128k8.f32.tf32.tf32 {" BT_FIRST_NAMES
                 "}, {%64, %65, %66, %67}, %68, add, 1, 1; }"
                 : BT_SUMS_64(0)
                 : BT_FRAGMENT, "l"(b), "r"(int{add}));
}

} // namespace bt::sm90::gemm

#endif
