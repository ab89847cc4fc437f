/* The kernels that only a GPU fuses. Here each is its two parts in turn. */
#include "kernels/cpu/vector.h"

bt_fault ISA(attention_rope_backward)(const bt_attention_rope_backward_args *args,
                                      const bt_launch *launch)
{
    const bt_fault fault = ISA(attention_backward)(&args->attention, launch);
    return fault ? fault : ISA(rope)(&args->rope, launch);
}

bt_fault ISA(gemm_quantize)(const bt_gemm_quantize_args *args, const bt_launch *launch)
{
    const bt_fault fault = ISA(gemm)(&args->gemm, launch);
    return fault ? fault : ISA(quantize)(&args->copies, launch);
}

bt_fault ISA(gemm_gradients)(const bt_gemm_gradients_args *args, const bt_launch *launch)
{
    const bt_fault fault = ISA(gemm)(&args->of_weight, launch);
    return fault ? fault : ISA(gemm)(&args->of_input, launch);
}

bt_fault ISA(gemm_rope)(const bt_gemm_rope_args *args, const bt_launch *launch)
{
    const bt_fault fault = ISA(gemm)(&args->gemm, launch);
    if (fault)
        return fault;
    return args->rotation.weights[0] ? ISA(qk_norm_rope)(&args->rotation, launch)
                                     : ISA(rope)(&args->rotation.rope, launch);
}

bt_fault ISA(norm_quantize)(const bt_norm_quantize_args *args, const bt_launch *launch)
{
    const bt_fault fault = ISA(norm)(&args->norm, launch);
    return fault ? fault : ISA(quantize)(&args->copies, launch);
}
