/* What the CUDA kernels share: element types, vector accesses, reductions and launch errors. */
#ifndef BT_KERNELS_CUDA_COMMON_CUH
#define BT_KERNELS_CUDA_COMMON_CUH

#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <initializer_list>
#include <type_traits>

#include "kernels/kernels.h"

#define BT_DEVICE __device__ __forceinline__

/* Returns the fault of a call that has one. */
#define BT_PASS_FAULT(call)                                                                        \
    do {                                                                                           \
        if (bt_fault passed_fault = (call))                                                        \
            return passed_fault;                                                                   \
    } while (0)

namespace bt
{

using bf16 = __nv_bfloat16;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

inline bt_fault fault_of(cudaError_t status)
{
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

/* The outcome of the launches just made. */
inline bt_fault launch_fault()
{
    return fault_of(cudaGetLastError());
}

inline cudaStream_t stream_of(const bt_launch *launch)
{
    return static_cast<cudaStream_t>(launch->stream);
}

/* A kernel must ask for more than 48 KiB of dynamic shared memory. */
template <typename Kernel>
bt_fault allow_shared_bytes(Kernel kernel, size_t bytes)
{
    return fault_of(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, (int)bytes));
}

/* Whether the GPU is a Hopper, and this file was built for one. */
[[maybe_unused]] static bool runs_hopper_code(const bt_launch *launch)
{
    bool built = false;
    for (int architecture : {__CUDA_ARCH_LIST__})
        built |= architecture == 900;
    return built && launch->hopper;
}

/* Lets a kernel set itself up while the one before it ends, where the GPU and the build allow.
 * It must call await_inputs() before it touches global memory. */
template <typename... Parameters, typename... Arguments>
static void launch_clusters_early(void (*kernel)(Parameters...), dim3 grid, dim3 cluster,
                                  dim3 block, size_t shared_bytes, const bt_launch *launch,
                                  const Arguments &...arguments)
{
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = !launch->shares_sms;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {cluster.x, cluster.y, cluster.z};
    cudaLaunchConfig_t config = {grid, block, shared_bytes, stream_of(launch), attributes, 0};
    if (runs_hopper_code(launch))
        config.numAttrs = cluster.x * cluster.y * cluster.z > 1 ? 2 : 1;
    cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <typename... Parameters, typename... Arguments>
static void launch_early(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes,
                         const bt_launch *launch, const Arguments &...arguments)
{
    launch_clusters_early(kernel, grid, 1, block, shared_bytes, launch, arguments...);
}

BT_DEVICE void await_inputs()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/* As await_inputs(), but the next kernel may start before the one ahead of this has ended. In a
 * chain of short kernels, GEMMs can then read their weights while memory would be idle. */
BT_DEVICE void await_inputs_in_chain()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

/* Whether every pointer allows 16-byte accesses. NULL does. */
template <typename... Pointers>
bool aligned(Pointers... pointers)
{
    return ((reinterpret_cast<uintptr_t>(pointers) | ...) & 15) == 0;
}

/* Calls `body` with a value of the element type. */
template <typename Body>
auto with_real(bt_real type, Body body)
{
    return type == BT_REAL_F32 ? body(float{}) : body(bf16{});
}

/* Two numbers as the halves of a register, `low` at the lower address. */
BT_DEVICE uint32_t pack_bf16(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

BT_DEVICE float2 unpack_bf16(uint32_t pair)
{
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
}

/* One special-function instruction, within two units in the last place. */
BT_DEVICE float fast_exp2(float x)
{
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* Every lane gets the result over its aligned group of LANES lanes. */
template <int LANES = WARP>
BT_DEVICE float warp_sum(float x)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    return x;
}

template <int LANES = WARP>
BT_DEVICE float warp_max(float x)
{
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2)
        x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
}

BT_DEVICE uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

} // namespace bt

#endif
