/* The forward pass of LayerNorm and RMSNorm. */
#include "kernels/cuda/norm.cuh"

namespace bt
{
namespace
{

constexpr int HELD = 4; /* vectors of a row in a thread's registers */
constexpr int MAX_TEAM = 256;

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

template <typename T, int N>
__global__ __launch_bounds__(MAX_TEAM, 4) void norm_kernel(bt_norm_args args)
{
    __shared__ TeamSlots<1> slots[2];
    await_inputs_in_chain();
    int64_t row = first_row(args.rows);
    /* A team past the end has no columns, but still meets the block's barriers. */
    HeldRow<T, N> x(static_cast<const T *>(args.x) + row * args.width, row >= 0 ? args.width : 0);
    float mean = args.centred ? x.mean_of(slots[0], [](float v) { return v; }) : 0.0f;
    float variance = x.mean_of(slots[1], [=](float v) { return (v - mean) * (v - mean); });
    float scale = 1.0f / sqrtf(variance + args.epsilon);
    x.each([&](int64_t column, Floats<N> values) {
        Floats<N> weight = load<float, N>(args.weight, column),
                  y = load_addend<float, N>(args.bias, column);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            y[i] = fmaf((values[i] - mean) * scale, weight[i] + args.weight_offset, y[i]);
        store<T>(args.y, row * args.width + column, y);
    });
    if (threadIdx.x == 0 && row >= 0) {
        args.moments[2 * row] = mean;
        args.moments[2 * row + 1] = scale;
    }
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_norm(const bt_norm_args *args, const bt_launch *launch)
{
    bool wide = aligned(args->x, args->weight, args->bias, args->y);
    return with_vector(args->type, args->width, wide, [&](auto t, auto n) {
        dim3 block = block_of_teams(args->width / n, HELD, MAX_TEAM, 128);
        launch_early(norm_kernel<decltype(t), n>, bt_ceil_div(args->rows, block.y), block, 0,
                     launch, *args);
    });
}
