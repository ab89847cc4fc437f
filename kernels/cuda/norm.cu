/* The forward pass of LayerNorm and RMSNorm. */
#include "kernels/cuda/maximum.cuh"
#include "kernels/cuda/norm.cuh"

namespace bt
{
namespace
{

constexpr int HELD = 4; /* vectors of a row in a thread's registers */
constexpr int MAX_TEAM = 256, BLOCKS_PER_SM = 4;

template <typename T, int N>
struct HeldRow {
    const T *x;
    int64_t width;
    Packed<T, N> held[HELD];

    BT_DEVICE HeldRow(const T *row, int64_t row_width) : x(row), width(row_width)
    {
        BT_UNROLL
        for (int i = 0; i < HELD; i++) {
            if (column_of<N>(i) < width)
                held[i] = load_packed<T, N>(x, column_of<N>(i));
        }
    }

    template <typename Visit>
    BT_DEVICE void each(Visit visit) const
    {
        BT_UNROLL
        for (int i = 0; i < HELD; i++) {
            if (column_of<N>(i) < width)
                visit(column_of<N>(i), held[i].unpack());
        }
#pragma unroll 1
        for (int64_t at = column_of<N>(HELD); at < width; at += blockDim.x * N)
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

/* Gives each vector of y to use(at, y). */
template <typename T, int N, typename Use>
BT_DEVICE void normalise(const bt_norm_args &args, int64_t row, TeamSlots<1> (&slots)[2], Use use)
{
    /* A team past the end has no columns, but still meets the block's barriers. */
    HeldRow<T, N> x(static_cast<const T *>(args.x) + row * args.width, row >= 0 ? args.width : 0);
    float mean = args.centred ? x.mean_of(slots[0], [](float v) { return v; }) : 0.0f;
    float variance = x.mean_of(slots[1], [=](float v) { return (v - mean) * (v - mean); });
    float scale = 1.0f / sqrtf(variance + args.epsilon);
    x.each([&](int64_t column, Floats<N> values) {
        use(row * args.width + column, NormColumns<N>(args, column).apply(values, mean, scale));
    });
    if (threadIdx.x == 0 && row >= 0) {
        args.moments[2 * row] = mean;
        args.moments[2 * row + 1] = scale;
    }
}

template <typename T, int N, bool ADDS>
__global__ __launch_bounds__(MAX_TEAM, BLOCKS_PER_SM) void norm_kernel(bt_norm_args args)
{
    __shared__ TeamSlots<1> slots[2];
    await_inputs_in_chain();
    normalise<T, N>(args, first_row(args.rows), slots, [&](int64_t at, Floats<N> y) {
        if constexpr (ADDS) {
            y = pack<T>(y).unpack();
            y += load<T, N>(args.addend, at);
        }
        store<T>(args.y, at, y);
    });
}

/* A block's report of its amax is slow, so the blocks are few, and each takes many rows. */
template <typename T, int N>
__global__ __launch_bounds__(MAX_TEAM, BLOCKS_PER_SM) void norm_amax_kernel(bt_norm_args args,
                                                                            AmaxReduction *amax,
                                                                            float *maximum)
{
    __shared__ TeamSlots<1> slots[2][2];
    Magnitude<T> magnitude;
    await_inputs();
    int64_t row = first_row(args.rows);
    for (int lap = 0; row + threadIdx.y >= 0; lap++, row -= gridDim.x * blockDim.y)
        normalise<T, N>(args, row, slots[lap % 2], [&](int64_t at, const Floats<N> &y) {
            if (args.y)
                store<T>(args.y, at, y);
            magnitude.see(pack<T>(y));
        });
    contribute_block(magnitude, amax, maximum);
}

/* Calls start(t, n, block) with the element type, the vectors' width and the teams. */
template <typename Start>
bt_fault with_teams(const bt_norm_args &args, int threads, Start start)
{
    const bool wide = aligned(args.x, args.weight, args.bias, args.addend, args.y);
    return with_vector(args.type, args.width, wide, [&](auto t, auto n) {
        start(t, n, block_of_teams(args.width / n, HELD, MAX_TEAM, threads));
    });
}

} // namespace

bt_fault norm_with_amax(const bt_norm_args &args, float *maximum, const bt_launch *launch)
{
    return with_teams(args, MAX_TEAM, [&](auto t, auto n, dim3 block) {
        const int blocks =
            bt_least(bt_ceil_div(args.rows, block.y), BLOCKS_PER_SM * launch->workers);
        launch_early(norm_amax_kernel<decltype(t), n>, blocks, block, 0, launch, args,
                     &scratch_of(launch)->amax, maximum);
    });
}

} // namespace bt

bt_fault bt_cuda_norm(const bt_norm_args *args, const bt_launch *launch)
{
    using namespace bt;
    return with_teams(*args, 128, [&](auto t, auto n, dim3 block) {
        using T = decltype(t);
        launch_early(args->addend ? norm_kernel<T, n, true> : norm_kernel<T, n, false>,
                     bt_ceil_div(args->rows, block.y), block, 0, launch, *args);
    });
}
