/* The backward passes around a stored dS, the gradient of the scores. A first kernel finds the
 * deltas. The pass with resident keys then stores dS, and dq = dS k is a GEMM over its tiles. So is
 * dk = dS^T q, for heads so wide that the registers hold only one result. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_STORED_DS_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_STORED_DS_CUH

#include "kernels/cuda/sm90/attention/backward.cuh"

namespace bt::sm90::attention
{

/* Leaves every block of queries' QueryStats<false> in the workspace. */
void write_stats(const BackwardParameters &parameters, const bt_launch *launch);

/* Calls run(parameters) for each wave of heads. */
template <typename Run>
bt_fault each_wave(BackwardParameters wave, Run run)
{
    for (const int all = wave.heads; wave.first_head < all; wave.first_head += wave.heads) {
        wave.heads = std::min(wave.ds.wave_heads, all - wave.first_head);
        BT_PASS_FAULT(run(wave));
    }
    return nullptr;
}

enum class DsResult { DQ, DK };

bt_fault multiply_ds(const BackwardParameters &wave, DsResult result, const bt_launch *launch);

} // namespace bt::sm90::attention

#endif
