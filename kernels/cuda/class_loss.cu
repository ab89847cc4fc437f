#include "kernels/cuda/common.cuh"

namespace bt
{
namespace
{

constexpr int ROWS = 8; /* of a block, with a warp each */

template <typename T>
__global__ void class_loss_kernel(bt_class_loss_args args)
{
    const int64_t row = int64_t{blockIdx.x} * ROWS + threadIdx.y, classes = args.classes;
    if (row >= args.rows)
        return;
    const T *logits = static_cast<const T *>(args.logits) + row * classes;
    float top = -INFINITY, sum = 0;
    for (int64_t i = threadIdx.x; i < classes; i += WARP)
        top = fmaxf(top, logits[i]);
    top = warp_max(top);
    for (int64_t i = threadIdx.x; i < classes; i += WARP)
        sum += expf(float(logits[i]) - top);
    sum = warp_sum(sum);

    const int32_t target = args.targets[row];
    const float weight = bt_class_weight(&args, target);
    if (!args.d_losses) {
        if (threadIdx.x == 0)
            args.losses[row] = weight == 0 ? 0 : weight * (top - float(logits[target]) + logf(sum));
        return;
    }
    const float factor = weight * args.d_losses[row];
    for (int64_t i = threadIdx.x; i < classes; i += WARP)
        static_cast<T *>(args.d_logits)[row * classes + i] =
            factor * (expf(float(logits[i]) - top) / sum - (i == target));
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_class_loss(const bt_class_loss_args *args, const bt_launch *launch)
{
    with_real(args->type, [&](auto t) {
        class_loss_kernel<decltype(t)>
            <<<bt_ceil_div(args->rows, ROWS), dim3(WARP, ROWS), 0, stream_of(launch)>>>(*args);
    });
    return launch_fault();
}
