#include "kernels/cuda/activation.cuh"

namespace bt
{
namespace
{

template <typename T, int N>
__global__ void activation_kernel(bt_activation_args args)
{
    int64_t at = flat_index() * N;
    if (at >= args.count)
        return;
    store<T>(args.y, at, activate<T>(args.function, load<T, N>(args.x, at)));
}

template <typename T, int N>
__global__ void activation_backward_kernel(bt_activation_backward_args args)
{
    int64_t at = flat_index() * N;
    if (at >= args.count)
        return;
    Floats<N> x = load<T, N>(args.x, at), dy = load<T, N>(args.dy, at);
    store<T>(args.dx, at, gradient<T>(args.function, x, dy));
}

template <typename T, int N>
__global__ void gated_kernel(bt_activation_args args)
{
    int64_t at = flat_index() * PAIRS<N>;
    if (at >= args.count)
        return;
    store<T>(args.y, at, gated<T>(args.function, args.limit, load_pairs<T, N>(args.x, 2 * at)));
}

template <typename T, int N>
__global__ void gated_backward_kernel(bt_activation_backward_args args)
{
    int64_t at = flat_index() * PAIRS<N>;
    if (at >= args.count)
        return;
    auto x = load_pairs<T, N>(args.x, 2 * at);
    auto dy = load<T, PAIRS<N>>(args.dy, at);
    store_pairs<T, N>(args.dx, 2 * at, gated_gradient<T>(args.function, args.limit, x, dy));
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_activation(const bt_activation_args *args, const bt_launch *launch)
{
    return with_vector(args->type, args->count, aligned(args->x, args->y), [&](auto t, auto n) {
        using T = decltype(t);
        if (bt_is_gated(args->function))
            launch_flat(gated_kernel<T, n>, args->count / PAIRS<n>, args, launch);
        else
            launch_flat(activation_kernel<T, n>, args->count / n, args, launch);
    });
}

bt_fault bt_cuda_activation_backward(const bt_activation_backward_args *args,
                                     const bt_launch *launch)
{
    bool wide = aligned(args->x, args->dy, args->dx);
    return with_vector(args->type, args->count, wide, [&](auto t, auto n) {
        using T = decltype(t);
        if (bt_is_gated(args->function))
            launch_flat(gated_backward_kernel<T, n>, args->count / PAIRS<n>, args, launch);
        else
            launch_flat(activation_backward_kernel<T, n>, args->count / n, args, launch);
    });
}
