/* A team of warps takes a row and keeps it in registers, so that it is read once. What is too
 * wide for them is read again from the cache. */
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

constexpr int MAX_TEAM = 512;
constexpr int HELD = 4; /* vectors in the registers of a forward thread */

template <typename T, int N>
struct HeldRow {
    const T *x;
    int64_t width;
    Packed<T, N> held[HELD];

    BT_DEVICE HeldRow(const T *row, int64_t row_width) : x(row), width(row_width)
    {
        BT_UNROLL
        for (int i = 0; i < HELD; i++) {
            if (column(i) < width)
                held[i] = load_packed<T, N>(x, column(i));
        }
    }

    BT_DEVICE static int64_t column(int i)
    {
        return (i * blockDim.x + threadIdx.x) * N;
    }

    template <typename Visit>
    BT_DEVICE void each(Visit visit) const
    {
        BT_UNROLL
        for (int i = 0; i < HELD; i++) {
            if (column(i) < width)
                visit(column(i), held[i].unpack());
        }
#pragma unroll 1
        for (int64_t at = column(HELD); at < width; at += blockDim.x * N)
            visit(at, load<T, N>(x, at));
    }

    template <typename Term>
    BT_DEVICE float mean_of(TeamSlots<1> &slots, Term term) const
    {
        float total = 0.0f;
        each([&](int64_t, Floats<N> values) {
            BT_UNROLL
            for (int i = 0; i < N; i++)
                total += term(values[i]);
        });
        return team_sum(total, slots) / width;
    }
};

template <typename T, int N>
__global__ __launch_bounds__(MAX_TEAM, 2) void norm_kernel(bt_norm_args args)
{
    __shared__ TeamSlots<1> slots[2];
    int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
    /* A team past the end has no columns, but still meets the block's barriers. */
    HeldRow<T, N> x(static_cast<const T *>(args.x) + row * args.width,
                    row < args.rows ? args.width : 0);
    float mean = args.centred ? x.mean_of(slots[0], [](float v) { return v; }) : 0.0f;
    float variance = x.mean_of(slots[1], [=](float v) { return (v - mean) * (v - mean); });
    float scale = 1.0f / sqrtf(variance + args.epsilon);
    x.each([&](int64_t column, Floats<N> values) {
        Floats<N> gain = load<float, N>(args.gain, column),
                  y = load_addend<float, N>(args.bias, column);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            y[i] = fmaf((values[i] - mean) * scale, gain[i], y[i]);
        store<T>(args.y, row * args.width + column, y);
    });
    if (threadIdx.x == 0 && row < args.rows) {
        args.moments[2 * row] = mean;
        args.moments[2 * row + 1] = scale;
    }
}

/* What the backward pass reads for N columns of one row. Past the ends it is all zeros. */
template <typename T, int N>
struct Piece {
    Packed<T, N> dy = {}, x = {}, addend = {};
    float mean = 0.0f, scale = 0.0f;

    BT_DEVICE Piece(const bt_norm_backward_args &args, int64_t row, int64_t column)
    {
        if (row >= args.rows || column >= args.width)
            return;
        int64_t at = row * args.width + column;
        dy = load_packed<T, N>(args.dy, at);
        x = load_packed<T, N>(args.x, at);
        if (args.dx_addend)
            addend = load_packed<T, N>(args.dx_addend, at);
        if (args.centred)
            mean = args.moments[2 * row];
        scale = args.moments[2 * row + 1];
    }

    /* Adds to the row's sums of dy * gain, alone and times the normalised x, and to the columns'.
     */
    BT_DEVICE void add_to(Floats<2> &row_sums, Floats<N> &d_gain, Floats<N> &d_bias,
                          const Floats<N> &gain) const
    {
        Floats<N> d = dy.unpack(), values = x.unpack();
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            float product = d[i] * ((values[i] - mean) * scale);
            row_sums[0] += d[i] * gain[i];
            row_sums[1] += product * gain[i];
            d_gain[i] += product;
            d_bias[i] += d[i];
        }
    }

    BT_DEVICE Floats<N> dx(const Floats<2> &row_means, const Floats<N> &gain) const
    {
        Floats<N> d = dy.unpack(), values = x.unpack(), result = addend.unpack();
        BT_UNROLL
        for (int i = 0; i < N; i++)
            result[i] +=
                scale * (d[i] * gain[i] - row_means[0] - (values[i] - mean) * scale * row_means[1]);
        return result;
    }
};

/* A block's row of partial sums for the gain, and for the bias if there is one. */
template <int N>
struct BlockSums {
    float *gain, *bias;

    BT_DEVICE void add(int64_t column, bool first, Floats<N> d_gain, Floats<N> d_bias) const
    {
        d_gain += load_addend<float, N>(first ? nullptr : gain, column);
        store<float>(gain, column, d_gain);
        if (bias) {
            d_bias += load_addend<float, N>(first ? nullptr : bias, column);
            store<float>(bias, column, d_bias);
        }
    }
};

/* With 80 registers each, this many threads fit a multiprocessor. */
constexpr int RESIDENT_THREADS = 768;

/* A thread keeps the sums of its first N columns in registers while its team walks down the
 * rows, loading one row ahead. A FAR team has further columns, and the block to itself. */
template <typename T, int N, bool FAR>
__global__ __maxnreg__(FAR ? 128 : 80) void norm_backward_kernel(bt_norm_backward_args args,
                                                                 float *partials)
{
    __shared__ TeamSlots<2> slots[2];
    const int64_t column = threadIdx.x * N, span = blockDim.x * N, step = gridDim.x * blockDim.y;
    const BlockSums<N> sums = {partials + blockIdx.x * args.width,
                               args.d_bias ? partials + (gridDim.x + blockIdx.x) * args.width
                                           : nullptr};
    const Floats<N> gain = column < args.width ? load<float, N>(args.gain, column) : Floats<N>{};
    const float share = 1.0f / args.width;
    Floats<N> d_gain = {}, d_bias = {};

    int64_t row = blockIdx.x * blockDim.y + threadIdx.y;
    Piece<T, N> next(args, row, column);
    for (int lap = 0; row - threadIdx.y < args.rows; lap++, row += step) {
        const Piece<T, N> piece = next;
        next = Piece<T, N>(args, row + step, column);
        Floats<2> row_sums = {};
        piece.add_to(row_sums, d_gain, d_bias, gain);
#pragma unroll 1
        for (int64_t at = column + span; FAR && at < args.width; at += span) {
            Floats<N> far_gain = {}, far_bias = {};
            Piece<T, N>(args, row, at)
                .add_to(row_sums, far_gain, far_bias, load<float, N>(args.gain, at));
            sums.add(at, lap == 0, far_gain, far_bias);
        }

        row_sums = team_sum(row_sums, slots[lap % 2]);
        Floats<2> means = {args.centred ? row_sums[0] * share : 0.0f, row_sums[1] * share};
        if (row < args.rows && column < args.width)
            store<T>(args.dx, row * args.width + column, piece.dx(means, gain));
#pragma unroll 1
        for (int64_t at = column + span; FAR && at < args.width; at += span)
            store<T>(args.dx, row * args.width + at,
                     Piece<T, N>(args, row, at).dx(means, load<float, N>(args.gain, at)));
    }

    for (unsigned team = 0; team < blockDim.y; team++) {
        if (team == threadIdx.y && column < args.width)
            sums.add(column, team == 0, d_gain, d_bias);
        __syncthreads();
    }
}

/* As many teams as fit in `threads`, or one. */
dim3 block_of_teams(int64_t items, int threads)
{
    int team = team_threads(items, MAX_TEAM);
    return dim3(team, max(threads / team, 1));
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_norm(const bt_norm_args *args, const bt_launch *launch)
{
    bool wide = aligned(args->x, args->gain, args->bias, args->y);
    return with_vector(args->type, args->width, wide, [&](auto t, auto n) {
        dim3 block = block_of_teams(bt_ceil_div(args->width, n * HELD), 128);
        norm_kernel<decltype(t), n>
            <<<bt_ceil_div(args->rows, block.y), block, 0, stream_of(launch)>>>(*args);
    });
}

bt_fault bt_cuda_norm_backward(const bt_norm_backward_args *args, const bt_launch *launch)
{
    float *partials = static_cast<float *>(launch->workspace);
    int parts = 0;
    bool wide = aligned(args->dy, args->x, args->gain, args->dx, args->dx_addend);
    BT_PASS_FAULT(with_vector(args->type, args->width, wide, [&](auto t, auto n) {
        dim3 block = block_of_teams(args->width / n, RESIDENT_THREADS / 2);
        int resident_blocks = min(RESIDENT_THREADS / (block.x * block.y), 3);
        parts = bt_least(bt_ceil_div(args->rows, block.y), BT_NORM_PARTS / 3 * resident_blocks);
        auto kernel = args->width > block.x * n ? norm_backward_kernel<decltype(t), n, true>
                                                : norm_backward_kernel<decltype(t), n, false>;
        kernel<<<parts, block, 0, stream_of(launch)>>>(*args, partials);
    }));
    return finish_sums(parts, args->width, {partials, args->d_gain_addend, args->d_gain},
                       {partials + parts * args->width, args->d_bias_addend, args->d_bias}, launch);
}
