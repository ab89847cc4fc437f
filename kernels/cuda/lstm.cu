/* Four neighbouring threads share a unit, with a gate each. Where a direction's weight fits in a
 * block's registers, one launch runs whole sequences, with one barrier a step. A wider LSTM takes
 * a GEMM and a launch for each step. */
#include "kernels/cuda/common.cuh"

namespace bt
{
namespace
{

constexpr int WIDEST_RESIDENT = 96, STEP_THREADS = 256;

/* One gate of one unit. A unit past the width takes part in shuffles, and touches no memory. */
struct Seat {
    bt_lstm_shape shape;
    int64_t sample, direction;
    int unit, gate;

    BT_DEVICE bool taken() const
    {
        return unit < shape.width;
    }

    BT_DEVICE int64_t of_unit(int64_t step) const
    {
        return bt_lstm_row(&shape, sample, direction, step) * shape.width + unit;
    }

    BT_DEVICE int64_t of_gate(int64_t step) const
    {
        return (bt_lstm_row(&shape, sample, direction, step) * BT_GATES + gate) * shape.width +
               unit;
    }

    BT_DEVICE bool has(int64_t step) const
    {
        return taken() && step >= 0 && step < shape.steps;
    }

    template <typename T>
    BT_DEVICE float weight(int of_gate, int row, int column) const
    {
        const int64_t width = shape.width,
                      at = ((direction * BT_GATES + of_gate) * width + row) * width + column;
        return row < width && column < width ? float(static_cast<const T *>(shape.weight)[at])
                                             : 0.0f;
    }
};

template <typename T>
BT_DEVICE float read_if(bool there, const void *array, int64_t at)
{
    return there ? float(static_cast<const T *>(array)[at]) : 0.0f;
}

template <typename T>
BT_DEVICE void write_if(bool there, void *array, int64_t at, float x)
{
    if (there && array)
        static_cast<T *>(array)[at] = x;
}

BT_DEVICE float from_gate(float own, int gate)
{
    return __shfl_sync(ALL_LANES, own, gate, BT_GATES);
}

BT_DEVICE float sigmoid(float x)
{
    return __fdividef(1, 1 + fast_exp2(-LOG2_E * x));
}

BT_DEVICE float squash(float x)
{
    return 2 * sigmoid(2 * x) - 1;
}

struct Memory {
    float y, cell;
};

template <typename T>
BT_DEVICE Memory advance(const bt_lstm_args &args, const Seat &seat, int64_t step, float sum,
                         Memory before)
{
    const float stretch = seat.gate == BT_GATE_CANDIDATE ? 2 : 1;
    const float own = stretch * sigmoid(stretch * sum) - (stretch - 1);
    const float cell = from_gate(own, BT_GATE_FORGET) * before.cell +
                       from_gate(own, BT_GATE_INPUT) * from_gate(own, BT_GATE_CANDIDATE);
    const float y = from_gate(own, BT_GATE_OUTPUT) * squash(cell);
    const int64_t at = seat.of_unit(step);
    write_if<T>(seat.taken(), args.gates, seat.of_gate(step), own);
    write_if<T>(seat.taken() && seat.gate == 0, args.y, at, y);
    write_if<T>(seat.taken() && seat.gate == 1, args.previous, at, before.y);
    write_if<float>(seat.taken() && seat.gate == 2, args.cells, at, cell);
    return {y, cell};
}

/* What the backward pass reads for a step. */
struct Saved {
    float dy, gate, cell, cell_before;
};

template <typename T>
BT_DEVICE Saved fetch(const bt_lstm_backward_args &args, const Seat &seat, int64_t step)
{
    return {read_if<T>(seat.has(step), args.dy, seat.of_unit(step)),
            read_if<T>(seat.has(step), args.gates, seat.of_gate(step)),
            read_if<float>(seat.has(step), args.cells, seat.of_unit(step)),
            read_if<float>(seat.has(step - 1), args.cells, seat.of_unit(step - 1))};
}

/* Returns the gradient of the thread's gate, and carries `d_cell` one step back. */
template <typename T>
BT_DEVICE float retreat(const bt_lstm_backward_args &args, const Seat &seat, int64_t step,
                        Saved saved, float dy, float &d_cell)
{
    const float input = from_gate(saved.gate, BT_GATE_INPUT),
                forget = from_gate(saved.gate, BT_GATE_FORGET);
    const float candidate = from_gate(saved.gate, BT_GATE_CANDIDATE),
                output = from_gate(saved.gate, BT_GATE_OUTPUT);
    const float shown = squash(saved.cell);
    dy += saved.dy;
    d_cell += dy * output * (1 - shown * shown);
    float own = seat.gate == BT_GATE_INPUT       ? d_cell * candidate * input
                : seat.gate == BT_GATE_FORGET    ? d_cell * saved.cell_before * forget
                : seat.gate == BT_GATE_CANDIDATE ? d_cell * input * (1 + candidate)
                                                 : dy * shown * output;
    own *= 1 - saved.gate;
    d_cell *= forget;
    write_if<T>(seat.taken(), args.d_inputs, seat.of_gate(step), own);
    return own;
}

BT_DEVICE Seat resident_seat(const bt_lstm_shape &shape)
{
    return {shape, blockIdx.x, blockIdx.y, int(threadIdx.x / BT_GATES),
            int(threadIdx.x % BT_GATES)};
}

/* For all four gates, a thread multiplies every fourth element of y. Rows in shared memory are
 * padded, so that the four threads read different banks. */
template <typename T, int WIDTH>
__global__ __launch_bounds__(BT_GATES *WIDTH) void resident_kernel(bt_lstm_args args)
{
    constexpr int SHARE = WIDTH / BT_GATES;
    __shared__ __align__(16) float y[2][BT_GATES][SHARE + 4];
    Seat seat = resident_seat(args.shape);
    float weights[BT_GATES][SHARE];
#pragma unroll
    for (int i = 0; i < WIDTH; i++)
        weights[i / SHARE][i % SHARE] =
            seat.weight<T>(i / SHARE, seat.unit, i % SHARE * BT_GATES + seat.gate);

    for (int turn = 0; seat.sample < args.shape.batch; seat.sample += gridDim.x) {
        Memory memory = {};
        float next = read_if<T>(seat.has(0), args.inputs, seat.of_gate(0));
        for (int64_t step = 0; step < args.shape.steps; step++, turn ^= 1) {
            if (seat.gate == 0)
                y[turn][seat.unit % BT_GATES][seat.unit / BT_GATES] = memory.y;
            float sum = next, sums[BT_GATES] = {};
            next = read_if<T>(seat.has(step + 1), args.inputs, seat.of_gate(step + 1));
            __syncthreads();
#pragma unroll
            for (int i = 0; i < WIDTH; i++)
                sums[i % BT_GATES] +=
                    weights[i % BT_GATES][i / BT_GATES] * y[turn][seat.gate][i / BT_GATES];
#pragma unroll
            for (int gate = 0; gate < BT_GATES; gate++) {
                float total = warp_sum<BT_GATES>(sums[gate]);
                sum += gate == seat.gate ? total : 0.0f;
            }
            memory = advance<T>(args, seat, step, sum, memory);
        }
    }
}

/* A thread holds its unit's column of its gate's weight. */
template <typename T, int WIDTH>
__global__
__launch_bounds__(BT_GATES *WIDTH) void resident_backward_kernel(bt_lstm_backward_args args)
{
    __shared__ __align__(16) float d_gates[2][BT_GATES][WIDTH + 4];
    Seat seat = resident_seat(args.shape);
    float weights[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; i++)
        weights[i] = seat.weight<T>(seat.gate, i, seat.unit);

    for (int turn = 0; seat.sample < args.shape.batch; seat.sample += gridDim.x) {
        float dy = 0, d_cell = 0;
        Saved next = fetch<T>(args, seat, args.shape.steps - 1);
        for (int64_t step = args.shape.steps - 1; step >= 0; step--, turn ^= 1) {
            const Saved saved = next;
            next = fetch<T>(args, seat, step - 1);
            d_gates[turn][seat.gate][seat.unit] = retreat<T>(args, seat, step, saved, dy, d_cell);
            __syncthreads();
            float sums[4] = {};
#pragma unroll
            for (int i = 0; i < WIDTH; i++)
                sums[i % 4] += weights[i] * d_gates[turn][seat.gate][i];
            dy = warp_sum<BT_GATES>(sums[0] + sums[1] + (sums[2] + sums[3]));
        }
    }
}

BT_DEVICE Seat step_seat(const bt_lstm_shape &shape)
{
    const int thread = blockIdx.z * STEP_THREADS + threadIdx.x;
    return {shape, blockIdx.x, blockIdx.y, thread / BT_GATES, thread % BT_GATES};
}

template <typename T>
__global__ void step_kernel(bt_lstm_args args, const float *matmul, float *carried, int64_t step)
{
    const Seat seat = step_seat(args.shape);
    const int64_t width = args.shape.width, lane = seat.direction * args.shape.batch + seat.sample;
    const bool follows = seat.has(step - 1);
    const float sum =
        read_if<T>(seat.taken(), args.inputs, seat.of_gate(step)) +
        read_if<float>(follows, matmul, (lane * BT_GATES + seat.gate) * width + seat.unit);
    const Memory before = {read_if<T>(follows, args.y, seat.of_unit(step - 1)),
                           read_if<float>(follows, carried, lane * width + seat.unit)};
    const Memory after = advance<T>(args, seat, step, sum, before);
    __syncwarp();
    write_if<float>(seat.taken() && seat.gate == 0, carried, lane * width + seat.unit, after.cell);
}

template <typename T>
__global__ void step_backward_kernel(bt_lstm_backward_args args, const float *matmul,
                                     float *carried, int64_t step)
{
    const Seat seat = step_seat(args.shape);
    const int64_t at =
        (seat.direction * args.shape.batch + seat.sample) * args.shape.width + seat.unit;
    float d_cell = read_if<float>(seat.has(step + 1), carried, at);
    retreat<T>(args, seat, step, fetch<T>(args, seat, step),
               read_if<float>(seat.has(step + 1), matmul, at), d_cell);
    __syncwarp();
    write_if<float>(seat.taken() && seat.gate == 0, carried, at, d_cell);
}

template <typename Args, typename Choose>
bt_fault run_resident(const Args &args, const bt_launch *launch, Choose choose)
{
    const bt_lstm_shape &s = args.shape;
    const int width = bt_round_up(s.width, WARP);
    auto kernel = with_real(s.type, [&](auto t) {
        return width == 32   ? choose(t, std::integral_constant<int, 32>{})
               : width == 64 ? choose(t, std::integral_constant<int, 64>{})
                             : choose(t, std::integral_constant<int, WIDEST_RESIDENT>{});
    });
    const dim3 grid(bt_least(s.batch, 2 * launch->workers), s.directions);
    kernel<<<grid, BT_GATES * width, 0, stream_of(launch)>>>(args);
    return launch_fault();
}

/* `array` is what the kernel writes, and the next step's GEMM reads. */
template <typename Args, typename Kernel>
bt_fault run_steps(const Args &args, const bt_launch *launch, Kernel kernel, bool backward,
                   const void *array)
{
    const bt_lstm_shape &s = args.shape;
    const bt_lstm_state state = bt_lstm_state_of(&s, launch);
    const dim3 grid(s.batch, s.directions, bt_ceil_div(BT_GATES * s.width, STEP_THREADS));
    for (int64_t done = 0; done < s.steps; done++) {
        const int64_t step = backward ? s.steps - 1 - done : done;
        for (int64_t direction = 0; direction < s.directions && done > 0; direction++) {
            bt_gemm_args matmul = bt_lstm_matmul(&s, backward, array, direction,
                                                 backward ? step + 1 : step - 1, state.matmul);
            BT_PASS_FAULT(bt_cuda_gemm(&matmul, &state.launch));
        }
        kernel<<<grid, STEP_THREADS, 0, stream_of(launch)>>>(args, state.matmul, state.carried,
                                                             step);
    }
    return launch_fault();
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_lstm(const bt_lstm_args *args, const bt_launch *launch)
{
    if (args->shape.width <= WIDEST_RESIDENT)
        return run_resident(*args, launch, [](auto t, auto width) {
            return &resident_kernel<decltype(t), decltype(width)::value>;
        });
    auto kernel = with_real(args->shape.type, [](auto t) { return &step_kernel<decltype(t)>; });
    return run_steps(*args, launch, kernel, false, args->y);
}

bt_fault bt_cuda_lstm_backward(const bt_lstm_backward_args *args, const bt_launch *launch)
{
    if (args->shape.width <= WIDEST_RESIDENT)
        return run_resident(*args, launch, [](auto t, auto width) {
            return &resident_backward_kernel<decltype(t), decltype(width)::value>;
        });
    auto kernel =
        with_real(args->shape.type, [](auto t) { return &step_backward_kernel<decltype(t)>; });
    return run_steps(*args, launch, kernel, true, args->d_inputs);
}
