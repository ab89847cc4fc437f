/* The instances of Hopper attention, each in the shape that measured fastest. */
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/sm90/attention/forward.cuh"
#include "kernels/cuda/sm90/attention/key_gradients.cuh"
#include "kernels/cuda/sm90/attention/query_gradients.cuh"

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

template <bool EXTRAS>
struct Wide {
    using Forward =
        Shape<bf16, 128, EXTRAS, EXTRAS ? 2 : 3, EXTRAS ? HELD : IN_PLACE, 1, 4, Order::TOGETHER>;
    using Queries = Shape<bf16, 128, EXTRAS, 2, HELD, 1, 3, Order::TOGETHER>;
    using Keys = Shape<bf16, 128, EXTRAS, 2, IN_PLACE, 1, EXTRAS ? 3 : 4, Order::IN_TURNS>;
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
    return args.width <= 64 ? run(Narrow<EXTRAS>{}) : run(Wide<EXTRAS>{});
}

template <typename Run>
bt_fault with_shapes(const bt_attention_args &args, Run run)
{
    return args.positions || args.dropout.rate > 0 ? with_operands<true>(args, run)
                                                   : with_operands<false>(args, run);
}

} // namespace

bt_fault forward(const bt_attention_args &args, const bt_launch *launch)
{
    ForwardParameters parameters;
    BT_PASS_FAULT(describe(parameters, args));
    return with_shapes(args, [&](auto shapes) {
        return launch_pass<ForwardPass<typename decltype(shapes)::Forward>>(parameters, launch);
    });
}

bt_fault backward(const bt_attention_backward_args &args, const bt_launch *launch)
{
    BackwardParameters parameters;
    BT_PASS_FAULT(describe(parameters, args, launch));
    return with_shapes(args.forward, [&](auto shapes) {
        using Shapes = decltype(shapes);
        BT_PASS_FAULT(launch_pass<QueryGradientPass<typename Shapes::Queries>>(parameters, launch));
        return launch_pass<KeyGradientPass<typename Shapes::Keys>>(parameters, launch);
    });
}

} // namespace bt::sm90::attention
