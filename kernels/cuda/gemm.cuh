/* The two makers of products, and the scratch memory that they share. */
#ifndef BT_KERNELS_CUDA_GEMM_CUH
#define BT_KERNELS_CUDA_GEMM_CUH

#include "kernels/cuda/common.cuh"

namespace bt
{

/* The layout of launch->scratch. */
struct Scratch {
    unsigned char library[32 << 20]; /* cuBLASLt's workspace */
    unsigned char staging[28 << 20]; /* a product on its way to an unfused epilogue */
    unsigned char bias[3 << 20];     /* the bias in the output's type */
    unsigned counters[1 << 18];      /* zero between kernels */
};

inline Scratch *scratch_of(const bt_launch *launch)
{
    return static_cast<Scratch *>(launch->scratch);
}

/* Stores r through cuBLASLt, whatever the epilogue, and ignores a_sums. */
bt_fault library_gemm(const bt_gemm_args &args, const bt_launch *launch);

} // namespace bt

#endif
