/* The packing of tokens for other ranks' experts. The sort has a block for each piece of the tokens
 * and each destination: one pass tallies, and the next numbers the rows. */
#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = BT_DISPATCH_PIECE;

BT_DEVICE bool is_for_block(const bt_plan_dispatch_args &args, int64_t token, int choice)
{
    return bt_choice_destination(&args.group, args.choices + token * args.top_k, choice) ==
           int(blockIdx.y);
}

/* The rows of this thread's token that go to this block's rank. */
BT_DEVICE int rows_for_block(const bt_plan_dispatch_args &args, int64_t token)
{
    int rows = 0;
    for (int choice = 0; token < args.tokens && choice < args.top_k; choice++)
        rows += is_for_block(args, token, choice);
    return rows;
}

BT_DEVICE int sum_in_warp(const int32_t *numbers, int count)
{
    int sum = 0;
    for (int i = threadIdx.x % WARP; i < count; i += WARP)
        sum += numbers[i];
    return __reduce_add_sync(ALL_LANES, sum);
}

/* The exclusive prefix sum over the block's threads, all of which must call it. */
BT_DEVICE int sum_before_thread(int own)
{
    __shared__ int32_t of_warps[THREADS / WARP];
    const int lane = threadIdx.x % WARP;
    int sum = own;
    for (int distance = 1; distance < WARP; distance *= 2) {
        const int earlier = __shfl_up_sync(ALL_LANES, sum, distance);
        sum += lane >= distance ? earlier : 0;
    }
    if (lane == WARP - 1)
        of_warps[threadIdx.x / WARP] = sum;
    __syncthreads();
    return sum - own + sum_in_warp(of_warps, threadIdx.x / WARP);
}

__global__ void tally_kernel(bt_plan_dispatch_args args, int32_t *tallies)
{
    const int64_t token = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    for (int choice = 0; blockIdx.y == 0 && token < args.tokens && choice < args.top_k; choice++)
        args.places[token * args.top_k + choice] = BT_NOT_SENT;
    const int rows = rows_for_block(args, token), before = sum_before_thread(rows);
    if (threadIdx.x == THREADS - 1)
        tallies[blockIdx.y * gridDim.x + blockIdx.x] = before + rows;
}

__global__ void place_kernel(bt_plan_dispatch_args args, const int32_t *tallies)
{
    if (blockIdx.x == 0 && threadIdx.x < WARP) {
        const int count = sum_in_warp(tallies + blockIdx.y * gridDim.x, gridDim.x);
        if (threadIdx.x == 0)
            args.counts[blockIdx.y] = count;
    }
    /* Most of the room for the worst routing is empty. */
    const int block = blockIdx.y * gridDim.x + blockIdx.x;
    if (tallies[block] == 0)
        return;
    const int64_t token = int64_t{blockIdx.x} * THREADS + threadIdx.x;
    const int rows = rows_for_block(args, token);
    const int first = sum_before_thread(rows) + sum_in_warp(tallies, block);
    for (int choice = 0, placed = 0; placed < rows; choice++)
        if (is_for_block(args, token, choice))
            args.places[token * args.top_k + choice] = first + placed++;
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
