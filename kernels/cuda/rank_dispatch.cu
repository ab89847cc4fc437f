/* The packing of tokens for other ranks' experts. The sort has a block for each piece of the tokens
 * and each destination: one pass tallies, and the next numbers the rows. */
#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = BT_DISPATCH_PIECE;

/* The choice that takes this thread's token to this block's rank, or BT_NOT_SENT. */
BT_DEVICE int choice_for_block(const bt_plan_dispatch_args &args, int64_t token)
{
    for (int choice = 0; token < args.tokens && choice < args.top_k; choice++)
        if (bt_choice_destination(&args.group, args.choices + token * args.top_k, choice) ==
            int(blockIdx.y))
            return choice;
    return BT_NOT_SENT;
}

__global__ void tally_kernel(bt_plan_dispatch_args args, int32_t *tallies)
{
    const int64_t token = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    for (int choice = 0; blockIdx.y == 0 && token < args.tokens && choice < args.top_k; choice++)
        args.places[token * args.top_k + choice] = BT_NOT_SENT;
    const int count = __syncthreads_count(choice_for_block(args, token) != BT_NOT_SENT);
    if (threadIdx.x == 0)
        tallies[blockIdx.y * gridDim.x + blockIdx.x] = count;
}

BT_DEVICE int sum_in_warp(const int32_t *numbers, int count)
{
    int sum = 0;
    for (int i = threadIdx.x % WARP; i < count; i += WARP)
        sum += numbers[i];
    return __reduce_add_sync(ALL_LANES, sum);
}

__global__ void place_kernel(bt_plan_dispatch_args args, const int32_t *tallies)
{
    __shared__ int32_t of_warps[THREADS / WARP];
    const int64_t token = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    const int choice = choice_for_block(args, token), lane = threadIdx.x % WARP;
    const unsigned senders = __ballot_sync(ALL_LANES, choice != BT_NOT_SENT);
    if (lane == 0)
        of_warps[threadIdx.x / WARP] = __popc(senders);
    __syncthreads();
    const int before = sum_in_warp(tallies, blockIdx.y * gridDim.x + blockIdx.x) +
                       sum_in_warp(of_warps, threadIdx.x / WARP);
    if (choice != BT_NOT_SENT)
        args.places[token * args.top_k + choice] = before + __popc(senders & ((1u << lane) - 1));
    if (blockIdx.x == 0 && threadIdx.x < WARP) {
        const int count = sum_in_warp(tallies + blockIdx.y * gridDim.x, gridDim.x);
        if (lane == 0)
            args.counts[blockIdx.y] = count;
    }
}

template <typename Word>
__global__ void scatter_kernel(bt_scatter_rows_args args)
{
    const int64_t words = args.row_bytes / sizeof(Word), token = flat_index() / words;
    if (token >= args.tokens)
        return;
    const Word word = static_cast<const Word *>(args.x)[flat_index()];
    for (int choice = 0; choice < args.top_k; choice++)
        if (const int32_t place = args.places[token * args.top_k + choice]; place != BT_NOT_SENT)
            static_cast<Word *>(args.rows)[place * words + flat_index() - token * words] = word;
}

template <typename T, int N>
__global__ void combine_kernel(bt_combine_rows_args args)
{
    const int64_t at = flat_index() * N, token = at / args.width;
    if (token >= args.tokens)
        return;
    Floats<N> sum{};
#pragma unroll 4
    for (int choice = 0; choice < args.top_k; choice++)
        if (const int32_t place = args.places[token * args.top_k + choice]; place != BT_NOT_SENT)
            sum += load<T, N>(args.rows, (place - token) * args.width + at);
    sum += load_addend<T, N>(args.addend, at);
    store<T>(args.y, at, sum);
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_plan_dispatch(const bt_plan_dispatch_args *args, const bt_launch *launch)
{
    const dim3 grid(bt_ceil_div(args->tokens, THREADS), bt_hop_ranks(&args->group));
    int32_t *tallies = static_cast<int32_t *>(launch->workspace);
    tally_kernel<<<grid, THREADS, 0, stream_of(launch)>>>(*args, tallies);
    place_kernel<<<grid, THREADS, 0, stream_of(launch)>>>(*args, tallies);
    return launch_fault();
}

bt_fault bt_cuda_scatter_rows(const bt_scatter_rows_args *args, const bt_launch *launch)
{
    const int64_t bytes = args->tokens * args->row_bytes;
    if (aligned(args->x, args->rows) && args->row_bytes % sizeof(uint4) == 0)
        launch_flat(scatter_kernel<uint4>, bytes / sizeof(uint4), args, launch);
    else
        launch_flat(scatter_kernel<uint16_t>, bytes / sizeof(uint16_t), args, launch);
    return launch_fault();
}

bt_fault bt_cuda_combine_rows(const bt_combine_rows_args *args, const bt_launch *launch)
{
    return with_vector(args->type, args->width, aligned(args->rows, args->addend, args->y),
                       [&](auto t, auto n) {
                           launch_flat(combine_kernel<decltype(t), n>,
                                       args->tokens * args->width / n, args, launch);
                       });
}
