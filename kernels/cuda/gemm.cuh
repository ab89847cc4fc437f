/* The GEMM implementations, and the scratch memory that they share. */
#ifndef BT_KERNELS_CUDA_GEMM_CUH
#define BT_KERNELS_CUDA_GEMM_CUH

#include "kernels/cuda/common.cuh"
#include "kernels/experts.h"

namespace bt
{

/* Where blocks reduce a tensor's amax. It is all zeros between kernels. */
struct AmaxReduction {
    uint32_t greatest, arrivals;
};

/* How launch->scratch is used. The Hopper kernel has all before `amax` for split-K partial sums. */
struct Scratch {
    unsigned char library[32 << 20]; /* cuBLASLt's workspace */
    unsigned char staging[28 << 20]; /* a GEMM on its way to an unfused epilogue */
    unsigned char bias[3 << 20];     /* the bias in the output's type */
    AmaxReduction amax;
    float maximum; /* on its way to a quantising kernel */

    static constexpr int ARRIVALS = 1024;
    uint32_t arrivals[ARRIVALS]; /* counters for arrives_last(), all zeros between kernels */
};

inline Scratch *scratch_of(const bt_launch *launch)
{
    return static_cast<Scratch *>(launch->scratch);
}

/* Stores r through cuBLASLt, whatever the epilogue, and ignores a_sums. */
bt_fault library_gemm(const bt_gemm_args &args, const bt_launch *launch);

/* Whether the library has this fp8 GEMM, for this GPU. */
bool library_has_gemm(const bt_gemm_args &args, const bt_launch *launch);

/* Likewise stores r, for an fp8 GEMM of any size on any GPU. */
bt_fault portable_gemm(const bt_gemm_args &args, const bt_launch *launch);

/* A matrix's first rows, whose number is known only on the device. */
struct UsedRows {
    const int32_t *count; /* NULL for all */
    int64_t width;
};

bt_fault take_maximum(bt_real type, const void *x, int64_t count, float *maximum,
                      const bt_launch *launch, UsedRows used = {});

/* Makes a GEMM's `activated` from its `out`. */
bt_fault activate_output(const bt_gemm_args &args, const bt_launch *launch);

bt_fault quantize_rows(const bt_quantize_rows_args *step, const bt_launch *launch);
bt_fault grouped_gemm(const bt_grouped_gemm_args *args, const bt_launch *launch);

/* Whether a GEMM on Hopper takes up `may_save_slopes`. */
inline bool saves_slopes(const bt_gemm_args &args)
{
    return args.may_save_slopes && args.type == BT_REAL_BF16 &&
           (args.function == BT_ACTIVATE_SWIGLU || args.function == BT_ACTIVATE_GEGLU_TANH);
}

/* Whether the Hopper kernel can do this GEMM with its epilogue and a_sums, and whether the
 * GEMM would fill enough of the GPU for that to beat the library. */
bool hopper_gemm_fits(const bt_gemm_args &args);
bool hopper_gemm_pays(const bt_gemm_args &args, int workers);

/* It takes a `maximum` only in fp8. Beyond gemm.h, it makes a_sums in an input gradient's layout
 * too. And a forward GEMM given `shifts` stores 2^(r / ln 2 - shifts[i]), and may write on to
 * the next 16 bytes of a row. */
bt_fault hopper_gemm(const bt_gemm_args &args, const bt_launch *launch,
                     const float *shifts = nullptr);

bool hopper_gemm_quantize_fits(const bt_gemm_quantize_args &args);
bt_fault hopper_gemm_quantize(const bt_gemm_quantize_args &args, const bt_launch *launch);

bool hopper_gemm_gradients_fit(const bt_gemm_gradients_args &args);
bt_fault hopper_gemm_gradients(const bt_gemm_gradients_args &args, const bt_launch *launch);

/* These take RoPE's arguments resolved. */
bool hopper_gemm_rope_fits(const bt_gemm_rope_args &args);
bt_fault hopper_gemm_rope(const bt_gemm_rope_args &args, const bt_launch *launch);

bool hopper_grouped_gemm_fits(const bt_grouped_gemm_args &args);
bt_fault hopper_grouped_gemm(const bt_grouped_gemm_args &args, const bt_launch *launch);

/* The step's GEMM with the rest as its epilogue, for SwiGLU in bf16. It reads `row_gates`, raises
 * `maxima`, and leaves `partials` to be added up into d_gates. */
bool hopper_gate_gradient_fits(const bt_gate_gradient_args &step);
bt_fault hopper_gate_gradient(const bt_gate_gradient_args &step, const bt_launch *launch);

} // namespace bt

#endif
