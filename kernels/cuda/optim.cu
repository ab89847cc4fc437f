#include "kernels/cuda/sm90/newton_schulz.cuh"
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

/* A thread's split master weights share a byte of flags. */
constexpr int SPLIT_WIDTH = 8;

BT_DEVICE Floats<SPLIT_WIDTH> load_split(const void *compute_copy, const bt_remainder *remainder,
                                         int64_t at)
{
    const bt_remainder &block = remainder[at / BT_REMAINDER_BLOCK];
    const int within = at % BT_REMAINDER_BLOCK;
    const Floats<SPLIT_WIDTH> rounded = load<bf16, SPLIT_WIDTH>(compute_copy, at);
    const auto low = load_packed<uint32_t, SPLIT_WIDTH / 2>(block.low, within / 2);
    const uint32_t flags = block.rounded_up[within / SPLIT_WIDTH];
    Floats<SPLIT_WIDTH> master;
    BT_UNROLL
    for (int i = 0; i < SPLIT_WIDTH; i++)
        master[i] = __uint_as_float((__float_as_uint(rounded[i]) - ((flags >> i & 1) << 16)) |
                                    (low.words[i / 2] >> i % 2 * 16 & 0xffff));
    return master;
}

BT_DEVICE void store_split(void *compute_copy, bt_remainder *remainder, int64_t at,
                           const Floats<SPLIT_WIDTH> &master)
{
    bt_remainder &block = remainder[at / BT_REMAINDER_BLOCK];
    const int within = at % BT_REMAINDER_BLOCK;
    const Packed<bf16, SPLIT_WIDTH> rounded = pack<bf16>(master);
    Packed<uint32_t, SPLIT_WIDTH / 2> low = {};
    uint32_t flags = 0;
    BT_UNROLL
    for (int i = 0; i < SPLIT_WIDTH; i++) {
        const uint32_t bits = __float_as_uint(master[i]), shift = i % 2 * 16;
        low.words[i / 2] |= (bits & 0xffff) << shift;
        flags |= uint32_t{(rounded.words[i / 2] >> shift & 0xffff) != bits >> 16} << i;
    }
    *reinterpret_cast<Packed<bf16, SPLIT_WIDTH> *>(static_cast<bf16 *>(compute_copy) + at) =
        rounded;
    *reinterpret_cast<decltype(low) *>(block.low + within) = low;
    block.rounded_up[within / SPLIT_WIDTH] = uint8_t(flags);
}

__global__ void join_kernel(bt_join_master_args args)
{
    const int64_t at = flat_index() * SPLIT_WIDTH;
    if (at < args.count)
        store<float>(args.master, at, load_split(args.compute_copy, args.remainder, at));
}

__global__ void split_kernel(bt_split_master_args args)
{
    const int64_t at = flat_index() * SPLIT_WIDTH;
    if (at < args.count)
        store_split(args.compute_copy, args.remainder, at,
                    load<float, SPLIT_WIDTH>(args.master, at));
}

__global__ void step_split_kernel(bt_step_split_args args)
{
    const int64_t at = flat_index() * SPLIT_WIDTH;
    if (at >= args.count)
        return;
    Floats<SPLIT_WIDTH> master = load_split(args.compute_copy, args.remainder, at);
    const Floats<SPLIT_WIDTH> direction = load<bf16, SPLIT_WIDTH>(args.direction, at);
    const float lr = *args.lr, kept = fmaf(lr, -args.decay, 1.0f);
    BT_UNROLL
    for (int i = 0; i < SPLIT_WIDTH; i++)
        master[i] = fmaf(master[i], kept, -(direction[i] * lr));
    store_split(args.new_compute_copy, args.new_remainder, at, master);
}

template <typename State, int N, bool SPLIT = false>
__global__ void adamw_kernel(AdamW args)
{
    int64_t at = flat_index() * N;
    await_inputs();
    if (at >= args.count)
        return;
    Floats<N> master, gradient = load<float, N>(args.gradient, at);
    if constexpr (SPLIT)
        master = load_split(args.compute_copy, args.remainder, at);
    else
        master = load<float, N>(args.master, at);
    Floats<N> exp_avg = load<State, N>(args.exp_avg, at),
              exp_avg_sq = load<State, N>(args.exp_avg_sq, at);
    float rate = args.rates[0], scale = *args.gradient_scale;
    float step = rate / args.rates[1], square_correction = 1.0f / args.rates[2];
    BT_UNROLL
    for (int i = 0; i < N; i++) {
        float g = gradient[i] * scale;
        exp_avg[i] += args.mean_rate * (g - exp_avg[i]);
        exp_avg_sq[i] += args.square_rate * (g * g - exp_avg_sq[i]);
        master[i] = master[i] * (1.0f - rate * args.decay) -
                    step * exp_avg[i] / (sqrtf(exp_avg_sq[i] * square_correction) + args.epsilon);
    }
    if constexpr (std::is_same_v<State, bf16>) {
        const uint64_t key = bt_random_key(args.key, *args.step);
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            uint32_t noise = bt_random_bits(key, args.first + at + i);
            exp_avg[i] = rounded_by(exp_avg[i], noise & 0xffff);
            exp_avg_sq[i] = rounded_by(exp_avg_sq[i], noise >> 16);
        }
    }
    store<State>(args.exp_avg, at, exp_avg);
    store<State>(args.exp_avg_sq, at, exp_avg_sq);
    if (!args.keeps_gradient)
        store<float>(args.gradient, at, Floats<N>{});
    if constexpr (SPLIT) {
        store_split(args.compute_copy, args.remainder, at, master);
    } else {
        store<float>(args.master, at, master);
        if (args.compute_copy)
            store<bf16>(args.compute_copy, at, master);
    }
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_clip(const bt_clip_args *args, const bt_launch *launch)
{
    clip_kernel<<<1, 1, 0, stream_of(launch)>>>(*args);
    return launch_fault();
}

bt_fault bt_cuda_join_master(const bt_join_master_args *args, const bt_launch *launch)
{
    launch_flat(join_kernel, args->count / SPLIT_WIDTH, args, launch);
    return launch_fault();
}

bt_fault bt_cuda_split_master(const bt_split_master_args *args, const bt_launch *launch)
{
    launch_flat(split_kernel, args->count / SPLIT_WIDTH, args, launch);
    return launch_fault();
}

bt_fault bt_cuda_step_split(const bt_step_split_args *args, const bt_launch *launch)
{
    launch_flat(step_split_kernel, args->count / SPLIT_WIDTH, args, launch);
    return launch_fault();
}

bt_fault bt_cuda_newton_schulz(const bt_newton_schulz_args *args, const bt_launch *launch)
{
    return launch->hopper ? hopper_newton_schulz(*args, launch)
                          : bt_newton_schulz_by_gemms(args, launch, BT_TARGET_CUDA, bt_cuda_gemm,
                                                      bt_cuda_scale);
}

bt_fault bt_cuda_adamw(const bt_adamw_args *args, const bt_launch *launch)
{
    AdamW update = {*args, float(1.0 - args->beta1), float(1.0 - args->beta2)};
    if (args->remainder) {
        auto kernel = args->state_type == BT_REAL_F32 ? adamw_kernel<float, SPLIT_WIDTH, true>
                                                      : adamw_kernel<bf16, SPLIT_WIDTH, true>;
        launch_flat_early(kernel, args->count / SPLIT_WIDTH, &update, launch);
        return launch_fault();
    }
    bool wide =
        aligned(args->master, args->gradient, args->exp_avg, args->exp_avg_sq, args->compute_copy);
    return with_width<WIDE<float>>(args->count, wide, [&](auto n) {
        auto kernel =
            args->state_type == BT_REAL_F32 ? adamw_kernel<float, n> : adamw_kernel<bf16, n>;
        launch_flat_early(kernel, args->count / n, &update, launch);
    });
}
