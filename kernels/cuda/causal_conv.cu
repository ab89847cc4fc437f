/* The causal convolution. A thread has one task, and neighbours have neighbouring channels. */
#include "kernels/causal_conv_tasks.h"
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

constexpr int USUAL_TAPS = 4;

/* With the type a constant, a task's loads and stores have no branches. */
template <bt_real TYPE>
__global__ void forward_kernel(bt_causal_conv_args args)
{
    args.type = TYPE;
    if (flat_index() < bt_causal_conv_segments(&args) * args.channels)
        bt_conv_forward_task(&args, flat_index() / args.channels, flat_index() % args.channels);
}

struct Backward : bt_causal_conv_backward_args {
    float *partials;
};

template <bt_real TYPE>
__global__ void backward_kernel(Backward args)
{
    args.forward.type = TYPE;
    const int64_t channels = args.forward.channels;
    if (flat_index() < bt_causal_conv_segments(&args.forward) * channels)
        bt_conv_backward_task(&args, flat_index() / channels, flat_index() % channels,
                              args.partials);
}

/* The tasks of N channels at once, in bf16 with the usual taps. Tokens are loaded in batches, so
 * that enough bytes are in flight. Arrays of TAPS are by lag. */
struct WideTask {
    static constexpr int N = 4, TAPS = USUAL_TAPS, BATCH = 8;
    static_assert(BT_CONV_SEGMENT % BATCH == 0, "a batch lies in a segment, or ends its sample");
    using Vector = Packed<bf16, N>;

    const bt_causal_conv_args &args;
    const int64_t segment = flat_index() / (args.channels / N);
    const int channel = flat_index() % (args.channels / N) * N;
    int64_t first; /* counts over the whole batch; the next two count from it */
    int count, to_sample_end;
    Floats<N> weights[TAPS], inputs[TAPS] = {};

    static bool fits(const bt_causal_conv_args &args)
    {
        return args.type == BT_REAL_BF16 && args.taps == TAPS && args.channels % N == 0 &&
               aligned(args.x, args.weight);
    }

    BT_DEVICE explicit WideTask(const bt_causal_conv_args &given) : args(given)
    {
        const int per_sample = bt_ceil_div(args.sequence, BT_CONV_SEGMENT);
        const int start = segment % per_sample * BT_CONV_SEGMENT;
        first = segment / per_sample * args.sequence + start;
        to_sample_end = args.sequence - start;
        count = min(to_sample_end, BT_CONV_SEGMENT);
        const auto all = load<float, N * TAPS>(args.weight, channel * TAPS);
        BT_UNROLL
        for (int i = 0; i < N * TAPS; i++)
            weights[TAPS - 1 - i % TAPS][i / TAPS] = all[i];
        BT_UNROLL
        for (int lag = 0; lag < TAPS - 1 && start > 0; lag++)
            inputs[lag] = load<bf16, N>(args.x, place_of(-1 - lag));
    }

    BT_DEVICE int64_t place_of(int token) const
    {
        return (first + token) * args.channels + channel;
    }

    /* Zeros stand for the tokens from `end` on. */
    BT_DEVICE void read(Vector (&batch)[BATCH], const void *array, int token, int end) const
    {
        BT_UNROLL
        for (int i = 0; i < BATCH; i++)
            batch[i] =
                token + i < end ? load_packed<bf16, N>(array, place_of(token + i)) : Vector{};
    }

    BT_DEVICE void read_reaches(int (&reaches)[BATCH], int token, int end) const
    {
        BT_UNROLL
        for (int i = 0; i < BATCH; i++)
            reaches[i] =
                args.positions && token + i < end ? args.positions[first + token + i] : TAPS;
    }

    static BT_DEVICE void push(Floats<N> (&by_lag)[TAPS], const Floats<N> &x)
    {
        BT_UNROLL
        for (int lag = TAPS - 1; lag > 0; lag--)
            by_lag[lag] = by_lag[lag - 1];
        by_lag[0] = x;
    }

    /* Moves on to a token, and returns its sums before SiLU. */
    BT_DEVICE Floats<N> advance(Vector x, int reach)
    {
        push(inputs, x.unpack());
        Floats<N> sums = {};
        BT_UNROLL
        for (int i = 0; i < N * TAPS; i++)
            if (i / N <= reach)
                sums[i % N] = fmaf(weights[i / N][i % N], inputs[i / N][i % N], sums[i % N]);
        return sums;
    }
};

__global__ void wide_forward_kernel(const __grid_constant__ bt_causal_conv_args args)
{
    constexpr int BATCH = WideTask::BATCH;
    if (flat_index() * WideTask::N >= bt_causal_conv_segments(&args) * args.channels)
        return;
    WideTask task(args);
    for (int token = 0; token < task.count; token += BATCH) {
        WideTask::Vector x[BATCH];
        int reaches[BATCH];
        task.read(x, args.x, token, task.count);
        task.read_reaches(reaches, token, task.count);
        BT_UNROLL
        for (int i = 0; i < BATCH; i++) {
            const auto y = activate<bf16>(BT_ACTIVATE_SILU, task.advance(x[i], reaches[i]));
            if (token + i < task.count)
                store<bf16>(args.y, task.place_of(token + i), y);
        }
    }
}

/* It goes on past the segment's end, as later tokens add to the segment's last dx. */
__global__ void __launch_bounds__(FLAT_THREADS, 2)
    wide_backward_kernel(const __grid_constant__ Backward args)
{
    constexpr int N = WideTask::N, TAPS = WideTask::TAPS, BATCH = WideTask::BATCH;
    if (flat_index() * N >= bt_causal_conv_segments(&args.forward) * args.forward.channels)
        return;
    WideTask task(args.forward);
    const int end = min(task.count + TAPS - 1, task.to_sample_end);
    Floats<N> dx[TAPS] = {};
    Floats<N *TAPS> d_weights = {};
    for (int token = 0; token < task.count + TAPS - 1; token += BATCH) {
        WideTask::Vector x[BATCH], dy[BATCH];
        int reaches[BATCH];
        task.read(x, args.forward.x, token, end);
        task.read(dy, args.dy, token, end);
        task.read_reaches(reaches, token, end);
        BT_UNROLL
        for (int i = 0; i < BATCH; i++) {
            const Floats<N> d =
                gradient<float>(BT_ACTIVATE_SILU, task.advance(x[i], reaches[i]), dy[i].unpack());
            task.push(dx, {});
            BT_UNROLL
            for (int j = 0; j < N * TAPS; j++) {
                const int lag = j / N, c = j % N;
                if (lag <= reaches[i])
                    dx[lag][c] = fmaf(d[c], task.weights[lag][c], dx[lag][c]);
                if (lag <= reaches[i] && token < task.count)
                    d_weights[(c + 1) * TAPS - 1 - lag] += d[c] * task.inputs[lag][c];
            }
            if (const int done = token + i - (TAPS - 1); done >= 0 && done < task.count)
                store<bf16>(args.dx, task.place_of(done), dx[TAPS - 1]);
        }
    }
    store<float>(args.partials, (task.segment * args.forward.channels + task.channel) * TAPS,
                 d_weights);
}

template <bool SAVES>
__global__ void step_kernel(bt_causal_conv_step_args args)
{
    const int64_t token = flat_index() / args.tokens.channels;
    if (token < args.tokens.sequence)
        (SAVES ? bt_conv_save_task : bt_conv_step_task)(&args, token,
                                                        flat_index() % args.tokens.channels);
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_causal_conv(const bt_causal_conv_args *args, const bt_launch *launch)
{
    BT_PASS_FAULT(bt_causal_conv_fault(args));
    const int64_t tasks = bt_causal_conv_segments(args) * args->channels;
    if (WideTask::fits(*args) && aligned(args->y))
        launch_flat(wide_forward_kernel, tasks / WideTask::N, args, launch);
    else
        launch_flat(args->type == BT_REAL_F32 ? forward_kernel<BT_REAL_F32>
                                              : forward_kernel<BT_REAL_BF16>,
                    tasks, args, launch);
    return launch_fault();
}

bt_fault bt_cuda_causal_conv_backward(const bt_causal_conv_backward_args *args,
                                      const bt_launch *launch)
{
    const bt_causal_conv_args &forward = args->forward;
    BT_PASS_FAULT(bt_causal_conv_fault(&forward));
    const int64_t segments = bt_causal_conv_segments(&forward);
    const Backward backward = {*args, static_cast<float *>(launch->workspace)};
    const int64_t tasks = segments * forward.channels;
    if (WideTask::fits(forward) && aligned(args->dy, args->dx))
        launch_flat(wide_backward_kernel, tasks / WideTask::N, &backward, launch);
    else
        launch_flat(forward.type == BT_REAL_F32 ? backward_kernel<BT_REAL_F32>
                                                : backward_kernel<BT_REAL_BF16>,
                    tasks, &backward, launch);
    BT_PASS_FAULT(launch_fault());
    return finish_sums(segments, forward.channels * forward.taps,
                       {backward.partials, args->d_weight_addend, args->d_weight}, {}, launch);
}

bt_fault bt_cuda_causal_conv_step(const bt_causal_conv_step_args *args, const bt_launch *launch)
{
    const int64_t tasks = args->tokens.sequence * args->tokens.channels;
    launch_flat(step_kernel<false>, tasks, args, launch);
    launch_flat(step_kernel<true>, tasks, args, launch);
    return launch_fault();
}
