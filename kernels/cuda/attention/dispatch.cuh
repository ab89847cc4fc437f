/* Chooses and launches an instance of a portable kernel. */
#ifndef BT_KERNELS_CUDA_ATTENTION_DISPATCH_CUH
#define BT_KERNELS_CUDA_ATTENTION_DISPATCH_CUH

#include "kernels/cuda/attention/math.cuh"
#include "kernels/cuda/attention/tile.cuh"

namespace bt::attention
{

template <typename Storage, typename... Arguments>
bt_fault start(void (*kernel)(Arguments...), int64_t blocks, const bt_launch *launch,
               Arguments... arguments)
{
    static_assert(sizeof(Storage) <= 99 << 10, "more shared memory than sm_86 and sm_89 have");
    BT_PASS_FAULT(allow_shared_bytes(kernel, sizeof(Storage)));
    kernel<<<blocks, THREADS, sizeof(Storage), stream_of(launch)>>>(arguments...);
    return launch_fault();
}

template <typename Storage>
__device__ Storage &shared_storage()
{
    extern __shared__ __align__(128) char dynamic_bytes[];
    return *reinterpret_cast<Storage *>(dynamic_bytes);
}

/* Calls run(math, width) with values whose types carry the precision and the padded width. */
template <typename Run>
bt_fault with_instance(const bt_attention_args &args, Run run)
{
    const auto with_width = [&](auto math) -> bt_fault {
        if (args.width <= 64)
            return run(math, std::integral_constant<int, 64>{});
        if (args.width <= 128)
            return run(math, std::integral_constant<int, 128>{});
        return run(math, std::integral_constant<int, BT_MAX_HEAD_DIM>{});
    };
    if (args.type == BT_REAL_BF16)
        return with_width(Bf16Math{});
    return args.tf32 ? with_width(Tf32Math{}) : with_width(Fp32Math{});
}

} // namespace bt::attention

#endif
