/* The two makers of products, and the scratch memory that they share. */
#ifndef BT_KERNELS_CUDA_GEMM_CUH
#define BT_KERNELS_CUDA_GEMM_CUH

#include "kernels/cuda/common.cuh"

namespace bt
{

/* How launch->scratch serves cuBLASLt. The Hopper kernel uses as much for split sums. */
struct Scratch {
    unsigned char library[32 << 20]; /* cuBLASLt's workspace */
    unsigned char staging[28 << 20]; /* a product on its way to an unfused epilogue */
    unsigned char bias[3 << 20];     /* the bias in the output's type */
};

inline Scratch *scratch_of(const bt_launch *launch)
{
    return static_cast<Scratch *>(launch->scratch);
}

/* Stores r through cuBLASLt, whatever the epilogue, and ignores a_sums. */
bt_fault library_gemm(const bt_gemm_args &args, const bt_launch *launch);

/* Makes a product's `activated` from its `out`. */
bt_fault activate_product(const bt_gemm_args &args, const bt_launch *launch);

bt_fault grouped_gemm(const bt_grouped_gemm_args *args, const bt_launch *launch);

/* Whether the Hopper kernel can do this product with its epilogue and a_sums, and whether the
 * product would fill enough of the GPU for that to beat the library. */
bool hopper_gemm_fits(const bt_gemm_args &args);
bool hopper_gemm_pays(const bt_gemm_args &args, int workers);

/* Beyond gemm.h, it makes a_sums in an input gradient's layout too. And a forward product given
 * `shifts` stores 2^(r / ln 2 - shifts[i]), and may write on to the next 16 bytes of a row. */
bt_fault hopper_gemm(const bt_gemm_args &args, const bt_launch *launch,
                     const float *shifts = nullptr);

bool hopper_grouped_gemm_fits(const bt_grouped_gemm_args &args);
bt_fault hopper_grouped_gemm(const bt_grouped_gemm_args &args, const bt_launch *launch);

} // namespace bt

#endif
