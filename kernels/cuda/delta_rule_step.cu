/* The delta rule in its recurrent form, for decoding. A warp keeps a few value columns of one state
 * in registers, and takes a run's tokens in turn. */
#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

constexpr int WARPS = 4, COLUMNS = 4;

/* Lane l has elements l, l + 32 and so on, of a key or of a state's column. */
template <typename T, int N>
BT_DEVICE Floats<N> load_spread(const void *array, int64_t at, int width)
{
    Floats<N> x;
    BT_UNROLL
    for (int i = 0, j = threadIdx.x; i < N; i++, j += WARP)
        x[i] = j < width ? load<T, 1>(array, at + j)[0] : 0;
    return x;
}

template <int N>
BT_DEVICE float dot(const Floats<N> &a, const Floats<N> &b)
{
    float sum = 0;
    BT_UNROLL
    for (int i = 0; i < N; i++)
        sum = fmaf(a[i], b[i], sum);
    return warp_sum(sum);
}

BT_DEVICE int64_t place(const bt_heads &heads, int64_t token, int head)
{
    return token * heads.token_stride + head * heads.head_stride;
}

/* The grid is [tokens, heads * group, columns]. Only a run's first token has work. */
template <typename T, int N>
__global__ void __launch_bounds__(WARPS *WARP)
    step_kernel(const __grid_constant__ bt_delta_rule_step_args step)
{
    const bt_delta_rule_args &args = step.tokens;
    const int width = args.width, value_width = args.value_width, line = blockIdx.y;
    const int head = line / int(args.group), first = (blockIdx.z * WARPS + threadIdx.y) * COLUMNS;
    const int columns = min(COLUMNS, value_width - first), slot = step.slots[blockIdx.x];
    int64_t token = blockIdx.x;
    if (columns <= 0 || bt_continues_run(step.slots, args.sequence, token))
        return;
    if (slot < 0) {
        if (threadIdx.x < columns)
            store<T, 1>(args.out, (token * gridDim.y + line) * value_width + first + threadIdx.x,
                        {0});
        return;
    }

    float *saved = step.states + ((int64_t{slot} * gridDim.y + line) * value_width + first) * width;
    Floats<N> state[COLUMNS];
    BT_UNROLL
    for (int c = 0; c < COLUMNS; c++)
        state[c] = load_spread<float, N>(saved, c * width, c < columns ? width : 0);
    do {
        const int64_t gate = token * gridDim.y + line;
        const int64_t value =
            place(args.v, token, head) + line % int(args.group) * value_width + first;
        const Floats<N> q = load_spread<T, N>(args.q.data, place(args.q, token, head), width);
        const Floats<N> k = load_spread<T, N>(args.k.data, place(args.k, token, head), width);
        const float v = threadIdx.x < columns ? load<T, 1>(args.v.data, value + threadIdx.x)[0] : 0;
        const float decay = expf(args.log_decay[gate]), beta = args.beta[gate];
        const bool begins = args.positions[token] == 0;
        const float q_factor = rsqrtf((dot(q, q) + BT_DELTA_RULE_EPSILON) * width);
        const float k_factor = rsqrtf(dot(k, k) + BT_DELTA_RULE_EPSILON);
        float out = 0;
        BT_UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            BT_UNROLL
            for (int i = 0; i < N; i++)
                state[c][i] = begins ? 0 : state[c][i] * decay;
            const float delta = beta * (__shfl_sync(ALL_LANES, v, c) - k_factor * dot(state[c], k));
            BT_UNROLL
            for (int i = 0; i < N; i++)
                state[c][i] = fmaf(k[i], k_factor * delta, state[c][i]);
            const float result = q_factor * dot(state[c], q);
            out = threadIdx.x == c ? result : out;
        }
        if (threadIdx.x < columns)
            store<T, 1>(args.out, gate * value_width + first + threadIdx.x, {out});
    } while (bt_continues_run(step.slots, args.sequence, ++token));
    BT_UNROLL
    for (int i = 0; i < COLUMNS * N; i++)
        if (const int j = i % N * WARP + threadIdx.x; i / N < columns && j < width)
            saved[i / N * width + j] = state[i / N][i % N];
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_delta_rule_step(const bt_delta_rule_step_args *args, const bt_launch *launch)
{
    const bt_delta_rule_args &tokens = args->tokens;
    BT_PASS_FAULT(bt_delta_rule_fault(&tokens));
    const dim3 grid(tokens.sequence, tokens.heads * tokens.group,
                    bt_ceil_div(tokens.value_width, WARPS * COLUMNS));
    with_real(tokens.type, [&](auto t) {
        using T = decltype(t);
        auto kernel =
            tokens.width <= 4 * WARP ? step_kernel<T, 4> : step_kernel<T, BT_MAX_HEAD_DIM / WARP>;
        kernel<<<grid, dim3(WARP, WARPS), 0, stream_of(launch)>>>(*args);
    });
    return launch_fault();
}
