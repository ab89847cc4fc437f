/* When the delta rule goes to the Hopper kernels, and their entry point. */
#ifndef BT_KERNELS_CUDA_SM90_DELTA_RULE_ENTRY_CUH
#define BT_KERNELS_CUDA_SM90_DELTA_RULE_ENTRY_CUH

#include "kernels/cuda/common.cuh"

namespace bt::sm90::delta_rule
{

/* Without `backward`, only args.forward is read. */
bool serves(const bt_delta_rule_backward_args &args, bool backward, const bt_launch *launch);
bt_fault run(const bt_delta_rule_backward_args &args, bool backward, const bt_launch *launch);

} // namespace bt::sm90::delta_rule

#endif
