/* Fused linear cross-entropy, with no pass over the logits.
 *
 * A softmax may take its exponentials relative to any number in the row's range, and the target's
 * logit is one that is known beforehand. So the first GEMM stores the exponentials, e. With the
 * target's taken out, the second GEMM makes e x head and sums each row of e as it goes. What
 * is left is to divide by the sums, which is done to the narrow side of each gradient GEMM. */
#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

/* The target's exponential is 2^-HEADROOM, which leaves the others room for a loss of 100. */
constexpr float HEADROOM = 60.0f, OWN_TERM = 0x1p-60f, LARGEST_SUM = 0x1p85f;
constexpr int THREADS = 128;

struct Head : bt_head_loss_args {
    void *exponentials;
    int64_t stride;
    void *scaled_hidden;
    float *shifts; /* e = 2^(logit / ln 2 - shift) */
    float *others; /* the sum of a row's e without the target's */
};

/* A whole warp computes it, in units of ln 2. */
template <typename T>
BT_DEVICE float logit_of(const Head &head, int64_t row, int64_t entry)
{
    constexpr int N = WIDE<T>;
    float total = 0.0f;
#pragma unroll 4
    for (int column = threadIdx.x % WARP * N; column < head.width; column += WARP * N) {
        Floats<N> x = load<T, N>(head.hidden, row * head.width + column);
        Floats<N> weights = load<T, N>(head.head, entry * head.width + column);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            total = fmaf(x[i], weights[i], total);
    }
    return warp_sum(total) * LOG2_E;
}

template <typename T>
BT_DEVICE T *exponentials_of(const Head &head, int64_t row)
{
    return static_cast<T *>(head.exponentials) + row * head.stride;
}

/* A row without a target becomes all zeros. */
template <typename T>
__global__ void shift_kernel(Head head)
{
    int64_t row = (int64_t{blockIdx.x} * THREADS + threadIdx.x) / WARP;
    await_inputs();
    if (row >= head.rows)
        return;
    int target = bt_class_or_none(head.targets[row], head.classes);
    float shift = target < 0 ? INFINITY : logit_of<T>(head, row, target) + HEADROOM;
    if (threadIdx.x % WARP == 0)
        head.shifts[row] = shift;
}

/* Apart from the others, it cannot swamp them when the model is nearly sure. */
template <typename T>
__global__ void remove_target_kernel(Head head)
{
    int64_t row = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    await_inputs();
    if (row < head.rows && bt_class_or_none(head.targets[row], head.classes) >= 0)
        exponentials_of<T>(head, row)[head.targets[row]] = 0.0f;
}

struct Softmax {
    float own, others, loss;
};

/* A row that overflowed is done again by its block, relative to its largest logit. This takes
 * milliseconds, but only a model that is lost has such rows. */
template <typename T>
BT_DEVICE Softmax redo_row(const Head &head, int64_t row, int target)
{
    constexpr int N = WIDE<T>;
    __shared__ TeamSlots<1> slots[2];
    T *e = exponentials_of<T>(head, row);
    float own = logit_of<T>(head, row, target), largest = own, others = 0.0f;
    for (int entry = threadIdx.x / WARP; entry < head.classes; entry += THREADS / WARP)
        largest = fmaxf(largest, logit_of<T>(head, row, entry));
    largest = team_max(largest, slots[0]);
    for (int entry = threadIdx.x / WARP; entry < head.classes; entry += THREADS / WARP) {
        T term = entry == target ? 0.0f : exp2f(logit_of<T>(head, row, entry) - largest);
        if (threadIdx.x % WARP == 0) {
            e[entry] = term;
            others += float(term);
        }
    }
    others = team_sum(others, slots[1]);

    for (int column = threadIdx.x * N; column < head.width; column += THREADS * N) {
        Floats<N> total = {};
        for (int entry = 0; entry < head.classes; entry++) {
            Floats<N> weights = load<T, N>(head.head, entry * head.width + column);
            BT_UNROLL
            for (int i = 0; i < N; i++)
                total[i] = fmaf(e[entry], weights[i], total[i]);
        }
        store<T>(head.d_hidden, row * head.width + column, total);
    }
    __syncthreads(); /* before the target's place in e is written */
    float own_term = exp2f(own - largest);
    return {own_term, others, logf(own_term + others) + (largest - own) / LOG2_E};
}

/* With -others in the target's place, a row of e is the logits' gradient times the row's sum. */
template <typename T>
__global__ void normalise_kernel(Head head)
{
    constexpr int N = WIDE<T>;
    await_inputs();
    int64_t row = blockIdx.x;
    int target = bt_class_or_none(head.targets[row], head.classes);
    Softmax softmax = {OWN_TERM, head.others[row], 0.0f};
    if (softmax.others > LARGEST_SUM && target >= 0)
        softmax = redo_row<T>(head, row, target);
    else if (target >= 0)
        softmax.loss = softmax.others < 1.0f ? log1pf(softmax.others / OWN_TERM)
                                             : logf(softmax.others) + HEADROOM / LOG2_E;

    float factor = target < 0 ? 0.0f : *head.scale / (softmax.own + softmax.others);
    for (int column = threadIdx.x * N; column < head.width; column += THREADS * N) {
        int64_t at = row * head.width + column;
        Floats<N> x = load<T, N>(head.hidden, at), dx = load<T, N>(head.d_hidden, at);
        Floats<N> weights = load<T, N>(head.head, max(target, 0) * head.width + column);
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            dx[i] = fmaf(-softmax.others, weights[i], dx[i]) * factor;
            x[i] *= factor;
        }
        store<T>(head.d_hidden, at, dx);
        store<T>(head.scaled_hidden, at, x);
    }
    if (threadIdx.x == 0) {
        head.losses[row] = softmax.loss;
        if (target >= 0)
            exponentials_of<T>(head, row)[target] = -softmax.others;
    }
}

/* Only this GEMM suits fp8: the gradients sum many tiny terms, which its short sums would drop.
 * The copy of hidden and its scale borrow places that are not yet in use. */
bt_fault make_exponentials(const Head &head, bt_gemm_args logits, const bt_launch *launch)
{
    uint8_t *copy = static_cast<uint8_t *>(head.scaled_hidden);
    bt_quantize_args hidden = {head.type, head.rows, head.width, head.hidden,
                               nullptr,   copy,      nullptr,    head.others};
    bt_gemm_args narrow = logits;
    narrow.a.data = copy;
    narrow.a_scale = hidden.scale;
    narrow.b.data = head.head_plain;
    narrow.b_scale = head.head_scale;
    if (!head.head_plain || head.type != BT_REAL_BF16 || !hopper_gemm_fits(narrow))
        return hopper_gemm(logits, launch, head.shifts);
    BT_PASS_FAULT(bt_cuda_quantize(&hidden, launch));
    return hopper_gemm(narrow, launch, head.shifts);
}

template <typename T>
bt_fault fused_head_loss(const bt_head_loss_args &args, bt_head_steps steps)
{
    const bt_launch *launch = &steps.launch;
    T *scaled_hidden = static_cast<T *>(steps.spare);
    float *shifts = reinterpret_cast<float *>(scaled_hidden + args.rows * args.width);
    Head head = {args,          steps.logits.out, steps.logits.out_stride,
                 scaled_hidden, shifts,           shifts + args.rows};
    steps.d_hidden.a_sums = head.others;
    steps.d_head.b.data = scaled_hidden;

    launch_early(shift_kernel<T>, bt_ceil_div(args.rows * WARP, THREADS), THREADS, 0, launch, head);
    BT_PASS_FAULT(make_exponentials(head, steps.logits, launch));
    launch_early(remove_target_kernel<T>, bt_ceil_div(args.rows, THREADS), THREADS, 0, launch,
                 head);
    BT_PASS_FAULT(hopper_gemm(steps.d_hidden, launch));
    launch_early(normalise_kernel<T>, args.rows, THREADS, 0, launch, head);
    BT_PASS_FAULT(launch_fault());
    return args.d_head ? bt_cuda_gemm(&steps.d_head, launch) : nullptr;
}

bool fusable(const bt_head_steps &steps)
{
    bt_gemm_args summing = steps.d_hidden;
    summing.a_sums = static_cast<float *>(steps.spare);
    bool rounded = summing.type == BT_REAL_BF16 || summing.tf32; /* the shift costs fp32 digits */
    return steps.launch.hopper && rounded && summing.out && hopper_gemm_fits(steps.logits) &&
           hopper_gemm_fits(summing) && hopper_gemm_pays(summing, steps.launch.workers);
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_head_loss(const bt_head_loss_args *args, const bt_launch *launch)
{
    bt_head_steps steps = bt_head_steps_of(args, launch, BT_TARGET_CUDA);
    if (!fusable(steps))
        return bt_head_steps_run(&steps, bt_cuda_gemm, bt_cuda_cross_entropy);
    return with_real(args->type,
                     [&](auto t) { return fused_head_loss<decltype(t)>(*args, steps); });
}
