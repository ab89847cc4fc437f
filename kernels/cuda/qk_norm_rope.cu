/* Fused QK norm and RoPE. A team of lanes takes one KV head of one token, member by member, so that
 * the sines are computed once for all. A lane has the same columns of both halves of a row: the
 * pairs that RoPE rotates. */
#include "kernels/cuda/copy_ring.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/rope.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = 256;

/* A lap is a row of x, and backward one of dy too. */
using ForwardRing = CopyRing<4, 2, THREADS>;
using BackwardRing = CopyRing<3, 4, THREADS>;

/* A lane's pairs, in vectors of N. Unaligned and interleaved rows get several vectors of 1.
 * PLAIN is whole-head RoPE with no magnitude and no weight offset. */
template <typename T, int N_, bool PLAIN>
struct Lane {
    static constexpr int N = N_;
    static constexpr int VECTORS = N > 1 ? 1 : BT_MAX_HEAD_DIM / 2 / WARP, PAIRS = N * VECTORS;
    using Row = Floats<2 * PAIRS>; /* the low halves, then the high ones */

    const bt_rope_args &rope;
    int team_size, half, index;
    float share; /* of a column in a mean */

    __host__ BT_DEVICE static int team_size_for(int64_t width)
    {
        int size = 1;
        while (size * PAIRS < width / 2)
            size *= 2;
        return size;
    }

    BT_DEVICE explicit Lane(const bt_rope_args &args)
        : rope(args), team_size(team_size_for(int(args.width))), half(int(args.width) / 2),
          index(threadIdx.x % team_size), share(1.0f / int(args.width))
    {
    }

    BT_DEVICE int column(int pair) const
    {
        return index * PAIRS + pair;
    }

    /* Calls visit(place in a Row, column) for each of its vectors that lies within the row. */
    template <typename Visit>
    BT_DEVICE void each_vector(Visit visit) const
    {
        BT_UNROLL
        for (int pair = 0; pair < PAIRS; pair += N)
            if (column(pair) < half) {
                const int2 columns = PLAIN ? int2{column(pair), half + column(pair)}
                                           : rope_columns<N>(rope, column(pair));
                visit(pair, columns.x);
                visit(PAIRS + pair, columns.y);
            }
    }

    template <typename Element = T>
    BT_DEVICE Row read(const void *array, int64_t at) const
    {
        Row row = {};
        each_vector([&](int place, int column) {
            const Floats<N> x = load<Element, N>(array, at + column);
            BT_UNROLL
            for (int i = 0; i < N; i++)
                row[place + i] = x[i];
        });
        return row;
    }

    BT_DEVICE Row read_weight(const float *weight, float offset) const
    {
        Row row = read<float>(weight, 0);
        BT_UNROLL
        for (int i = 0; i < 2 * PAIRS && !PLAIN; i++)
            row[i] += offset;
        return row;
    }

    BT_DEVICE void write(void *array, int64_t at, const Row &row) const
    {
        each_vector([&](int place, int column) {
            Floats<N> x;
            BT_UNROLL
            for (int i = 0; i < N; i++)
                x[i] = row[place + i];
            store<T>(array, at + column, x);
        });
    }

    /* A row's two vectors go through the ring, from vector `first` of the lap on. Single elements
     * are read when they are taken. */
    template <typename Ring>
    BT_DEVICE void request(int lap, int first, const void *array, int64_t at) const
    {
        if constexpr (N > 1)
            each_vector([&](int place, int column) {
                Ring::request(lap, first + place / PAIRS,
                              static_cast<const T *>(array) + at + column);
            });
    }

    template <typename Ring>
    BT_DEVICE Row take(int lap, int first, const void *array, int64_t at) const
    {
        Row row = N == 1 ? read(array, at) : Row{};
        BT_UNROLL
        for (int place = 0; place < 2 * PAIRS && N > 1; place += N) {
            const auto *from = Ring::place(lap, first + place / PAIRS);
            const Floats<N> x =
                (column(0) < half ? load_packed<T, N>(from, 0) : Packed<T, N>{}).unpack();
            BT_UNROLL
            for (int i = 0; i < N; i++)
                row[place + i] = x[i];
        }
        return row;
    }

    /* The mean of a * b over the whole row. A warp's teams may have different numbers of rows. */
    BT_DEVICE float mean_product(const Row &a, const Row &b) const
    {
        float sum = 0;
        BT_UNROLL
        for (int i = 0; i < 2 * PAIRS; i++)
            sum += a[i] * b[i];
        const unsigned team = ALL_LANES >> (WARP - team_size) << (threadIdx.x % WARP - index);
        for (int distance = team_size / 2; distance > 0; distance /= 2)
            sum += __shfl_xor_sync(team, sum, distance);
        return sum * share;
    }

    /* The cosines, then the sines. */
    BT_DEVICE Row angles(const bt_rope_args &args, int64_t token) const
    {
        const float position = args.positions[token];
        Row rotation;
        BT_UNROLL
        for (int i = 0; i < PAIRS; i++)
            sine_and_cosine<T>(position * args.frequencies[min(column(i), half - 1)],
                               &rotation[PAIRS + i], &rotation[i]);
        BT_UNROLL
        for (int i = 0; i < PAIRS && !PLAIN; i++) {
            const bool rotary = 2 * column(i) < args.rotary_width;
            rotation[i] = rotary ? rotation[i] * args.magnitude : 1.0f;
            rotation[PAIRS + i] = rotary ? rotation[PAIRS + i] * args.magnitude : 0.0f;
        }
        return rotation;
    }

    static BT_DEVICE void rotate(Row &x, const Row &rotation, float direction)
    {
        BT_UNROLL
        for (int i = 0; i < PAIRS; i++) {
            const float low = x[i], high = x[PAIRS + i], sine = direction * rotation[PAIRS + i];
            x[i] = low * rotation[i] - high * sine;
            x[PAIRS + i] = high * rotation[i] + low * sine;
        }
    }
};

template <typename L>
__global__ void __launch_bounds__(THREADS)
    forward_kernel(const __grid_constant__ bt_qk_norm_rope_args args)
{
    await_inputs_in_chain();
    const bt_rope_args &rope = args.rope;
    const L lane(rope);
    const int64_t head = (int64_t{blockIdx.x} * THREADS + threadIdx.x) / lane.team_size;
    if (head >= rope.tokens * rope.heads)
        return;
    const int members = rope.x == rope.y ? rope.rotated : rope.members;
    int64_t at = head * rope.members * rope.width;
    const auto request = [&, first = at](int member) {
        if (member < members)
            lane.template request<ForwardRing>(member, 0, rope.x, first + member * rope.width);
        ForwardRing::commit();
    };
    BT_UNROLL
    for (int member = 0; member < ForwardRing::DEPTH; member++)
        request(member);
    const typename L::Row rotation = lane.angles(rope, head / rope.heads);
    for (int member = 0; member < members; member++, at += rope.width) {
        ForwardRing::await_oldest();
        typename L::Row x = lane.template take<ForwardRing>(member, 0, rope.x, at);
        if (member < rope.rotated) {
            const auto weight =
                lane.read_weight(args.weights[member == rope.rotated - 1], args.weight_offset);
            const float scale = rsqrtf(lane.mean_product(x, x) + args.epsilon);
            BT_UNROLL
            for (int i = 0; i < 2 * L::PAIRS; i++)
                x[i] *= scale * weight[i];
            L::rotate(x, rotation, 1);
        }
        lane.write(rope.y, at, x);
        request(member + ForwardRing::DEPTH);
    }
}

/* A team's normalised rows, head after head, on their way through the ring. */
template <typename L>
struct RowStream {
    const bt_qk_norm_rope_backward_args &args;
    const L &lane;
    int64_t head; /* with `member`, of the next row to be requested */
    int head_step, member = 0, lap = 0;

    BT_DEVICE void request_next()
    {
        const bt_rope_args &rope = args.forward.rope;
        if (head < rope.tokens * rope.heads) {
            const int64_t at = (head * rope.members + member) * rope.width;
            lane.template request<BackwardRing>(lap, 0, rope.x, at);
            lane.template request<BackwardRing>(lap, 2, args.dy, at);
        }
        BackwardRing::commit();
        lap = lap + 1 < BackwardRing::DEPTH ? lap + 1 : 0;
        member = member + 1 < rope.rotated ? member + 1 : 0;
        head += member == 0 ? head_step : 0;
    }
};

template <typename L>
BT_DEVICE void differentiate_row(RowStream<L> &rows, int64_t at, const typename L::Row &rotation,
                                 const float *weights, typename L::Row &d_weight)
{
    const bt_qk_norm_rope_backward_args &args = rows.args;
    const L &lane = rows.lane;
    BackwardRing::await_oldest();
    typename L::Row x = lane.template take<BackwardRing>(rows.lap, 0, args.forward.rope.x, at);
    typename L::Row dy = lane.template take<BackwardRing>(rows.lap, 2, args.dy, at);
    const auto weight = lane.read_weight(weights, args.forward.weight_offset);
    const float scale = rsqrtf(lane.mean_product(x, x) + args.forward.epsilon);
    L::rotate(dy, rotation, -1);
    BT_UNROLL
    for (int i = 0; i < 2 * L::PAIRS; i++) {
        x[i] *= scale;
        d_weight[i] += dy[i] * x[i];
        dy[i] *= weight[i];
    }
    const float slope = lane.mean_product(dy, x);
    BT_UNROLL
    for (int i = 0; i < 2 * L::PAIRS; i++)
        dy[i] = (dy[i] - x[i] * slope) * scale;
    lane.write(args.dx, at, dy);
    rows.request_next();
}

/* Leaves [2, blocks, width] partial sums of the weights' gradients. */
template <typename L>
__global__ void __launch_bounds__(THREADS, 2)
    backward_kernel(const __grid_constant__ bt_qk_norm_rope_backward_args args, float *partials)
{
    const bt_rope_args &rope = args.forward.rope;
    const L lane(rope);
    const int teams = THREADS / lane.team_size, team = threadIdx.x / lane.team_size;
    const int width = rope.width, key = rope.rotated - 1;
    typename L::Row d_weights[2] = {};
    const int64_t first = int64_t{blockIdx.x} * teams + team;
    RowStream<L> rows = {args, lane, first, int(gridDim.x) * teams};
    await_inputs();
    for (int lap = 0; lap < BackwardRing::DEPTH; lap++)
        rows.request_next();
    for (int64_t head = first; head < rope.tokens * rope.heads; head += gridDim.x * teams) {
        const typename L::Row rotation = lane.angles(rope, head / rope.heads);
        const int64_t at = head * rope.members * width;
        for (int member = 0; member < key; member++)
            differentiate_row(rows, at + member * width, rotation, args.forward.weights[0],
                              d_weights[0]);
        differentiate_row(rows, at + key * width, rotation, args.forward.weights[1], d_weights[1]);
        for (int member = key + 1; args.dx != args.dy && member < rope.members; member++)
            lane.write(args.dx, at + member * width, lane.read(args.dy, at + member * width));
    }

    using Sums = float[THREADS * 2 * L::PAIRS];
    static_assert(2 * sizeof(Sums) <= BackwardRing::BYTES);
    Sums *sums = reinterpret_cast<Sums *>(BackwardRing::memory());
    __syncthreads();
    BT_UNROLL
    for (int which = 0; which < 2; which++)
        lane.each_vector([&](int place, int column) {
            BT_UNROLL
            for (int i = 0; i < L::N; i++)
                sums[which][team * width + column + i] = d_weights[which][place + i];
        });
    __syncthreads();
    for (int i = threadIdx.x; i < 2 * width; i += THREADS) {
        float total = 0;
        for (int other = 0; other < teams; other++)
            total += sums[i / width][other * width + i % width];
        partials[(i / width * gridDim.x + blockIdx.x) * width + i % width] = total;
    }
}

template <typename L>
int64_t blocks_for(const bt_rope_args &rope)
{
    return bt_ceil_div(rope.tokens * rope.heads * L::team_size_for(rope.width), THREADS);
}

/* Calls `body` with a null pointer to the type of lane that suits the resolved arguments. */
template <typename Body>
bt_fault with_lane(const bt_qk_norm_rope_args &args, bool arrays_aligned, Body body)
{
    const bt_rope_args &rope = args.rope;
    const bool plain = rope.rotary_width == rope.width && !rope.interleaved &&
                       rope.magnitude == 1 && args.weight_offset == 0;
    const bool wide =
        arrays_aligned && !rope.interleaved && aligned(rope.x, args.weights[0], args.weights[1]);
    return with_vector(rope.type, rope_sizes(rope), wide, [&](auto t, auto n) {
        if (plain)
            body(static_cast<Lane<decltype(t), n, true> *>(nullptr));
        else
            body(static_cast<Lane<decltype(t), n, false> *>(nullptr));
    });
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_qk_norm_rope(const bt_qk_norm_rope_args *given, const bt_launch *launch)
{
    bt_qk_norm_rope_args args = *given;
    BT_PASS_FAULT(bt_rope_resolve(&args.rope));
    return with_lane(args, aligned(args.rope.y), [&](auto *lane) {
        using L = std::remove_pointer_t<decltype(lane)>;
        launch_early(forward_kernel<L>, blocks_for<L>(args.rope), THREADS, ForwardRing::BYTES,
                     launch, args);
    });
}

bt_fault bt_cuda_qk_norm_rope_backward(const bt_qk_norm_rope_backward_args *given,
                                       const bt_launch *launch)
{
    bt_qk_norm_rope_backward_args args = *given;
    bt_rope_args &rope = args.forward.rope;
    BT_PASS_FAULT(bt_rope_resolve(&rope));
    float *partials = static_cast<float *>(launch->workspace);
    int parts = 0;
    BT_PASS_FAULT(with_lane(args.forward, aligned(args.dy, args.dx), [&](auto *lane) {
        using L = std::remove_pointer_t<decltype(lane)>;
        parts = bt_least(blocks_for<L>(rope), BT_QK_NORM_PARTS);
        launch_early(backward_kernel<L>, parts, THREADS, BackwardRing::BYTES, launch, args,
                     partials);
    }));
    return finish_sums(parts, rope.width, {partials, args.d_weight_addends[0], args.d_weights[0]},
                       {partials + parts * rope.width, args.d_weight_addends[1], args.d_weights[1]},
                       launch);
}
