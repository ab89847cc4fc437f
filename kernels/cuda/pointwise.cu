/* Scaling, filling and dropout. */
#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

template <typename X, typename Y, int N>
__global__ void scale_kernel(bt_scale_args args)
{
    int64_t at = flat_index() * N;
    if (at >= args.count)
        return;
    Floats<N> x = load<X, N>(args.x, at), y = load_addend<Y, N>(args.addend, at);
    float factor = args.scale ? args.factor * *args.scale : args.factor;
    BT_UNROLL
    for (int i = 0; i < N; i++)
        y[i] = args.addend ? fmaf(x[i], factor, y[i]) : x[i] * factor;
    store<Y>(args.y, at, y);
}

BT_DEVICE float normal_of(uint64_t bits)
{
    float u = ((bits >> 40) + 1) * 0x1p-24f, v = (bits & 0xffffff) * 0x1p-24f;
    return sqrtf(-2.0f * logf(u)) * cospif(2.0f * v);
}

template <typename T, int N>
__global__ void fill_kernel(bt_fill_args args)
{
    int64_t at = flat_index() * N;
    if (at >= args.count)
        return;
    Floats<N> y;
    BT_UNROLL
    for (int i = 0; i < N; i++) {
        y[i] = args.mean;
        if (args.std != 0.0f)
            y[i] += args.std * normal_of(bt_random_key(args.key, args.first + at + i));
    }
    store<T>(args.y, at, y);
}

template <typename T, int N>
__global__ void dropout_kernel(bt_dropout_args args)
{
    int64_t at = flat_index() * N, line = at / args.width;
    if (line >= args.batch * args.lines)
        return;
    Floats<N> x = load<T, N>(args.x, at), y = load_addend<T, N>(args.addend, at);
    uint32_t first = at - line * args.width, threshold = bt_dropout_threshold(args.mask.rate);
    uint64_t key =
        threshold ? bt_dropout_line_key(&args.mask, line / args.lines, line % args.lines) : 0;
    float factor = 1.0f / (1.0f - args.mask.rate);
    BT_UNROLL
    for (int i = 0; i < N; i++)
        y[i] += bt_random_bits(key, first + i) >= threshold ? x[i] * factor : 0.0f;
    store<T>(args.y, at, y);
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_scale(const bt_scale_args *args, const bt_launch *launch)
{
    bool wide = aligned(args->x, args->addend, args->y);
    return with_real(args->x_type, [&](auto x) {
        return with_vector(args->y_type, args->count, wide, [&](auto y, auto n) {
            launch_flat(scale_kernel<decltype(x), decltype(y), n>, args->count / n, args, launch);
        });
    });
}

bt_fault bt_cuda_fill(const bt_fill_args *args, const bt_launch *launch)
{
    return with_vector(args->type, args->count, aligned(args->y), [&](auto t, auto n) {
        launch_flat(fill_kernel<decltype(t), n>, args->count / n, args, launch);
    });
}

bt_fault bt_cuda_dropout(const bt_dropout_args *args, const bt_launch *launch)
{
    int64_t count = args->batch * args->lines * args->width;
    bool wide = aligned(args->x, args->addend, args->y);
    return with_vector(args->type, args->width, wide, [&](auto t, auto n) {
        launch_flat(dropout_kernel<decltype(t), n>, count / n, args, launch);
    });
}
