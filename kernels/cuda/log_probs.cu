#include "kernels/cuda/common.cuh"

bt_fault bt_cuda_log_probs(const bt_log_probs_args *, const bt_launch *)
{
    return "the GPU kernels lack per-token log-probabilities: use the CPU";
}

bt_fault bt_cuda_log_probs_backward(const bt_log_probs_backward_args *, const bt_launch *)
{
    return "the GPU kernels lack per-token log-probabilities: use the CPU";
}
