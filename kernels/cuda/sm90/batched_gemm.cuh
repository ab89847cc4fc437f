/* A batch of fp16 GEMMs of one shape in one launch, whose results may be symmetric. */
#ifndef BT_KERNELS_CUDA_SM90_BATCHED_GEMM_CUH
#define BT_KERNELS_CUDA_SM90_BATCHED_GEMM_CUH

#include <cuda_fp16.h>

#include "kernels/cuda/common.cuh"

namespace bt::sm90
{

/* out = alpha * a b + beta * addend + diagonal * I, with operands as in kernels/gemm.h. The
 * matrices of an operand follow one another with no gaps, and m, n and k are multiples of 8. */
struct BatchedGemm {
    static constexpr int MAX_OUTPUTS = BT_NEWTON_SCHULZ_BATCH;

    int count, m, n, k;
    const void *a, *b, *addend;
    bool a_k_major = true, b_k_major = true; /* `a` is k-major if b is */
    float alpha = 1, beta = 0, diagonal = 0; /* the last two need an addend */
    bool is_symmetric; /* then the tiles above the diagonal are mirrored, not computed */
    bool stores_bf16;
    int outputs = 1; /* each takes an equal share of the matrices */
    void *out[MAX_OUTPUTS];
};

bt_fault batched_gemm(const BatchedGemm &gemm, const bt_launch *launch);

BT_DEVICE uint32_t pack_f16(float low, float high)
{
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

} // namespace bt::sm90

#endif
