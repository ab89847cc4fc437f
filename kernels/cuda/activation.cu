#include "kernels/cuda/activation.cuh"

namespace bt
{
namespace
{

/* SwiGLU's x and dx move as whole vectors, and its y and dy as halves. */
template <int N>
constexpr int PAIRS = (N + 1) / 2;

/* A lone pair is aligned only to its elements. */
template <typename T, int N>
BT_DEVICE Floats<2 * PAIRS<N>> load_pairs(const void *x, int64_t at)
{
    if constexpr (N == 1)
        return {load<T, 1>(x, at)[0], load<T, 1>(x, at + 1)[0]};
    else
        return load<T, N>(x, at);
}

template <typename T, int N>
BT_DEVICE void store_pairs(void *x, int64_t at, const Floats<2 * PAIRS<N>> &pairs)
{
    if constexpr (N == 1) {
        store<T, 1>(x, at, {pairs[0]});
        store<T, 1>(x, at + 1, {pairs[1]});
    } else {
        store<T, N>(x, at, pairs);
    }
}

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
__global__ void swiglu_kernel(bt_activation_args args)
{
    int64_t at = flat_index() * PAIRS<N>;
    if (at >= args.count)
        return;
    store<T>(args.y, at, swiglu<T>(load_pairs<T, N>(args.x, 2 * at)));
}

template <typename T, int N>
__global__ void swiglu_backward_kernel(bt_activation_backward_args args)
{
    int64_t at = flat_index() * PAIRS<N>;
    if (at >= args.count)
        return;
    auto x = load_pairs<T, N>(args.x, 2 * at);
    auto dy = load<T, PAIRS<N>>(args.dy, at);
    store_pairs<T, N>(args.dx, 2 * at, swiglu_gradient<T>(x, dy));
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_activation(const bt_activation_args *args, const bt_launch *launch)
{
    return with_vector(args->type, args->count, aligned(args->x, args->y), [&](auto t, auto n) {
        using T = decltype(t);
        if (args->function == BT_ACTIVATE_SWIGLU)
            launch_flat(swiglu_kernel<T, n>, args->count / PAIRS<n>, args, launch);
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
        if (args->function == BT_ACTIVATE_SWIGLU)
            launch_flat(swiglu_backward_kernel<T, n>, args->count / PAIRS<n>, args, launch);
        else
            launch_flat(activation_backward_kernel<T, n>, args->count / n, args, launch);
    });
}
