/* Unpacks NF4. A thread takes a word of eight codes at a time. */
#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = 512, CODES_PER_WORD = 8;

__device__ const float QUANTILES[BT_NF4_LEVELS] = BT_NF4_QUANTILES;

template <typename T, int N>
__global__ void nf4_unpack_kernel(bt_nf4_unpack_args args)
{
    /* Lanes look up different entries, which shared memory serves at once. */
    __shared__ float quantiles[BT_NF4_LEVELS];
    if (threadIdx.x < BT_NF4_LEVELS)
        quantiles[threadIdx.x] = QUANTILES[threadIdx.x];
    __syncthreads();
    const int64_t count = args.blocks * (BT_NF4_BLOCK / CODES_PER_WORD);
    const uint32_t *words = reinterpret_cast<const uint32_t *>(args.packed);
    const float *scales = reinterpret_cast<const float *>(words + count);
    for (int64_t at = int64_t(blockIdx.x) * THREADS + threadIdx.x; at < count;
         at += int64_t(gridDim.x) * THREADS) {
        const uint32_t word = words[at];
        const float scale = scales[at / (BT_NF4_BLOCK / CODES_PER_WORD)];
        BT_UNROLL
        for (int first = 0; first < CODES_PER_WORD; first += N) {
            Floats<N> x;
            BT_UNROLL
            for (int i = 0; i < N; i++)
                x[i] = quantiles[word >> 4 * ((first + i) ^ 1) & 0xf] * scale;
            store<T>(args.y, at * CODES_PER_WORD + first, x);
        }
    }
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_nf4_unpack(const bt_nf4_unpack_args *args, const bt_launch *launch)
{
    return with_vector(args->type, BT_NF4_BLOCK, aligned(args->y), [&](auto t, auto n) {
        nf4_unpack_kernel<decltype(t), n>
            <<<4 * launch->workers, THREADS, 0, stream_of(launch)>>>(*args);
    });
}
