#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

__global__ void clip_kernel(bt_clip_args args)
{
    float norm = sqrtf(*args.sum_of_squares);
    *args.norm = norm;
    *args.factor = args.limit > 0.0f ? fminf(1.0f, args.limit / (norm + 1e-6f)) : 1.0f;
}

/* The betas' complements come from the host: gaming cards are slow at doubles. */
struct AdamW : bt_adamw_args {
    float mean_rate, square_rate;
};

BT_DEVICE float rounded_by(float x, uint32_t noise)
{
    return isfinite(x) ? __uint_as_float((__float_as_uint(x) + noise) & 0xffff0000) : x;
}

template <typename State, int N>
__global__ void adamw_kernel(AdamW args)
{
    int64_t at = flat_index() * N;
    if (at >= args.count)
        return;
    Floats<N> master = load<float, N>(args.master, at),
              gradient = load<float, N>(args.gradient, at);
    Floats<N> mean = load<State, N>(args.mean, at), square = load<State, N>(args.square, at);
    float rate = args.rates[0], scale = *args.gradient_scale;
    float step = rate / args.rates[1], square_correction = 1.0f / args.rates[2];
    BT_UNROLL
    for (int i = 0; i < N; i++) {
        float g = gradient[i] * scale;
        mean[i] += args.mean_rate * (g - mean[i]);
        square[i] += args.square_rate * (g * g - square[i]);
        master[i] = master[i] * (1.0f - rate * args.decay) -
                    step * mean[i] / (sqrtf(square[i] * square_correction) + args.epsilon);
    }
    if constexpr (std::is_same_v<State, bf16>) {
        const uint64_t key = bt_random_key(args.key, *args.step);
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            uint32_t noise = bt_random_bits(key, args.first + at + i);
            mean[i] = rounded_by(mean[i], noise & 0xffff);
            square[i] = rounded_by(square[i], noise >> 16);
        }
    }
    store<float>(args.master, at, master);
    store<State>(args.mean, at, mean);
    store<State>(args.square, at, square);
    store<float>(args.gradient, at, Floats<N>{});
    if (args.working)
        store<bf16>(args.working, at, master);
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_clip(const bt_clip_args *args, const bt_launch *launch)
{
    clip_kernel<<<1, 1, 0, stream_of(launch)>>>(*args);
    return launch_fault();
}

bt_fault bt_cuda_adamw(const bt_adamw_args *args, const bt_launch *launch)
{
    AdamW update = {*args, float(1.0 - args->beta1), float(1.0 - args->beta2)};
    bool wide = aligned(args->master, args->gradient, args->mean, args->square, args->working);
    return with_width<WIDE<float>>(args->count, wide, [&](auto n) {
        auto kernel =
            args->state_type == BT_REAL_F32 ? adamw_kernel<float, n> : adamw_kernel<bf16, n>;
        launch_flat(kernel, args->count / n, &update, launch);
    });
}
