/* The instances of Hopper attention, each in the shape that measured fastest. */
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/attention/sinks.cuh"
#include "kernels/cuda/sm90/attention/forward.cuh"
#include "kernels/cuda/sm90/attention/key_gradients.cuh"
#include "kernels/cuda/sm90/attention/query_gradients.cuh"
#include "kernels/cuda/sm90/attention/stored_ds.cuh"
#include "kernels/cuda/sm90/attention/wide.cuh"
#include "kernels/cuda/vector.cuh"

namespace bt::sm90::attention
{
namespace
{

constexpr bool HELD = true, IN_PLACE = false;

/* After the operands' description: warpgroups, resident rows, slots, stages and order. More
 * warpgroups hide more latency, so each pass has as many as its registers allow. */
template <bool EXTRAS>
struct Narrow {
    using Forward =
        Shape<bf16, 64, EXTRAS, EXTRAS ? 3 : 4, EXTRAS ? HELD : IN_PLACE, 3, 6, Order::TOGETHER>;
    using Queries = Shape<bf16, 64, EXTRAS, 2, HELD, 2, 7, Order::OVERLAPPED>;
    using Keys =
        Shape<bf16, 64, EXTRAS, 2, HELD, 2, 7, EXTRAS ? Order::TOGETHER : Order::OVERLAPPED>;
};

/* Rows that stay in place occupy their slot until the item ends, and a second slot lets the next
 * item start at once. */
template <int WIDTH, bool EXTRAS>
struct Wide {
    using Forward =
        std::conditional_t<WIDTH == 96 || EXTRAS,
                           Shape<bf16, WIDTH, EXTRAS, EXTRAS ? 2 : 3, HELD, 1, 4, Order::TOGETHER>,
                           Shape<bf16, WIDTH, EXTRAS, 3, IN_PLACE, 2, 3, Order::TOGETHER>>;
    using Queries = Shape<bf16, WIDTH, EXTRAS, 2, HELD, 1, 3, Order::TOGETHER>;
    using Keys = Shape<bf16, WIDTH, EXTRAS, 2, WIDTH == 96 && !EXTRAS ? HELD : IN_PLACE, 1,
                       EXTRAS ? 3 : 4, Order::IN_TURNS>;
};

template <bool EXTRAS>
struct Tf32 {
    using Forward = Shape<float, 64, EXTRAS, EXTRAS ? 2 : 3, HELD, 1, 4, Order::TOGETHER>;
    using Queries = Shape<float, 64, EXTRAS, 2, HELD, 1, 3, Order::TOGETHER>;
    using Keys =
        Shape<float, 64, EXTRAS, 2, EXTRAS ? IN_PLACE : HELD, 1, EXTRAS ? 3 : 4, Order::TOGETHER>;
};

template <bool EXTRAS, typename Run>
bt_fault with_operands(const bt_attention_args &args, Run run)
{
    if (args.type == BT_REAL_F32)
        return run(Tf32<EXTRAS>{});
    if (args.width <= 64)
        return run(Narrow<EXTRAS>{});
    return args.width <= 96 ? run(Wide<96, EXTRAS>{}) : run(Wide<128, EXTRAS>{});
}

template <typename Run>
bt_fault with_shapes(const bt_attention_args &args, bool extras, Run run)
{
    return extras ? with_operands<true>(args, run) : with_operands<false>(args, run);
}

template <typename Shapes>
bt_fault run_backward(const BackwardParameters &parameters, const bt_launch *launch)
{
    using Keys = typename Shapes::Keys;
    if constexpr (Keys::WIDTH == 128 && !Keys::EXTRAS) {
        if (parameters.ds.wave_heads) {
            write_stats(parameters, launch);
            return each_wave(parameters, [&](const BackwardParameters &wave) {
                BT_PASS_FAULT((launch_pass<KeyGradientPass<Keys, true>>(wave, launch)));
                return multiply_ds(wave, DsResult::DQ, launch);
            });
        }
    }
    BT_PASS_FAULT(launch_pass<QueryGradientPass<typename Shapes::Queries>>(parameters, launch));
    return launch_pass<KeyGradientPass<Keys>>(parameters, launch);
}

/* A thread adds up eight columns of one token's dk or dv. */
__global__ void sum_splits_kernel(bt_attention_backward_args backward, bt_heads partials,
                                  int splits)
{
    await_inputs();
    const bt_attention_args &args = backward.forward;
    const int64_t vectors = args.width / WIDE<bf16>, row = flat_index() / vectors;
    const int64_t token = row / args.heads, head = row % args.heads;
    const int64_t column = flat_index() % vectors * WIDE<bf16>;
    const int64_t width = blockIdx.y == 0 ? args.width : args.value_width;
    if (token >= args.batch * args.key_sequence || column >= width)
        return;
    const int64_t first = token * partials.token_stride + head * partials.head_stride + column;
    Floats<WIDE<bf16>> sum = {};
    for (int split = 0; split < splits; split++)
        sum += load<bf16, WIDE<bf16>>(partials.data,
                                      first + blockIdx.y * splits * args.width + split * width);
    const bt_heads &to = blockIdx.y == 0 ? backward.dk : backward.dv;
    store<bf16>(to.data, token * to.token_stride + head * to.head_stride + column, sum);
}

bt_fault sum_splits(const bt_attention_backward_args &backward, int splits, const bt_launch *launch)
{
    const bt_attention_args &args = backward.forward;
    const int64_t threads = args.batch * args.key_sequence * args.heads * args.width / WIDE<bf16>;
    launch_early(sum_splits_kernel, dim3(bt_ceil_div(threads, FLAT_THREADS), 2), FLAT_THREADS, 0,
                 launch, backward, partial_gradients(backward, splits, launch), splits);
    return launch_fault();
}

/* The deltas among the statistics in the workspace, whose blocks are `stride` bytes apart. */
struct BlockDeltas {
    const char *stats;
    int64_t blocks, stride;

    __device__ float operator()(int index, int query) const
    {
        const auto *block = reinterpret_cast<const QueryStats<false> *>(
            stats + (index * blocks + query / TOKENS) * stride);
        return block->deltas[block->place_of(query % TOKENS)];
    }
};

} // namespace

bt_fault forward(const bt_attention_args &args, const bt_launch *launch)
{
    if (needs_wide_kernels(args))
        return wide_forward(args, launch);
    ForwardParameters parameters;
    BT_PASS_FAULT(describe(parameters, args));
    return with_shapes(args, bt_attention_has_extras(&args), [&](auto shapes) {
        return launch_pass<ForwardPass<typename decltype(shapes)::Forward>>(parameters, launch);
    });
}

bt_fault backward(const bt_attention_backward_args &args, const bt_launch *launch,
                  const bt_rope_args *rope)
{
    BackwardParameters parameters;
    BT_PASS_FAULT(describe(parameters, args, launch));
    if (rope) {
        parameters.rope = {rope->positions, rope->magnitude, {}};
        memcpy(parameters.rope.frequencies, rope->frequencies, sizeof parameters.rope.frequencies);
    }
    const bool wide = needs_wide_kernels(args.forward);
    const bool extras = !wide && bt_attention_backward_has_extras(&args);
    if (wide)
        BT_PASS_FAULT(wide_backward(parameters, launch));
    else
        BT_PASS_FAULT(with_shapes(args.forward, extras, [&](auto shapes) {
            return run_backward<decltype(shapes)>(parameters, launch);
        }));
    const BlockDeltas deltas = {
        static_cast<const char *>(launch->workspace), bt_ceil_div(args.forward.sequence, TOKENS),
        extras ? BT_CUDA_ATTENTION_EXTRA_STATS_BYTES : BT_CUDA_ATTENTION_STATS_BYTES};
    BT_PASS_FAULT(differentiate_sinks(args, deltas, launch));
    return parameters.splits > 1 ? sum_splits(args, parameters.splits, launch) : nullptr;
}

} // namespace bt::sm90::attention
