/* The portable chunked delta rule, with a block as a team. Its GEMMs run on the tensor cores, in
 * tf32 or as 3xTF32, and read their fp32 operands through the L1 cache. */
#include "kernels/cuda/attention/math.cuh"
#include "kernels/cuda/sm90/delta_rule/entry.cuh"
#include "kernels/delta_rule_plan.h"

namespace bt
{
namespace
{

constexpr int THREADS = 128, WARPS = THREADS / WARP, TILE = BT_DELTA_TILE;

#define TEAM_FUNCTION BT_DEVICE
#define EACH_ITEM(i, count) for (int i = threadIdx.x; i < (count); i += THREADS)
#define EACH_ROW(i, count) for (int i = threadIdx.x / 2; i < (count); i += THREADS / 2)

/* Two lanes share a row, and take its 16-byte vectors in turn. */
constexpr int SEGMENT_ITEMS = TILE / 2;
using segment = Floats<SEGMENT_ITEMS>;

BT_DEVICE int column_of(int item)
{
    return item / 4 * 8 + threadIdx.x % 2 * 4 + item % 4;
}

template <typename T, int N>
BT_DEVICE segment load_segment(const void *data, int64_t at, int count)
{
    segment x;
    BT_UNROLL
    for (int i = 0; i < SEGMENT_ITEMS; i += N) {
        const Floats<N> part =
            N > 1 || column_of(i) < count ? load<T, N>(data, at + column_of(i)) : Floats<N>{};
        BT_UNROLL
        for (int j = 0; j < N; j++)
            x[i + j] = part[j];
    }
    return x;
}

template <typename T, int N>
BT_DEVICE void store_segment(void *data, int64_t at, int count, const segment &x)
{
    BT_UNROLL
    for (int i = 0; i < SEGMENT_ITEMS; i += N) {
        Floats<N> part;
        BT_UNROLL
        for (int j = 0; j < N; j++)
            part[j] = x[i + j];
        if (N > 1 || column_of(i) < count)
            store<T>(data, at + column_of(i), part);
    }
}

BT_DEVICE segment get_segment(const float *from)
{
    return load_segment<float, 4>(from, 0, TILE);
}

BT_DEVICE void put_segment(float *to, const segment &x)
{
    store_segment<float, 4>(to, 0, TILE, x);
}

BT_DEVICE bool is_whole_bf16(const void *data, bt_real type, int64_t at, int count)
{
    return type == BT_REAL_BF16 && count >= TILE &&
           (reinterpret_cast<uintptr_t>(data) + 2 * at) % 8 == 0;
}

BT_DEVICE segment read_reals(const void *data, bt_real type, int64_t at, int count)
{
    if (is_whole_bf16(data, type, at, count))
        return load_segment<bf16, 4>(data, at, count);
    return type == BT_REAL_BF16 ? load_segment<bf16, 1>(data, at, count)
                                : load_segment<float, 1>(data, at, count);
}

BT_DEVICE void write_reals(void *data, bt_real type, int64_t at, int count, const segment &x)
{
    if (is_whole_bf16(data, type, at, count))
        store_segment<bf16, 4>(data, at, count, x);
    else if (type == BT_REAL_BF16)
        store_segment<bf16, 1>(data, at, count, x);
    else
        store_segment<float, 1>(data, at, count, x);
}

BT_DEVICE void prefetch(const float *data, int count)
{
    constexpr int LINE_FLOATS = 32;
    EACH_ITEM(line, count / LINE_FLOATS)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(data + line * LINE_FLOATS));
}

BT_DEVICE float row_sum(float x)
{
    return warp_sum<2>(x);
}

BT_DEVICE bool leads_row()
{
    return threadIdx.x % 2 == 0;
}

BT_DEVICE void barrier()
{
    __syncthreads();
}

/* Four rows of an operand at four depths. The order of rows and of depths in an mma is free, so a
 * lane takes adjacent ones, and either layout is read in 16-byte vectors. */
template <bool K_MAJOR>
struct Patch {
    Floats<4> vectors[4];

    BT_DEVICE Patch(const bt_gemm_operand &x, int row, int depth)
    {
        const int stride = x.stride;
        BT_UNROLL
        for (int i = 0; i < 4; i++)
            vectors[i] = load<float, 4>(x.data, K_MAJOR ? (row + i) * stride + depth
                                                        : (depth + i) * stride + row);
    }

    BT_DEVICE float &at(int row, int depth)
    {
        return K_MAJOR ? vectors[row][depth] : vectors[depth][row];
    }

    BT_DEVICE uint32_t word(int row, int depth)
    {
        return __float_as_uint(at(row, depth));
    }
};

template <typename Math, typename A, typename B>
BT_DEVICE void add_patches(A &a, B &b, const Floats<4> &scales, float (&sums)[2][4][4])
{
    using attention::Words;
    BT_UNROLL
    for (int i = 0; i < 16; i++)
        b.at(i / 4, i % 4) *= scales[i % 4];
    BT_UNROLL
    for (int p = 0; p < 4; p += 2) {
        BT_UNROLL
        for (int i = 0; i < 2; i++) {
            const auto left_words =
                Math::prepare(Words<4>{a.word(2 * i, p), a.word(2 * i + 1, p), a.word(2 * i, p + 1),
                                       a.word(2 * i + 1, p + 1)});
            BT_UNROLL
            for (int j = 0; j < 4; j++)
                Math::multiply_add(sums[i][j], left_words,
                                   Math::prepare(Words<2>{b.word(j, p), b.word(j, p + 1)}));
        }
    }
}

/* A warp's TILE x TILE of the result. sums[i][j][2 * r + c] is that of the lane's row 2 i + r and
 * its column 4 c + j. */
template <typename Math, bool A_K_MAJOR, bool B_K_MAJOR>
BT_DEVICE void add_tile(const bt_delta_matmul &m, int top, int left, float (&sums)[2][4][4])
{
    const int lane = threadIdx.x % WARP, own = lane / 4 * 4;
    for (int first = 0; first < m.k; first += TILE) {
        /* Both halves of a step are loaded before either is used. */
        const int depth = first + lane % 4 * 4;
        Patch<A_K_MAJOR> a[] = {{m.a, top + own, depth}, {m.a, top + own, depth + 16}};
        Patch<B_K_MAJOR> b[] = {{m.b, left + own, depth}, {m.b, left + own, depth + 16}};
        Floats<4> scales[2];
        BT_UNROLL
        for (int half = 0; half < 2; half++)
            scales[half] = m.depth_scales ? load<float, 4>(m.depth_scales, depth + 16 * half)
                                          : Floats<4>{1, 1, 1, 1};
        BT_UNROLL
        for (int half = 0; half < 2; half++)
            add_patches<Math>(a[half], b[half], scales[half], sums);
    }
}

template <typename Math, bool A_K_MAJOR, bool B_K_MAJOR>
__device__ __noinline__ void multiply_tiles(const bt_delta_matmul m)
{
    const int across = m.n / TILE, lane = threadIdx.x % WARP;
    for (int index = threadIdx.x / WARP; index < m.m / TILE * across; index += WARPS) {
        const int top = index / across * TILE, left = index % across * TILE;
        float sums[2][4][4] = {};
        add_tile<Math, A_K_MAJOR, B_K_MAJOR>(m, top, left, sums);
        const int row = top + lane / 4 * 4, corner = row * m.stride + left + lane % 4 * 8;
        Floats<4> results[8];
        BT_UNROLL
        for (int i = 0; i < 8; i++) {
            const int at = corner + i / 2 * m.stride + i % 2 * 4;
            const float factor = m.row_scales ? m.factor * m.row_scales[row + i / 2] : m.factor;
            const Floats<4> kept = load_addend<float, 4>(m.kept, at);
            results[i] = load_addend<float, 4>(m.accumulate ? m.out : nullptr, at);
            BT_UNROLL
            for (int j = 0; j < 4; j++)
                results[i][j] += fmaf(m.keep, kept[j], factor * sums[i / 4][j][i % 4]);
        }
        BT_UNROLL
        for (int i = 0; i < 8; i++)
            store<float>(m.out, corner + i / 2 * m.stride + i % 2 * 4, results[i]);
    }
}

/* No GEMM here has both operands transposed. */
template <typename Math>
BT_DEVICE void multiply_in(const bt_delta_matmul &m)
{
    if (m.b.k_major)
        multiply_tiles<Math, true, true>(m);
    else if (m.a.k_major)
        multiply_tiles<Math, true, false>(m);
    else
        multiply_tiles<Math, false, false>(m);
}

BT_DEVICE void multiply(const bt_delta_plan *plan, const bt_delta_matmul &m)
{
    const bt_delta_rule_args &args = plan->args.forward;
    if (args.type == BT_REAL_F32 && !args.tf32)
        multiply_in<attention::Fp32Math>(m);
    else
        multiply_in<attention::Tf32Math>(m);
    __syncthreads();
}

/* Forward substitution, with a thread for each column. */
BT_DEVICE void invert(const float *lower, float *inverse)
{
    constexpr int SIZE = BT_DELTA_CHUNK;
    __shared__ __align__(16) float factors[SIZE][SIZE];
    EACH_ITEM(i, SIZE * SIZE / 4)
        store<float>(factors, 4 * i, load<float, 4>(lower, 4 * i));
    __syncthreads();
    if (threadIdx.x < SIZE) {
        float column[SIZE];
        BT_UNROLL
        for (int i = 0; i < SIZE; i++) {
            column[i] = threadIdx.x == i;
            BT_UNROLL
            for (int p = 0; p < i; p++)
                column[i] -= factors[i][p] * column[p];
            inverse[i * SIZE + threadIdx.x] = column[i];
        }
    }
    __syncthreads();
}

#include "kernels/delta_rule/tasks.h"

template <bt_delta_phase PHASE>
__global__ void __launch_bounds__(THREADS, 3)
    phase_kernel(const __grid_constant__ bt_delta_plan plan, int64_t tasks)
{
    for (int64_t task = blockIdx.x; task < tasks; task += gridDim.x)
        run_task(&plan, PHASE, task, plan.temporaries + blockIdx.x * plan.temporary_floats);
}

bt_fault run_phase(const bt_delta_plan *plan, bt_delta_phase phase, int64_t tasks,
                   const bt_launch *launch)
{
    const auto kernel = phase == BT_DELTA_PREPARE ? phase_kernel<BT_DELTA_PREPARE>
                        : phase == BT_DELTA_SCAN  ? phase_kernel<BT_DELTA_SCAN>
                                                  : phase_kernel<BT_DELTA_FINISH>;
    const int64_t blocks = phase == BT_DELTA_SCAN ? tasks : bt_least(tasks, BT_DELTA_BLOCKS);
    kernel<<<blocks, THREADS, 0, stream_of(launch)>>>(*plan, tasks);
    return launch_fault();
}

bt_fault run(const bt_delta_rule_backward_args &args, bool backward, const bt_launch *launch)
{
    return sm90::delta_rule::serves(args, backward, launch)
               ? sm90::delta_rule::run(args, backward, launch)
               : bt_delta_rule_run(&args, backward, BT_TARGET_CUDA, run_phase, launch);
}

} // namespace
} // namespace bt

bt_fault bt_cuda_delta_rule(const bt_delta_rule_args *args, const bt_launch *launch)
{
    bt_delta_rule_backward_args all = {};
    all.forward = *args;
    return bt::run(all, false, launch);
}

bt_fault bt_cuda_delta_rule_backward(const bt_delta_rule_backward_args *args,
                                     const bt_launch *launch)
{
    return bt::run(*args, true, launch);
}
