/* RoPE without a norm. */
#include "kernels/cuda/rope.cuh"

namespace bt
{
namespace
{

/* In place, the elements that are not rotary need no thread. */
__host__ BT_DEVICE int pairs_of_head(const bt_rope_args &args)
{
    return (args.x == args.y ? args.rotary_width : args.width) / 2;
}

/* A thread rotates N pairs in every member of one head, so the sines are computed once for all. */
template <typename T, int N, bool INTERLEAVED>
__global__ void rope_kernel(const __grid_constant__ bt_rope_args args)
{
    await_inputs_in_chain();
    const int half = pairs_of_head(args), first = flat_index() * N % half;
    const int64_t head = flat_index() * N / half;
    if (head >= args.tokens * args.heads)
        return;
    const int rotated = 2 * first < args.rotary_width ? args.rotated : 0;
    const int2 columns = rope_columns<N>(args, first);
    const float position = args.positions[head / args.heads];
    Floats<N> sine = {}, cosine = {};
    BT_UNROLL
    for (int i = 0; i < N && rotated; i++) {
        sine_and_cosine<T>(position * args.frequencies[first + i], &sine[i], &cosine[i]);
        sine[i] *= args.inverse ? -args.magnitude : args.magnitude;
        cosine[i] *= args.magnitude;
    }

    const int members = args.x == args.y ? rotated : args.members;
    for (int member = blockIdx.y; member < members; member += gridDim.y) {
        const int64_t at = (head * args.members + member) * args.width;
        Floats<N> x[2] = {load<T, N>(args.x, at + columns.x), load<T, N>(args.x, at + columns.y)};
        if (member < rotated) {
            BT_UNROLL
            for (int i = 0; i < N; i++) {
                float &low = INTERLEAVED ? x[2 * i / N][2 * i % N] : x[0][i];
                float &high = INTERLEAVED ? x[(2 * i + 1) / N][(2 * i + 1) % N] : x[1][i];
                const float rotated_low = low * cosine[i] - high * sine[i];
                high = high * cosine[i] + low * sine[i];
                low = rotated_low;
            }
        }
        store<T>(args.y, at + columns.x, x[0]);
        store<T>(args.y, at + columns.y, x[1]);
    }
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_rope(const bt_rope_args *given, const bt_launch *launch)
{
    bt_rope_args args = *given;
    BT_PASS_FAULT(bt_rope_resolve(&args));
    const int64_t pairs = args.tokens * args.heads * pairs_of_head(args);
    /* A few tokens take as long as one thread does, so each pair of each member gets its own. */
    const bool few = pairs <= FLAT_THREADS * launch->workers;
    const bool wide = !few && aligned(args.x, args.y);
    return with_vector(args.type, rope_sizes(args), wide, [&](auto t, auto n) {
        using T = decltype(t);
        const dim3 grid(bt_ceil_div(pairs / n, FLAT_THREADS), few ? args.members : 1);
        launch_early(args.interleaved ? rope_kernel<T, n, true> : rope_kernel<T, n, false>, grid,
                     FLAT_THREADS, 0, launch, args);
    });
}
