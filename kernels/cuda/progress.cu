/* Progress counters, by which a watchdog on the host sees how far a stream has come. */
#include "kernels/cuda/common.cuh"

using namespace bt;

static __global__ void increment(volatile uint64_t *counter)
{
    *counter = *counter + 1;
}

bt_fault bt_cuda_increment(const bt_launch *launch, volatile uint64_t *counter)
{
    void *mapped;
    BT_PASS_FAULT(fault_of(cudaHostGetDevicePointer(&mapped, const_cast<uint64_t *>(counter), 0)));
    increment<<<1, 1, 0, stream_of(launch)>>>(static_cast<uint64_t *>(mapped));
    return launch_fault();
}
