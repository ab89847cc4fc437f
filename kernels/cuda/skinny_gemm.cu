/* Skinny GEMMs, for decoding: they have few rows, so reading the weights bounds their speed. */
#include "kernels/cuda/skinny/common.cuh"
#include "kernels/workspace.h"

namespace bt::skinny
{
namespace
{

bt_fault multiply_in_bands(const bt_skinny_gemm_args &args, const bt_launch *launch)
{
    const bt_gemm_args &whole = args.matmul;
    for (int64_t top = 0; top < whole.m; top += MOST_ROWS) {
        const auto from_top = [&](const void *array, int64_t width) {
            return array ? static_cast<bf16 *>(const_cast<void *>(array)) + top * width : nullptr;
        };
        bt_gemm_args p = whole;
        p.m = bt_least(whole.m - top, MOST_ROWS);
        p.a.data = from_top(p.a.data, p.k);
        p.addend = from_top(p.addend, p.n);
        p.out = from_top(p.out, p.n);
        p.activated = from_top(p.activated, p.n / bt_inputs_per_output(p.function));
        BT_PASS_FAULT(args.exponents ? multiply_mxfp4(p, args.exponents, launch)
                                     : multiply_bf16(p, launch));
    }
    return nullptr;
}

template <typename T>
__global__ void unpack_kernel(bt_skinny_gemm_args args)
{
    const int64_t word = flat_index();
    if (word >= args.matmul.n * args.matmul.k / 8)
        return;
    const uint32_t codes = static_cast<const uint32_t *>(args.matmul.b.data)[word];
    const float scale = bt_mxfp4_scale(args.exponents[word / 4]);
    Floats<8> numbers;
    BT_UNROLL
    for (int i = 0; i < 8; i++)
        numbers[i] = bt_mxfp4_number(codes >> 4 * i) * scale;
    store<T>(args.matmul.out, 8 * word, numbers);
}

bt_fault unpack_and_multiply(const bt_skinny_gemm_args &args, const bt_launch *launch)
{
    bt_gemm_args wide = args.matmul;
    bt_workspace workspace = {static_cast<char *>(launch->workspace), 0};
    bt_skinny_gemm_args unpacking = args;
    wide.b.data = unpacking.matmul.out =
        bt_workspace_take(&workspace, wide.n * wide.k * bt_real_bytes(wide.type));
    with_real(wide.type, [&](auto t) {
        launch_flat(unpack_kernel<decltype(t)>, wide.n * wide.k / 8, &unpacking, launch);
    });
    BT_PASS_FAULT(launch_fault());
    const bt_launch rest = bt_workspace_rest(&workspace, launch);
    return bt_cuda_gemm(&wide, &rest);
}

} // namespace
} // namespace bt::skinny

using namespace bt;

bt_fault bt_cuda_skinny_gemm(const bt_skinny_gemm_args *args, const bt_launch *launch)
{
    const bt_gemm_args &p = args->matmul;
    const bool wide = aligned(p.a.data, p.b.data, args->exponents);
    if (!args->exponents)
        return wide && p.type == BT_REAL_BF16 && p.m <= skinny::MOST_ROWS && p.k % 8 == 0
                   ? skinny::multiply_in_bands(*args, launch)
                   : bt_cuda_gemm(&p, launch);
    if (!wide)
        return "the operands of an MXFP4 GEMM must be aligned to 16 bytes";
    return bt_skinny_gemm_unpacks_in_registers(&p, BT_TARGET_CUDA)
               ? skinny::multiply_in_bands(*args, launch)
               : skinny::unpack_and_multiply(*args, launch);
}
