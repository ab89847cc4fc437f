/* How the RoPE kernels divide a head: into width / 2 pairs, of which a thread has a run of N. The
 * rotary pairs come first. The elements outside them are paired up too, only to be copied. */
#ifndef BT_KERNELS_CUDA_ROPE_CUH
#define BT_KERNELS_CUDA_ROPE_CUH

#include "kernels/cuda/vector.cuh"

namespace bt
{

/* The columns of the two vectors that hold the N pairs from `pair` on. */
template <int N>
BT_DEVICE int2 rope_columns(const bt_rope_args &args, int pair)
{
    const int start = args.rotary_start, rotary = args.rotary_width, half = rotary / 2;
    if (pair < half)
        return args.interleaved ? int2{start + 2 * pair, start + 2 * pair + N}
                                : int2{start + pair, start + half + pair};
    const int low = pair - half, high = low + (int(args.width) - rotary) / 2;
    return {low < start ? low : low + rotary, high < start ? high : high + rotary};
}

/* T is the type of the result. For bf16 the special-function unit will do: it is good to 1e-6 once
 * the angle is within pi of zero. */
template <typename T>
BT_DEVICE void sine_and_cosine(float angle, float *sine, float *cosine)
{
    constexpr float TWO_PI = 6.2831855f, TWO_PI_REST = -1.7484555e-7f;
    if constexpr (std::is_same_v<T, float>) {
        sincosf(angle, sine, cosine);
    } else {
        const float periods = rintf(angle * (1 / TWO_PI));
        __sincosf(fmaf(-periods, TWO_PI_REST, fmaf(-periods, TWO_PI, angle)), sine, cosine);
    }
}

/* The sizes that N must divide. */
inline int64_t rope_sizes(const bt_rope_args &args)
{
    return args.width / 2 | args.rotary_width / 2 | args.rotary_start;
}

} // namespace bt

#endif
