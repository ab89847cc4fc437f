/* Per-token log-probabilities, and cross-entropy over a sharded vocabulary. A block takes a row. */
#include <cfloat>

#include "kernels/cuda/logits.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = 512;

BT_DEVICE bool is_unused_row(const bt_log_probs_args &args)
{
    return args.used_rows && int(blockIdx.x) >= *args.used_rows;
}

/* With no `targets`, it finds only the logsumexp. */
template <typename T, int N>
__global__ void log_probs_kernel(bt_log_probs_args args)
{
    __shared__ TeamSlots<1> largest_slots, sum_slots;
    if (is_unused_row(args))
        return;
    int64_t row_start = blockIdx.x * args.stride;
    float largest = -FLT_MAX, sum = 0;
    for (int64_t at = threadIdx.x * N; at < args.classes; at += THREADS * N) {
        Floats<N> x = load_logits<T, N>(args.logits, row_start, at, args.classes, args.soft_cap);
        float before = largest;
        BT_UNROLL
        for (int i = 0; i < N; i++)
            largest = fmaxf(largest, x[i]);
        sum *= expf(before - largest);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            sum += expf(x[i] - largest);
    }
    float row_largest = team_max(largest, largest_slots);
    sum = team_sum(sum * expf(largest - row_largest), sum_slots);
    if (threadIdx.x == 0)
        args.logsumexp[blockIdx.x] = row_largest + logf(sum);
    if (threadIdx.x > 0 || !args.targets)
        return;
    const int64_t target = bt_vocabulary_row(args.targets[blockIdx.x], args.first, args.classes);
    const float logit = target < args.classes ? load<T, 1>(args.logits, row_start + target)[0] : 0;
    args.target_logits[blockIdx.x] = soft_capped(logit, args.soft_cap);
}

template <typename T, int N>
__global__ void log_probs_backward_kernel(bt_log_probs_backward_args args)
{
    const bt_log_probs_args &f = args.forward;
    if (is_unused_row(f))
        return;
    const int64_t row = blockIdx.x, row_start = row * f.stride;
    const int64_t target = bt_vocabulary_row(f.targets[row], f.first, f.classes);
    const float logsumexp = f.logsumexp[row], inverse_cap = f.soft_cap > 0 ? 1 / f.soft_cap : 0;
    const float d_logsumexp = load_addend<float, 1>(args.d_logsumexp, row)[0];
    const float d_target = load_addend<float, 1>(args.d_target_logits, row)[0];
    for (int64_t at = threadIdx.x * N; at < f.classes; at += THREADS * N) {
        Floats<N> x = load_logits<T, N>(f.logits, row_start, at, f.classes, f.soft_cap);
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            const float d_z =
                expf(x[i] - logsumexp) * d_logsumexp + (at + i == target ? d_target : 0);
            const float t = f.soft_cap > 0 ? x[i] * inverse_cap : 0;
            x[i] = at + i < f.classes ? d_z * (1 - t * t) : 0;
        }
        store<T>(args.d_logits, row_start + at, x);
    }
}

template <typename T, int N>
__global__ void split_cross_entropy_kernel(bt_split_cross_entropy_args args)
{
    const bt_cross_entropy_args &part = args.part;
    int64_t row = blockIdx.x, row_start = row * part.stride;
    int64_t target = bt_vocabulary_row(part.targets[row], args.first, part.classes);
    float logsumexp = bt_joint_logsumexp(&args, row),
          scale = part.targets[row] < 0 ? 0 : *part.scale;
    if (threadIdx.x == 0)
        part.losses[row] =
            target < part.classes ? logsumexp - load<T, 1>(part.logits, row_start + target)[0] : 0;
    __syncthreads(); /* before the target's logit is overwritten */
    for (int64_t at = threadIdx.x * N; part.gradient && at < part.classes; at += THREADS * N) {
        Floats<N> x = load_logits<T, N>(part.logits, row_start, at, part.classes);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            x[i] = scale * (expf(x[i] - logsumexp) - (at + i == target));
        store<T>(part.logits, row_start + at, x);
    }
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_log_probs(const bt_log_probs_args *args, const bt_launch *launch)
{
    return with_vector(args->type, args->stride, aligned(args->logits), [&](auto t, auto n) {
        log_probs_kernel<decltype(t), n><<<args->rows, THREADS, 0, stream_of(launch)>>>(*args);
    });
}

bt_fault bt_cuda_log_probs_backward(const bt_log_probs_backward_args *args, const bt_launch *launch)
{
    const bt_log_probs_args &f = args->forward;
    return with_vector(f.type, f.stride, aligned(f.logits, args->d_logits), [&](auto t, auto n) {
        log_probs_backward_kernel<decltype(t), n><<<f.rows, THREADS, 0, stream_of(launch)>>>(*args);
    });
}

bt_fault bt_cuda_logsumexp(const bt_logsumexp_args *args, const bt_launch *launch)
{
    const bt_log_probs_args untargeted = {args->type,
                                          args->rows,
                                          args->classes,
                                          args->stride,
                                          0,
                                          0,
                                          const_cast<void *>(args->logits),
                                          nullptr,
                                          args->logsumexp,
                                          nullptr,
                                          nullptr};
    return bt_cuda_log_probs(&untargeted, launch);
}

bt_fault bt_cuda_split_cross_entropy(const bt_split_cross_entropy_args *args,
                                     const bt_launch *launch)
{
    const bt_cross_entropy_args &part = args->part;
    return with_vector(part.type, part.stride, aligned(part.logits), [&](auto t, auto n) {
        split_cross_entropy_kernel<decltype(t), n>
            <<<part.rows, THREADS, 0, stream_of(launch)>>>(*args);
    });
}
