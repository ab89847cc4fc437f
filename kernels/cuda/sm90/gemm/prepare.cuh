/* A copy of an fp32 `b` in the workspace, as the tensor cores need it: k-major, and for a 3xTF32
 * GEMM in high and low parts. Each BLOCK_ROWS high rows are then followed by their low ones. */
#ifndef BT_KERNELS_CUDA_SM90_GEMM_PREPARE_CUH
#define BT_KERNELS_CUDA_SM90_GEMM_PREPARE_CUH

#include "kernels/cuda/sm90/gemm/schedule.cuh"
#include "kernels/cuda/sm90/gemm/wgmma.cuh"
#include "kernels/workspace.h"

namespace bt::sm90::gemm
{

constexpr int SQUARE = 64, SQUARE_DEPTH = 4;

/* A block moves a square through shared memory. */
static __global__ void prepare_kernel(bt_gemm_operand b, int n, int k, bool tf32x3, float *copy,
                                      int64_t stride)
{
    __shared__ float square[SQUARE][SQUARE + 1];
    const int down = bt_ceil_div(n, SQUARE), x = threadIdx.x;
    const int top = blockIdx.x % down * SQUARE, left = blockIdx.x / down * SQUARE;
    const int64_t lines_left = b.k_major ? n - top : k - left,
                  line_left = b.k_major ? k - left : n - top;
    const int64_t corner = b.k_major ? top * b.stride + left : left * b.stride + top;
    await_inputs();
    BT_UNROLL
    for (int i = 0; i < SQUARE; i += SQUARE_DEPTH) {
        int y = i + threadIdx.y;
        square[y][x] = y < lines_left && x < line_left
                           ? load<float, 1>(b.data, corner + y * b.stride + x)[0]
                           : 0.0f;
    }
    __syncthreads();
    if (left + x >= k)
        return;
    copy += (tf32x3 ? top + top / BLOCK_ROWS * BLOCK_ROWS : top) * stride + left + x;
    BT_UNROLL
    for (int i = 0; i < SQUARE; i += SQUARE_DEPTH) {
        int y = i + threadIdx.y;
        float value = b.k_major ? square[y][x] : square[x][y];
        if (tf32x3)
            copy[(BLOCK_ROWS + y) * stride] = split_off_low(value);
        copy[y * stride] = value;
    }
}

inline bt_gemm_operand prepare_b(const bt_gemm_args &args, const bt_launch *launch)
{
    float *copy = static_cast<float *>(launch->workspace);
    int64_t stride = bt_gemm_copy_stride(&args);
    int squares = bt_ceil_div(args.k, SQUARE) * bt_ceil_div(args.n, SQUARE);
    launch_early(prepare_kernel, squares, dim3(SQUARE, SQUARE_DEPTH), 0, launch, args.b, args.n,
                 args.k, bt_gemm_is_3xtf32(&args), copy, stride);
    return {copy, stride, true};
}

} // namespace bt::sm90::gemm

#endif
