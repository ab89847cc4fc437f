/* A k-major copy of a tf32 `b`, in the workspace. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_TRANSPOSE_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_TRANSPOSE_CUH

#include "kernels/cuda/vector.cuh"
#include "kernels/workspace.h"

namespace bt::sm90::gemm
{

constexpr int SQUARE = 64, SQUARE_DEPTH = 4;

static __global__ void transpose_kernel(const float *from, int64_t from_stride, float *to,
                                        int64_t to_stride, int rows, int columns)
{
    __shared__ float square[SQUARE][SQUARE + 1];
    int across = bt_ceil_div(columns, SQUARE);
    int top = blockIdx.x / across * SQUARE, left = blockIdx.x % across * SQUARE, x = threadIdx.x;
    BT_UNROLL
    for (int i = 0; i < SQUARE; i += SQUARE_DEPTH) {
        int y = i + threadIdx.y;
        square[y][x] =
            top + y < rows && left + x < columns ? from[(top + y) * from_stride + left + x] : 0.0f;
    }
    __syncthreads();
    BT_UNROLL
    for (int i = 0; i < SQUARE; i += SQUARE_DEPTH) {
        int y = i + threadIdx.y;
        if (left + y < columns && top + x < rows)
            to[(left + y) * to_stride + top + x] = square[x][y];
    }
}

inline bt_fault transpose_b(bt_gemm_operand *copy, const bt_gemm_args &args,
                            const bt_launch *launch)
{
    *copy = {launch->workspace, bt_gemm_transposed_stride(&args), true};
    int squares = bt_ceil_div(args.k, SQUARE) * bt_ceil_div(args.n, SQUARE);
    transpose_kernel<<<squares, dim3(SQUARE, SQUARE_DEPTH), 0, stream_of(launch)>>>(
        static_cast<const float *>(args.b.data), args.b.stride,
        static_cast<float *>(launch->workspace), copy->stride, args.k, args.n);
    return launch_fault();
}

} // namespace bt::sm90::gemm

#endif
