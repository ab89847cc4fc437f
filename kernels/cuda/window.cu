#include "kernels/cuda/common.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = 256;

struct Pooled {
    float value = 0;
    int tap = 0, count = 0;
};

/* With no x, it only counts. */
template <typename T>
BT_DEVICE Pooled pool(const bt_window_args &args, bt_pixel place, int64_t channel)
{
    Pooled p;
    for (int down = 0, tap = 0; down < args.down.taps; down++) {
        for (int across = 0; across < args.across.taps; across++, tap++) {
            int64_t line = bt_window_source(&args, place, down, across);
            p.count += line >= 0;
            if (line < 0 || !args.x)
                continue;
            float x = static_cast<const T *>(args.x)[line * args.channels + channel];
            if (args.kind == BT_WINDOW_AVERAGE)
                p.value += x;
            else if (p.count == 1 || x > p.value || isnan(x))
                p = {x, tap, p.count};
        }
    }
    if (args.kind == BT_WINDOW_AVERAGE && p.count)
        p.value /= p.count;
    return p;
}

template <typename T>
__global__ void window_kernel(bt_window_args args, int64_t count)
{
    const int64_t at = int64_t{blockIdx.x} * THREADS + threadIdx.x, taps = bt_window_taps(&args);
    if (at >= count)
        return;
    const int64_t line = at / args.channels, channel = at % args.channels;
    const bt_pixel place = bt_pixel_at(line / taps, args.down.places, args.across.places);
    T *y = static_cast<T *>(args.y);
    if (args.kind != BT_WINDOW_PATCH) {
        y[at] = pool<T>(args, place, channel).value;
        return;
    }
    const int tap = line % taps;
    int64_t source = bt_window_source(&args, place, tap / args.across.taps, tap % args.across.taps);
    y[at] = source < 0 ? T(0.0f) : static_cast<const T *>(args.x)[source * args.channels + channel];
}

template <typename T>
BT_DEVICE float share(const bt_window_backward_args &args, bt_pixel place, int tap, int64_t channel)
{
    const bt_window_args &forward = args.forward;
    const int64_t from = bt_window_target(&forward, place, tap);
    const float dy = static_cast<const T *>(args.dy)[from * forward.channels + channel];
    if (forward.kind == BT_WINDOW_PATCH)
        return dy;
    const Pooled p = pool<T>(forward, place, channel);
    return forward.kind == BT_WINDOW_AVERAGE ? dy / p.count : p.tap == tap ? dy : 0.0f;
}

template <typename T>
__global__ void window_backward_kernel(bt_window_backward_args args, int64_t count)
{
    const bt_window_args &forward = args.forward;
    const int64_t at = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    if (at >= count)
        return;
    const int64_t line = at / forward.channels, channel = at % forward.channels;
    const bt_pixel own = bt_pixel_at(line, forward.down.length, forward.across.length);
    float dx = 0;
    for (int down = 0; down < forward.down.taps; down++) {
        bt_pixel place = {own.image, bt_sliding_place(forward.down, own.row, down), 0};
        for (int across = 0; place.row >= 0 && across < forward.across.taps; across++) {
            place.column = bt_sliding_place(forward.across, own.column, across);
            if (place.column >= 0)
                dx += share<T>(args, place, down * forward.across.taps + across, channel);
        }
    }
    static_cast<T *>(args.dx)[at] = dx;
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_window(const bt_window_args *args, const bt_launch *launch)
{
    const int64_t count = bt_window_lines_out(args) * args->channels;
    with_real(args->type, [&](auto t) {
        window_kernel<decltype(t)>
            <<<bt_ceil_div(count, THREADS), THREADS, 0, stream_of(launch)>>>(*args, count);
    });
    return launch_fault();
}

bt_fault bt_cuda_window_backward(const bt_window_backward_args *args, const bt_launch *launch)
{
    const int64_t count = bt_window_lines_in(&args->forward) * args->forward.channels;
    with_real(args->forward.type, [&](auto t) {
        window_backward_kernel<decltype(t)>
            <<<bt_ceil_div(count, THREADS), THREADS, 0, stream_of(launch)>>>(*args, count);
    });
    return launch_fault();
}
