/* Reading rows of logits. */
#ifndef BT_KERNELS_CUDA_LOGITS_CUH
#define BT_KERNELS_CUDA_LOGITS_CUH

#include "kernels/cuda/reduce.cuh"

namespace bt
{

BT_DEVICE float soft_capped(float logit, float cap)
{
    return cap > 0 ? cap * tanhf(__fdividef(logit, cap)) : logit;
}

/* A row's padding may be read along with its last logits, but never counts. */
template <typename T, int N>
BT_DEVICE Floats<N> load_logits(const void *logits, int64_t row_start, int64_t at, int64_t classes,
                                float cap = 0)
{
    Floats<N> x = load<T, N>(logits, row_start + at);
    if (cap > 0) {
        BT_UNROLL
        for (int i = 0; i < N; i++)
            x[i] = soft_capped(x[i], cap);
    }
    BT_UNROLL
    for (int i = 0; i < N; i++)
        x[i] = at + i < classes ? x[i] : -INFINITY;
    return x;
}

} // namespace bt

#endif
