/* Cross-entropy over classes that several ranks share. A block takes a row. */
#include <cfloat>

#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = 512;

/* A row's padding may be read along with its last logits, but never counts. */
template <typename T, int N>
BT_DEVICE Floats<N> load_logits(const void *logits, int64_t row_start, int64_t at, int64_t classes)
{
    Floats<N> x = load<T, N>(logits, row_start + at);
    BT_UNROLL
    for (int i = 0; i < N; i++)
        x[i] = at + i < classes ? x[i] : -INFINITY;
    return x;
}

template <typename T, int N>
__global__ void logsumexp_kernel(bt_logsumexp_args args)
{
    __shared__ TeamSlots<1> largest_slots, sum_slots;
    int64_t row_start = blockIdx.x * args.stride;
    float largest = -FLT_MAX, sum = 0;
    for (int64_t at = threadIdx.x * N; at < args.classes; at += THREADS * N) {
        Floats<N> x = load_logits<T, N>(args.logits, row_start, at, args.classes);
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

bt_fault bt_cuda_logsumexp(const bt_logsumexp_args *args, const bt_launch *launch)
{
    return with_vector(args->type, args->stride, aligned(args->logits), [&](auto t, auto n) {
        logsumexp_kernel<decltype(t), n><<<args->rows, THREADS, 0, stream_of(launch)>>>(*args);
    });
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
