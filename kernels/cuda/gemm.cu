/* A GEMM goes to the Hopper kernel, or to cuBLASLt with its epilogue as a separate kernel. */
#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/gemm.cuh"
#include "kernels/workspace.h"

namespace bt
{
namespace
{

template <typename Pointer>
Pointer advanced(Pointer array, int64_t elements, bt_real type)
{
    return array ? (Pointer)((char *)array + elements * bt_real_bytes(type)) : nullptr;
}

/* The place of element (i, p) of an operand. */
const void *element_of(const bt_gemm_operand &operand, int64_t i, int64_t p,
                       const bt_gemm_args &args)
{
    int64_t at = operand.k_major ? i * operand.stride + p : p * operand.stride + i;
    return static_cast<const char *>(operand.data) + at * bt_gemm_operand_bytes(&args);
}

/* The part of a GEMM from row i, column j and depth p on. */
bt_gemm_args rest_of(bt_gemm_args args, int64_t i, int64_t j, int64_t p)
{
    int64_t corner = i * args.out_stride + j;
    args.m -= i;
    args.n -= j;
    args.k -= p;
    args.a.data = element_of(args.a, i, p, args);
    args.b.data = element_of(args.b, j, p, args);
    args.bias = advanced(args.bias, j, BT_REAL_F32);
    args.addend = advanced(args.addend, corner, args.out_type);
    args.out = advanced(args.out, corner, args.out_type);
    return args;
}

/* One odd size, such as a vocabulary of 50257, would cost cuBLASLt its fast kernels and most of
 * its speed. So the odd end of a long axis becomes a GEMM of its own. */
bt_fault plain_gemm(bt_gemm_args args, const bt_launch *launch)
{
    if (args.rank > 0) {
        bt_gemm_args low = args;
        low.k = args.rank, low.a = args.low_a, low.b = args.low_b;
        low.rank = args.rank = 0;
        BT_PASS_FAULT(plain_gemm(low, launch));
        args.bias = nullptr;
        args.addend = args.out;
    }
    if (bt_gemm_is_fp8(&args))
        return library_has_gemm(args, launch) ? library_gemm(args, launch)
                                              : portable_gemm(args, launch);
    auto even_part = [](int64_t size) { return size > 4096 ? size / 8 * 8 : size; };
    if (int64_t m = even_part(args.m); m < args.m) {
        BT_PASS_FAULT(library_gemm(rest_of(args, m, 0, 0), launch));
        args.m = m;
    }
    if (int64_t n = even_part(args.n); n < args.n) {
        BT_PASS_FAULT(library_gemm(rest_of(args, 0, n, 0), launch));
        args.n = n;
    }
    if (int64_t k = even_part(args.k); k < args.k) {
        BT_PASS_FAULT(library_gemm(rest_of(args, 0, 0, k), launch));
        args.k = k;
        args.bias = nullptr;
        args.addend = args.out;
    }
    return library_gemm(args, launch);
}

/* For sizes that the Hopper kernel does not take, since its GEMM may be on the other side. With
 * `dy`, x holds slopes. Without, it holds pairs, and dx gets their slopes. */
__global__ void slopes_kernel(bt_activation_backward_args args)
{
    const int64_t at = flat_index();
    if (at >= args.count)
        return;
    const Floats<2> x = load_pairs<bf16, 1>(args.x, 2 * at);
    const float dy = args.dy ? load<bf16, 1>(args.dy, at)[0] : 1.0f;
    store_pairs<bf16, 1>(args.dx, 2 * at,
                         args.dy ? Floats<2>{x[0] * dy, x[1] * dy}
                                 : gated_gradient<bf16, 2>(args.function, 0, x, {dy}));
}

bt_fault launch_slopes(const bt_activation_backward_args *args, const bt_launch *launch)
{
    launch_flat(slopes_kernel, args->count, args, launch);
    return launch_fault();
}

bool has_slopes(const bt_gemm_args &args, const bt_launch *launch)
{
    return launch->hopper && saves_slopes(args);
}

/* The output may be `saved`, so the GEMM passes through scratch memory, some rows at a time. */
bt_fault gradient_gemm(const bt_gemm_args &args, const bt_launch *launch)
{
    int64_t fitting = sizeof(Scratch::staging) / (args.n * bt_real_bytes(args.type));
    if (fitting == 0)
        return "a GEMM's rows are too wide for its gradient epilogue";
    int64_t rows = fitting > 128 ? fitting / 128 * 128 : fitting;
    int64_t width = args.n * bt_inputs_per_output(args.function);
    for (int64_t first = 0; first < args.m; first += rows) {
        bt_gemm_args slice = args;
        slice.m = bt_least(rows, args.m - first);
        slice.a.data = element_of(args.a, first, 0, args);
        slice.low_a.data = element_of(args.low_a, first, 0, args);
        slice.out = scratch_of(launch)->staging;
        slice.out_stride = args.n;
        BT_PASS_FAULT(plain_gemm(slice, launch));
        bt_activation_backward_args gradient = {args.type,
                                                args.function,
                                                slice.m * args.n,
                                                slice.out,
                                                advanced(args.saved, first * width, args.type),
                                                advanced(args.out, first * width, args.type),
                                                args.limit};
        BT_PASS_FAULT((has_slopes(args, launch) ? launch_slopes
                                                : bt_cuda_activation_backward)(&gradient, launch));
    }
    return nullptr;
}

bt_fault unfused_gemm(const bt_gemm_args &args, const bt_launch *launch)
{
    if (args.a_sums) {
        bt_column_sum_args sums = bt_gemm_a_sums(&args);
        BT_PASS_FAULT(bt_cuda_column_sum(&sums, launch));
    }
    if (args.epilogue == BT_EPILOGUE_GRADIENT)
        return gradient_gemm(args, launch);
    BT_PASS_FAULT(plain_gemm(args, launch));
    if (args.epilogue != BT_EPILOGUE_ACTIVATE)
        return nullptr;
    BT_PASS_FAULT(activate_output(args, launch));
    const bt_activation_backward_args slopes = {
        args.type, args.function, args.m * args.n / 2, nullptr, args.out, args.out, 0};
    return has_slopes(args, launch) ? launch_slopes(&slopes, launch) : nullptr;
}

} // namespace

bt_fault activate_output(const bt_gemm_args &args, const bt_launch *launch)
{
    int64_t width = args.n / bt_inputs_per_output(args.function);
    bt_activation_args activation = {args.type, args.function,  args.m * width,
                                     args.out,  args.activated, args.limit};
    return bt_cuda_activation(&activation, launch);
}

} // namespace bt

bt_fault bt_cuda_gemm_gradients(const bt_gemm_gradients_args *args, const bt_launch *launch)
{
    if (launch->hopper && bt::hopper_gemm_gradients_fit(*args))
        return bt::hopper_gemm_gradients(*args, launch);
    BT_PASS_FAULT(bt_cuda_gemm(&args->of_weight, launch));
    return bt_cuda_gemm(&args->of_input, launch);
}

bt_fault bt_cuda_gemm_quantize(const bt_gemm_quantize_args *args, const bt_launch *launch)
{
    if (launch->hopper && bt::hopper_gemm_quantize_fits(*args))
        return bt::hopper_gemm_quantize(*args, launch);
    BT_PASS_FAULT(bt_cuda_gemm(&args->gemm, launch));
    return bt_cuda_quantize(&args->copies, launch);
}

bt_fault bt_cuda_gemm_rope(const bt_gemm_rope_args *given, const bt_launch *launch)
{
    bt_gemm_rope_args args = *given;
    BT_PASS_FAULT(bt_rope_resolve(&args.rotation.rope));
    if (launch->hopper && bt::hopper_gemm_rope_fits(args) &&
        (bt_gemm_is_fp8(&args.gemm) || bt::hopper_gemm_pays(args.gemm, launch->workers)))
        return bt::hopper_gemm_rope(args, launch);
    BT_PASS_FAULT(bt_cuda_gemm(&args.gemm, launch));
    return args.rotation.weights[0] ? bt_cuda_qk_norm_rope(&args.rotation, launch)
                                    : bt_cuda_rope(&args.rotation.rope, launch);
}

bt_fault bt_cuda_gemm(const bt_gemm_args *args, const bt_launch *launch)
{
    const bool fp8 = bt_gemm_is_fp8(args);
    const bool own = launch->hopper && bt::hopper_gemm_fits(*args) &&
                     (fp8 || bt::hopper_gemm_pays(*args, launch->workers));
    BT_PASS_FAULT(own ? bt::hopper_gemm(*args, launch) : bt::unfused_gemm(*args, launch));
    if (!args->maximum || (own && fp8))
        return nullptr;
    int64_t count;
    const void *source = bt_gemm_amax_source(args, &count);
    return bt::take_maximum(args->type, source, count, args->maximum, launch);
}
