/* The KL divergence between rows of a teacher's and a student's logits. A block takes a row. */
#include <cfloat>

#include "kernels/cuda/logits.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = 512;

/* A thread's online softmax. */
struct RunningSum {
    float largest = -FLT_MAX, sum = 0;

    /* Returns the factor by which the terms so far have shrunk. */
    template <int N>
    __device__ float add(Floats<N> x)
    {
        const float before = largest;
        BT_UNROLL
        for (int i = 0; i < N; i++)
            largest = fmaxf(largest, x[i]);
        const float factor = expf(before - largest);
        sum *= factor;
        BT_UNROLL
        for (int i = 0; i < N; i++)
            sum += expf(x[i] - largest);
        return factor;
    }
};

template <typename T, int N>
BT_DEVICE Floats<N> load_scaled(const bt_kl_divergence_args &args, bool of_teacher, int64_t at)
{
    Floats<N> x =
        load_logits<T, N>(of_teacher ? args.teacher_logits : args.logits, blockIdx.x * args.stride,
                          at, args.classes, of_teacher ? args.teacher_soft_cap : args.soft_cap);
    BT_UNROLL
    for (int i = 0; i < N; i++)
        x[i] *= args.scale;
    return x;
}

template <typename T, int N>
__global__ void kl_divergence_kernel(bt_kl_divergence_args args)
{
    __shared__ TeamSlots<1> slots[5];
    RunningSum student, teacher;
    float gap = 0;
    for (int64_t at = threadIdx.x * N; at < args.classes; at += THREADS * N) {
        Floats<N> z = load_scaled<T, N>(args, false, at), t = load_scaled<T, N>(args, true, at);
        student.add<N>(z);
        gap *= teacher.add<N>(t);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            gap += at + i < args.classes ? expf(t[i] - teacher.largest) * (t[i] - z[i]) : 0;
    }
    const float largest = team_max(student.largest, slots[0]);
    const float teacher_largest = team_max(teacher.largest, slots[1]);
    const float teacher_factor = expf(teacher.largest - teacher_largest);
    const float sum = team_sum(student.sum * expf(student.largest - largest), slots[2]);
    const float teacher_sum = team_sum(teacher.sum * teacher_factor, slots[3]);
    gap = team_sum(gap * teacher_factor, slots[4]);
    if (threadIdx.x > 0)
        return;
    const bool any = args.classes > 0;
    args.gap[blockIdx.x] = any ? gap / teacher_sum : 0;
    args.logsumexp[blockIdx.x] = any ? largest + logf(sum) : -FLT_MAX;
    args.teacher_logsumexp[blockIdx.x] = any ? teacher_largest + logf(teacher_sum) : -FLT_MAX;
}

template <typename T, int N>
__global__ void kl_divergence_backward_kernel(bt_kl_divergence_backward_args args)
{
    const bt_kl_divergence_args &f = args.forward;
    const int64_t row = blockIdx.x;
    const float logsumexp = f.logsumexp[row], teacher_logsumexp = f.teacher_logsumexp[row];
    const float d_logsumexp = args.d_logsumexp[row], d_gap = args.d_gap[row];
    const float inverse_cap = f.soft_cap > 0 ? 1 / (f.soft_cap * f.scale) : 0;
    for (int64_t at = threadIdx.x * N; at < f.stride; at += THREADS * N) {
        Floats<N> z = load_scaled<T, N>(f, false, at), t = load_scaled<T, N>(f, true, at);
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            const float d_z =
                expf(z[i] - logsumexp) * d_logsumexp - expf(t[i] - teacher_logsumexp) * d_gap;
            const float capped = f.soft_cap > 0 ? z[i] * inverse_cap : 0;
            z[i] = at + i < f.classes ? d_z * (1 - capped * capped) * f.scale : 0;
        }
        store<T>(f.logits, row * f.stride + at, z);
    }
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_kl_divergence(const bt_kl_divergence_args *args, const bt_launch *launch)
{
    const bool is_aligned = aligned(args->logits) && aligned(args->teacher_logits);
    return with_vector(args->type, args->stride, is_aligned, [&](auto t, auto n) {
        kl_divergence_kernel<decltype(t), n><<<args->rows, THREADS, 0, stream_of(launch)>>>(*args);
    });
}

bt_fault bt_cuda_kl_divergence_backward(const bt_kl_divergence_backward_args *args,
                                        const bt_launch *launch)
{
    const bt_kl_divergence_args &f = args->forward;
    const bool is_aligned = aligned(f.logits) && aligned(f.teacher_logits);
    return with_vector(f.type, f.stride, is_aligned, [&](auto t, auto n) {
        kl_divergence_backward_kernel<decltype(t), n>
            <<<f.rows, THREADS, 0, stream_of(launch)>>>(*args);
    });
}
