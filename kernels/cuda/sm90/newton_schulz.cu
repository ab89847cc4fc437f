/* An iteration multiplies X by Z, a polynomial in the Gram matrix R = X X^T. So the next R is Z R
 * Z, and several iterations need only these small symmetric matrices and the product Q of their Zs
 * before X is touched again. Rounding gives R slightly negative eigenvalues, which each iteration
 * multiplies by 12, so R is made afresh after the second. All is in fp16: with bf16's fewer digits
 * the largest singular value would overshoot. */
#include "kernels/cuda/sm90/newton_schulz.cuh"

#include <utility>

#include "kernels/cuda/sm90/batched_gemm.cuh"
#include "kernels/cuda/vector.cuh"
#include "kernels/workspace.h"

namespace bt
{
namespace
{

using sm90::BatchedGemm;

constexpr int BEFORE_RESTART = 2;

/* X is stored times this, which keeps a normalised matrix clear of fp16's subnormals. */
constexpr float X_SCALE = 256.0f;

__global__ void normalise_kernel(const __grid_constant__ bt_newton_schulz_args args, half *stack)
{
    constexpr int N = WIDE<bf16>;
    const int64_t elements = args.rows * args.columns, at = flat_index() * N;
    if (at >= elements)
        return;
    const int member = blockIdx.z;
    const int64_t first = blockIdx.y * elements + at;
    const Floats<N> x = load<bf16, N>(args.x[member], first);
    const float factor = args.inverse_norms[member][blockIdx.y] * X_SCALE;
    Packed<uint32_t, N / 2> packed;
    BT_UNROLL
    for (int i = 0; i < N; i += 2)
        packed.words[i / 2] = sm90::pack_f16(x[i] * factor, x[i + 1] * factor);
    *reinterpret_cast<decltype(packed) *>(stack + member * args.matrices * elements + first) =
        packed;
}

struct Iteration {
    const bt_newton_schulz_args &args;
    const bt_launch *launch;
    void *r, *z, *q, *spare;
    const int side = bt_least(args.rows, args.columns);
    const bool tall = args.rows > args.columns;

    BatchedGemm symmetric(const void *a, const void *b, void *out) const
    {
        BatchedGemm gemm = {};
        gemm.count = args.members * args.matrices;
        gemm.m = gemm.n = gemm.k = side;
        gemm.a = a, gemm.b = b, gemm.out[0] = out;
        gemm.is_symmetric = true;
        return gemm;
    }

    bt_fault multiply(const void *a, const void *b, void *out) const
    {
        return batched_gemm(symmetric(a, b, out), launch);
    }

    bt_fault make_gram(const void *x) const
    {
        BatchedGemm gemm = symmetric(x, x, r);
        gemm.k = tall ? args.rows : args.columns;
        gemm.a_k_major = gemm.b_k_major = !tall;
        gemm.alpha = 1 / (X_SCALE * X_SCALE);
        return batched_gemm(gemm, launch);
    }

    bt_fault make_polynomial(void *out) const
    {
        BatchedGemm gemm = symmetric(r, r, out);
        gemm.alpha = BT_NEWTON_SCHULZ_QUINTIC;
        gemm.beta = BT_NEWTON_SCHULZ_CUBIC;
        gemm.addend = r;
        gemm.diagonal = BT_NEWTON_SCHULZ_LINEAR;
        return batched_gemm(gemm, launch);
    }

    /* Leaves in q the factor of that many iterations on x. */
    bt_fault make_factor(const void *x, int iterations)
    {
        BT_PASS_FAULT(make_gram(x));
        for (int i = 0; i < iterations; i++) {
            void *polynomial = i == 0 ? q : z;
            BT_PASS_FAULT(make_polynomial(polynomial));
            if (i > 0) {
                BT_PASS_FAULT(multiply(z, q, spare));
                std::swap(q, spare);
            }
            if (i + 1 < iterations) {
                BT_PASS_FAULT(multiply(polynomial, r, spare));
                BT_PASS_FAULT(multiply(polynomial, spare, r));
            }
        }
        return nullptr;
    }

    BatchedGemm apply_factor(const void *x, void *out) const
    {
        BatchedGemm gemm = symmetric(tall ? x : q, tall ? q : x, out);
        gemm.m = args.rows, gemm.n = args.columns;
        gemm.b_k_major = tall;
        gemm.is_symmetric = false;
        return gemm;
    }
};

} // namespace

bt_fault hopper_newton_schulz(const bt_newton_schulz_args &args, const bt_launch *launch)
{
    const bt_newton_schulz_buffers buffers =
        bt_newton_schulz_buffers_in(launch->workspace, &args, BT_TARGET_CUDA);
    void *const *x = buffers.matrices, *const *squares = buffers.squares;
    const dim3 grid(bt_ceil_div(args.rows * args.columns / WIDE<bf16>, FLAT_THREADS), args.matrices,
                    args.members);
    normalise_kernel<<<grid, FLAT_THREADS, 0, stream_of(launch)>>>(args, static_cast<half *>(x[0]));

    Iteration it = {args, launch, squares[0], squares[1], squares[2], squares[3]};
    BT_PASS_FAULT(it.make_factor(x[0], BEFORE_RESTART));
    BT_PASS_FAULT(batched_gemm(it.apply_factor(x[0], x[1]), launch));
    BT_PASS_FAULT(it.make_factor(x[1], BT_NEWTON_SCHULZ_ITERATIONS - BEFORE_RESTART));
    BatchedGemm last = it.apply_factor(x[1], nullptr);
    last.alpha = args.scale / X_SCALE;
    last.stores_bf16 = true;
    last.outputs = args.members;
    for (int member = 0; member < args.members; member++)
        last.out[member] = args.y[member];
    return batched_gemm(last, launch);
}

} // namespace bt
