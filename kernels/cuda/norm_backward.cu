/* The backward pass of LayerNorm and RMSNorm. One pass makes dx. Each thread sums the gradients of
 * the weight and the bias for its columns as it walks over the rows, each block leaves one row of
 * such sums, and a second kernel adds those. */
#include "kernels/cuda/copy_ring.cuh"
#include "kernels/cuda/maximum.cuh"
#include "kernels/cuda/norm.cuh"

namespace bt
{
namespace
{

constexpr int HELD = 2; /* vectors of a row in a thread's registers */
constexpr int THREADS = 512;

/* A lap is a row's dy, x and addend. */
using Ring = CopyRing<2, 3 * HELD, THREADS>;

template <int N>
struct ColumnSums {
    Floats<N> weight, bias;

    BT_DEVICE void operator+=(const ColumnSums &other)
    {
        weight += other.weight;
        bias += other.bias;
    }
};

/* A block's row of sums in the workspace. */
struct Partials {
    float *weight, *bias; /* the bias may be NULL */

    template <int N>
    BT_DEVICE ColumnSums<N> read(int64_t column) const
    {
        return {load<float, N>(weight, column), load_addend<float, N>(bias, column)};
    }

    template <int N>
    BT_DEVICE void write(int64_t column, const ColumnSums<N> &sums) const
    {
        store<float>(weight, column, sums.weight);
        if (bias)
            store<float>(bias, column, sums.bias);
    }
};

template <int N>
BT_DEVICE Floats<N> weight_at(const bt_norm_backward_args &args, int64_t column)
{
    Floats<N> weight = load<float, N>(args.weight, column);
    BT_UNROLL
    for (int i = 0; i < N; i++)
        weight[i] += args.weight_offset;
    return weight;
}

struct Moments {
    float mean = 0.0f, scale = 0.0f;

    BT_DEVICE Moments(const bt_norm_backward_args &args, int64_t row)
    {
        if (row >= 0) {
            if (args.centred)
                mean = args.moments[2 * row];
            scale = args.moments[2 * row + 1];
        }
    }
};

/* What is read for N columns of one row. Past the ends it is all zeros. */
template <typename T, int N>
struct Piece {
    Packed<T, N> dy, x, addend;

    BT_DEVICE static Piece read(const bt_norm_backward_args &args, int64_t row, int64_t column)
    {
        Piece piece = {};
        int64_t at = row * args.width + column;
        bool inside = row >= 0 && column < args.width;
        if (inside) {
            piece.dy = load_packed<T, N>(args.dy, at);
            piece.x = load_packed<T, N>(args.x, at);
        }
        if (inside && args.dx_addend)
            piece.addend = load_packed<T, N>(args.dx_addend, at);
        return piece;
    }

    /* The row's sums are those of dy * weight, alone and times the normalised x. */
    BT_DEVICE void add_to(Floats<2> &row_sums, ColumnSums<N> &sums, Moments moments,
                          const Floats<N> &weight) const
    {
        Floats<N> d = dy.unpack(), values = x.unpack();
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            float product = (values[i] - moments.mean) * moments.scale * d[i];
            row_sums[0] = fmaf(d[i], weight[i], row_sums[0]);
            row_sums[1] = fmaf(product, weight[i], row_sums[1]);
            sums.weight[i] += product;
            sums.bias[i] += d[i];
        }
    }

    BT_DEVICE Floats<N> dx(const Floats<2> &row_means, Moments moments,
                           const Floats<N> &weight) const
    {
        Floats<N> d = dy.unpack(), values = x.unpack(), result = addend.unpack();
        float slope = -moments.scale * row_means[1];
        BT_UNROLL
        for (int i = 0; i < N; i++) {
            float centred = fmaf(d[i], weight[i], -row_means[0]);
            result[i] =
                fmaf(moments.scale, fmaf(values[i] - moments.mean, slope, centred), result[i]);
        }
        return result;
    }
};

template <typename T, int N>
BT_DEVICE void store_dx(const bt_norm_backward_args &args, int64_t at, const Floats<N> &dx,
                        Magnitude<T> &magnitude)
{
    store<T>(args.dx, at, dx);
    magnitude.see(pack<T>(dx));
}

/* The columns beyond the registers. Only a team that has its block to itself has any, so their
 * sums go straight to the workspace. */
template <typename T, int N>
struct FarColumns {
    const bt_norm_backward_args &args;
    int64_t row;
    Moments moments;

    BT_DEVICE void add_to(Floats<2> &row_sums, Partials partials, bool first) const
    {
#pragma unroll 1
        for (int64_t at = column_of<N>(HELD); at < args.width; at += blockDim.x * N) {
            ColumnSums<N> sums = first ? ColumnSums<N>{} : partials.read<N>(at);
            Piece<T, N>::read(args, row, at)
                .add_to(row_sums, sums, moments, weight_at<N>(args, at));
            partials.write(at, sums);
        }
    }

    BT_DEVICE void write_dx(const Floats<2> &row_means, Magnitude<T> &magnitude) const
    {
#pragma unroll 1
        for (int64_t at = column_of<N>(HELD); at < args.width; at += blockDim.x * N)
            store_dx(
                args, row * args.width + at,
                Piece<T, N>::read(args, row, at).dx(row_means, moments, weight_at<N>(args, at)),
                magnitude);
    }
};

/* A thread's pieces of its next rows. Only whole vectors go through the ring. */
template <typename T, int N>
struct Prefetched {
    const bt_norm_backward_args &args;

    BT_DEVICE void request(int lap, int64_t row) const
    {
        const void *const arrays[] = {args.dy, args.x, args.dx_addend};
        BT_UNROLL
        for (int i = 0; i < HELD * 3 && N > 1; i++) {
            const uint32_t column = column_of<N>(i / 3);
            if (row >= 0 && column < args.width && arrays[i % 3])
                Ring::request(lap, i,
                              static_cast<const T *>(arrays[i % 3]) + row * args.width + column);
        }
        Ring::commit();
    }

    BT_DEVICE void take(int lap, int64_t row, Piece<T, N> (&pieces)[HELD]) const
    {
        Ring::await_oldest();
        BT_UNROLL
        for (int i = 0; i < HELD; i++) {
            pieces[i] = N > 1 ? Piece<T, N>{} : Piece<T, N>::read(args, row, column_of<N>(i));
            if (N == 1 || row < 0 || column_of<N>(i) >= args.width)
                continue;
            pieces[i].dy = load_packed<T, N>(Ring::place(lap, 3 * i), 0);
            pieces[i].x = load_packed<T, N>(Ring::place(lap, 3 * i + 1), 0);
            if (args.dx_addend)
                pieces[i].addend = load_packed<T, N>(Ring::place(lap, 3 * i + 2), 0);
        }
    }
};

/* The first team gets the sum of all. */
template <int N>
BT_DEVICE ColumnSums<N> sum_of_teams(ColumnSums<N> sums)
{
    auto *shares = reinterpret_cast<ColumnSums<N> *>(Ring::memory());
    __syncthreads();
    shares[threadIdx.y * blockDim.x + threadIdx.x] = sums;
    __syncthreads();
    for (unsigned team = 1; team < blockDim.y && threadIdx.y == 0; team++)
        sums += shares[team * blockDim.x + threadIdx.x];
    return sums;
}

/* A block takes all the registers of a multiprocessor. */
template <typename T, int N, bool FAR>
__global__ __launch_bounds__(THREADS, 1) void norm_backward_kernel(
    const __grid_constant__ bt_norm_backward_args args, float *workspace, AmaxReduction *amax)
{
    __shared__ TeamSlots<2> slots[2];
    const Partials partials = {workspace + blockIdx.x * args.width,
                               args.d_bias ? workspace + (gridDim.x + blockIdx.x) * args.width
                                           : nullptr};
    const Prefetched<T, N> prefetched = {args};
    const int step = gridDim.x * blockDim.y;
    const float share = 1.0f / args.width;
    int64_t row = first_row(args.rows);
    await_inputs();

    BT_UNROLL
    for (int lap = 0; lap < Ring::DEPTH; lap++)
        prefetched.request(lap, row - lap * step);
    Floats<N> weight[HELD];
    ColumnSums<N> sums[HELD] = {};
    Magnitude<T> magnitude;
    Moments moments(args, row);
    BT_UNROLL
    for (int i = 0; i < HELD; i++)
        weight[i] =
            column_of<N>(i) < args.width ? weight_at<N>(args, column_of<N>(i)) : Floats<N>{};

    for (int lap = 0; row + threadIdx.y >= 0; lap++, row -= step) {
        const Moments next_moments(args, row - step);
        Piece<T, N> pieces[HELD];
        prefetched.take(lap, row, pieces);

        Floats<2> row_sums = {};
        BT_UNROLL
        for (int i = 0; i < HELD; i++) {
            if (column_of<N>(i) < args.width)
                pieces[i].add_to(row_sums, sums[i], moments, weight[i]);
        }
        if (FAR)
            FarColumns<T, N>{args, row, moments}.add_to(row_sums, partials, lap == 0);
        row_sums = team_sum(row_sums, slots[lap % 2]);

        Floats<2> means = {args.centred ? row_sums[0] * share : 0.0f, row_sums[1] * share};
        BT_UNROLL
        for (int i = 0; i < HELD; i++) {
            if (row >= 0 && column_of<N>(i) < args.width)
                store_dx(args, row * args.width + column_of<N>(i),
                         pieces[i].dx(means, moments, weight[i]), magnitude);
        }
        prefetched.request(lap, row - Ring::DEPTH * step);
        if (FAR)
            FarColumns<T, N>{args, row, moments}.write_dx(means, magnitude);
        moments = next_moments;
    }

    BT_UNROLL
    for (int i = 0; i < HELD; i++) {
        ColumnSums<N> total = sum_of_teams(sums[i]);
        if (threadIdx.y == 0 && column_of<N>(i) < args.width)
            partials.write(column_of<N>(i), total);
    }
    if (args.maximum)
        contribute_block(magnitude, amax, args.maximum);
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_norm_backward(const bt_norm_backward_args *args, const bt_launch *launch)
{
    float *partials = static_cast<float *>(launch->workspace);
    int parts = 0;
    bool wide = aligned(args->dy, args->x, args->weight, args->dx, args->dx_addend);
    BT_PASS_FAULT(with_vector(args->type, args->width, wide, [&](auto t, auto n) {
        using T = decltype(t);
        dim3 block = block_of_teams(args->width / n, HELD, THREADS, THREADS);
        parts = bt_least(bt_ceil_div(args->rows, block.y), BT_NORM_PARTS);
        bool far = args->width > HELD * block.x * n;
        const auto kernel =
            far ? norm_backward_kernel<T, n, true> : norm_backward_kernel<T, n, false>;
        if (!allow_shared_bytes(kernel, Ring::BYTES))
            launch_early(kernel, parts, block, Ring::BYTES, launch, *args, partials,
                         &scratch_of(launch)->amax);
    }));
    return finish_sums(parts, args->width, {partials, args->d_weight_addend, args->d_weight},
                       {partials + parts * args->width, args->d_bias_addend, args->d_bias}, launch);
}
