/* Muon's Newton-Schulz iteration on Hopper. */
#ifndef BT_KERNELS_CUDA_SM90_NEWTON_SCHULZ_CUH
#define BT_KERNELS_CUDA_SM90_NEWTON_SCHULZ_CUH

#include "kernels/cuda/common.cuh"

namespace bt
{

bt_fault hopper_newton_schulz(const bt_newton_schulz_args &args, const bt_launch *launch);

} // namespace bt

#endif
