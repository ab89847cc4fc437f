/* The GEMMs that cuBLASLt cannot do, for any GPU and size: grouped GEMM, since it wants their sizes
 * on the host, and fp8, which is widened to bf16. A block makes one square tile of a result. */
#include <cuda_fp8.h>
#include <mma.h>

#include "kernels/cuda/gemm.cuh"
#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

namespace wmma = nvcuda::wmma;

constexpr int SQUARE = 128, THREADS = 256;

/* SQUARE lines of an operand over DEPTH of k, laid out as in memory. */
template <typename T, bool K_MAJOR>
struct alignas(32) Panel {
    static constexpr int N = WIDE<T>, DEPTH = 4 * N;
    static constexpr int ROWS = K_MAJOR ? SQUARE : DEPTH, COLUMNS = K_MAJOR ? DEPTH : SQUARE;
    static constexpr int STRIDE = COLUMNS + N, VECTORS = ROWS * COLUMNS / N / THREADS;
    using Layout = std::bool_constant<K_MAJOR>;

    T items[ROWS][STRIDE];

    /* A thread's part, on its way from global memory. */
    struct Share {
        Packed<T, N> vectors[VECTORS];
    };

    BT_DEVICE static int2 place_of(int i)
    {
        int at = (i * THREADS + threadIdx.x) * N;
        return {at % COLUMNS, at / COLUMNS};
    }

    /* Zeros stand for what is past the `lines` and `depth` that remain from (line, p). */
    template <typename In>
    BT_DEVICE static Share fetch(const In *data, int64_t stride, int64_t line, int64_t p,
                                 int64_t lines, int64_t depth)
    {
        const int64_t rows = K_MAJOR ? lines : depth, columns = K_MAJOR ? depth : lines;
        Share share;
        BT_UNROLL
        for (int i = 0; i < VECTORS; i++) {
            auto [x, y] = place_of(i);
            const In *from = data + ((K_MAJOR ? line : p) + y) * stride + (K_MAJOR ? p : line) + x;
            if (std::is_same_v<In, T> && y < rows && x + N <= columns &&
                reinterpret_cast<uintptr_t>(from) % 16 == 0) {
                share.vectors[i] = load_packed<T, N>(from, 0);
            } else {
                Floats<N> values;
                BT_UNROLL
                for (int j = 0; j < N; j++)
                    values[j] = y < rows && x + j < columns ? float(from[j]) : 0.0f;
                share.vectors[i] = pack<T>(values);
            }
        }
        return share;
    }

    BT_DEVICE void fill(const Share &share)
    {
        BT_UNROLL
        for (int i = 0; i < VECTORS; i++)
            reinterpret_cast<Packed<T, N> &>(items[place_of(i).y][place_of(i).x]) =
                share.vectors[i];
    }

    BT_DEVICE const T *at(int line, int p) const
    {
        return K_MAJOR ? &items[line][p] : &items[p][line];
    }
};

/* True fp32. A thread has every 16th row and column. */
struct PlainSums {
    static constexpr int STEP = 16, COUNT = SQUARE / STEP;
    float sums[COUNT][COUNT] = {};

    template <typename A, typename B>
    BT_DEVICE void add(const A &a, const B &b)
    {
#pragma unroll 4
        for (int p = 0; p < A::DEPTH; p++) {
            BT_UNROLL
            for (int i = 0; i < COUNT * COUNT; i++)
                sums[i / COUNT][i % COUNT] += *a.at(i / COUNT * STEP + threadIdx.x / STEP, p) *
                                              *b.at(i % COUNT * STEP + threadIdx.x % STEP, p);
        }
    }

    template <typename Visit>
    BT_DEVICE void each(Visit visit) const
    {
        BT_UNROLL
        for (int i = 0; i < COUNT * COUNT; i++)
            visit(i / COUNT * STEP + threadIdx.x / STEP, i % COUNT * STEP + threadIdx.x % STEP,
                  sums[i / COUNT][i % COUNT]);
    }
};

/* bf16 or tf32 on the tensor cores. A warp has DOWN by ACROSS fragments. */
template <typename T>
struct TensorSums {
    static constexpr bool TF32 = std::is_same_v<T, float>;
    static constexpr int SIDE = 16, STEP = 2 * WIDE<T>, DOWN = 4, ACROSS = 2;

    template <typename Use, bool ROW_MAJOR>
    using Operand =
        wmma::fragment<Use, SIDE, SIDE, STEP, std::conditional_t<TF32, wmma::precision::tf32, T>,
                       std::conditional_t<ROW_MAJOR, wmma::row_major, wmma::col_major>>;

    const int warp = threadIdx.x / WARP;
    const int top = warp % 2 * DOWN * SIDE, left = warp / 2 * ACROSS * SIDE;
    wmma::fragment<wmma::accumulator, SIDE, SIDE, STEP, float> sums[DOWN][ACROSS];

    BT_DEVICE TensorSums()
    {
        BT_UNROLL
        for (int i = 0; i < DOWN * ACROSS; i++)
            wmma::fill_fragment(sums[i / ACROSS][i % ACROSS], 0.0f);
    }

    template <typename Fragment, typename P>
    BT_DEVICE static void read(Fragment &fragment, const P &panel, int line, int p)
    {
        wmma::load_matrix_sync(fragment, panel.at(line, p), P::STRIDE);
        if constexpr (TF32) {
            BT_UNROLL
            for (float &x : fragment.x)
                x = wmma::__float_to_tf32(x);
        }
    }

    template <typename A, typename B>
    BT_DEVICE void add(const A &a, const B &b)
    {
        BT_UNROLL
        for (int p = 0; p < A::DEPTH; p += STEP) {
            Operand<wmma::matrix_b, !B::Layout::value> columns[ACROSS];
            BT_UNROLL
            for (int j = 0; j < ACROSS; j++)
                read(columns[j], b, left + j * SIDE, p);
            BT_UNROLL
            for (int i = 0; i < DOWN; i++) {
                Operand<wmma::matrix_a, A::Layout::value> rows;
                read(rows, a, top + i * SIDE, p);
                BT_UNROLL
                for (int j = 0; j < ACROSS; j++)
                    wmma::mma_sync(sums[i][j], rows, columns[j], sums[i][j]);
            }
        }
    }

    template <typename Visit>
    BT_DEVICE void each(Visit visit) const
    {
        __shared__ __align__(32) float squares[THREADS / WARP][SIDE * SIDE];
        BT_UNROLL
        for (int i = 0; i < DOWN * ACROSS; i++) {
            wmma::store_matrix_sync(squares[warp], sums[i / ACROSS][i % ACROSS], SIDE,
                                    wmma::mem_row_major);
            __syncwarp();
#pragma unroll 1
            for (int at = threadIdx.x % WARP; at < SIDE * SIDE; at += WARP)
                visit(top + i / ACROSS * SIDE + at / SIDE, left + i % ACROSS * SIDE + at % SIDE,
                      squares[warp][at]);
            __syncwarp();
        }
    }
};

/* What a block multiplies. Its strip is the blockIdx.x-th of SQUARE rows, over all groups. */
struct Part {
    int64_t row, rows_end, begin, end;
    int64_t b_offset, out_offset;
};

BT_DEVICE Part own_part(const bt_grouped_gemm_args &args)
{
    const bt_gemm_args &matmul = args.matmul;
    if (!args.offsets)
        return {blockIdx.x * SQUARE, matmul.m, 0, matmul.k, 0, 0};
    if (args.grouping != BT_GROUPS_DIVIDE_K) {
        int64_t strip = blockIdx.x;
        for (int group = 0; group < args.groups; group++) {
            int first = args.offsets[group], end = args.offsets[group + 1];
            if (first + strip * SQUARE < end)
                return {first + strip * SQUARE,
                        end,
                        0,
                        matmul.k,
                        group * bt_grouped_gemm_b_step(&args),
                        0};
            strip -= bt_ceil_div(end - first, SQUARE);
        }
        return {};
    } else {
        int strips = bt_ceil_div(matmul.m, SQUARE), group = blockIdx.x / strips;
        return {blockIdx.x % strips * SQUARE, matmul.m, args.offsets[group],
                args.offsets[group + 1],      0,        group * matmul.m * matmul.n};
    }
}

template <typename In, typename Sums, bool A_K_MAJOR, bool B_K_MAJOR>
__global__ __launch_bounds__(THREADS,
                             sizeof(In) == 2 ? 2 : 1) void square_kernel(bt_grouped_gemm_args args)
{
    using T = std::conditional_t<sizeof(In) == 1, bf16, In>;
    using A = Panel<T, A_K_MAJOR>;
    using B = Panel<T, B_K_MAJOR>;
    __shared__ A a;
    __shared__ B b;
    const bt_gemm_args &matmul = args.matmul;
    const Part part = own_part(args);
    const int64_t column = int64_t{blockIdx.y} * SQUARE;
    const int64_t rows = part.rows_end - part.row, columns = matmul.n - column;
    if (rows == 0)
        return;

    typename A::Share next_a;
    typename B::Share next_b;
    auto fetch = [&](int64_t p) {
        next_a = A::fetch(static_cast<const In *>(matmul.a.data), matmul.a.stride, part.row, p,
                          rows, part.end - p);
        next_b = B::fetch(static_cast<const In *>(matmul.b.data) + part.b_offset, matmul.b.stride,
                          column, p, columns, part.end - p);
    };
    Sums sums;
    fetch(part.begin);
    for (int64_t p = part.begin; p < part.end; p += A::DEPTH) {
        a.fill(next_a);
        b.fill(next_b);
        __syncthreads();
        fetch(p + A::DEPTH);
        sums.add(a, b);
        __syncthreads();
    }
    const float scale = sizeof(In) == 1 ? *matmul.a_scale * *matmul.b_scale : 1.0f;
    sums.each([&](int i, int j, float sum) {
        int64_t at = part.out_offset + (part.row + i) * matmul.out_stride + column + j;
        if (i >= rows || j >= columns)
            return;
        sum = fmaf(sum, scale, load_addend<float, 1>(matmul.bias, column + j)[0]);
        if (matmul.out_type == BT_REAL_F32)
            store<float, 1>(matmul.out, at, {sum + load_addend<float, 1>(matmul.addend, at)[0]});
        else
            store<bf16, 1>(matmul.out, at, {sum + load_addend<bf16, 1>(matmul.addend, at)[0]});
    });
}

template <typename T, typename Sums>
auto kernel_for(const bt_gemm_args &matmul)
{
    return matmul.b.k_major   ? square_kernel<T, Sums, true, true>
           : matmul.a.k_major ? square_kernel<T, Sums, true, false>
                              : square_kernel<T, Sums, false, false>;
}

} // namespace

bt_fault portable_gemm(const bt_gemm_args &args, const bt_launch *launch)
{
    dim3 grid(bt_ceil_div(args.m, SQUARE), bt_ceil_div(args.n, SQUARE));
    square_kernel<__nv_fp8_e4m3, TensorSums<bf16>, true, true>
        <<<grid, THREADS, 0, stream_of(launch)>>>({args, 1, nullptr, BT_GROUPS_STACKED_N});
    return launch_fault();
}

bt_fault grouped_gemm(const bt_grouped_gemm_args *args, const bt_launch *launch)
{
    const bt_gemm_args &matmul = args->matmul;
    if (launch->hopper && hopper_grouped_gemm_fits(*args))
        return hopper_grouped_gemm(*args, launch);
    auto kernel = bt_gemm_is_fp8(&matmul)
                      ? square_kernel<__nv_fp8_e4m3, TensorSums<bf16>, true, true>
                  : matmul.type == BT_REAL_BF16 ? kernel_for<bf16, TensorSums<bf16>>(matmul)
                  : matmul.tf32                 ? kernel_for<float, TensorSums<float>>(matmul)
                                                : kernel_for<float, PlainSums>(matmul);
    int64_t strips = args->grouping != BT_GROUPS_DIVIDE_K
                         ? matmul.m / SQUARE + args->groups
                         : bt_ceil_div(matmul.m, SQUARE) * args->groups;
    kernel<<<dim3(strips, bt_ceil_div(matmul.n, SQUARE)), THREADS, 0, stream_of(launch)>>>(*args);
    BT_PASS_FAULT(launch_fault());
    if (matmul.epilogue != BT_EPILOGUE_ACTIVATE)
        return nullptr;
    BT_PASS_FAULT(activate_output(matmul, launch));
    const UsedRows used = {args->offsets + args->groups,
                           matmul.n / bt_inputs_per_output(matmul.function)};
    return matmul.maximum ? take_maximum(matmul.type, matmul.activated, matmul.m * used.width,
                                         matmul.maximum, launch, used)
                          : nullptr;
}

} // namespace bt
