/* Like NCCL's kernels, it has large blocks in clusters of two, one to an SM, and no persistent GEMM
 * fits beside one. */
#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = 640, UNROLL = 8, PIECE = THREADS * UNROLL;
constexpr size_t HOPPER_SHARED_BYTES = 120 << 10, OTHER_SHARED_BYTES = 96 << 10;

BT_DEVICE uint64_t now()
{
    uint64_t nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

BT_DEVICE void sleep_until(uint64_t nanoseconds)
{
    while (now() < nanoseconds)
        __nanosleep(500);
}

/* A piece of `count` words, where each side wraps round at its own length. */
template <typename Word>
BT_DEVICE void copy_piece(const Word *from, int64_t from_words, Word *to, int64_t to_words,
                          int64_t first, int64_t count)
{
    Word words[UNROLL];
    const int64_t source = first % from_words, target = first % to_words;
    BT_UNROLL
    for (int i = 0; i < UNROLL; i++) {
        const int64_t at = source + i * THREADS + threadIdx.x;
        words[i] = from[at < from_words ? at : at % from_words];
    }
    BT_UNROLL
    for (int i = 0; i < UNROLL; i++) {
        const int64_t offset = i * THREADS + threadIdx.x, at = target + offset;
        if (first + offset < count)
            to[at < to_words ? at : at - to_words] = words[i];
    }
}

template <typename Word>
__global__ void __launch_bounds__(THREADS) stand_in_kernel(bt_stand_in_args args)
{
    const uint64_t start = now();
    const int64_t filled = args.to_bytes / sizeof(Word), extra = args.extra_bytes / sizeof(Word),
                  half = args.spare_bytes / sizeof(Word) / 2;
    const int64_t fills = bt_ceil_div(filled, PIECE), pieces = fills + bt_ceil_div(extra, PIECE);
    const float pace = pieces ? 1e9f * float(args.seconds) / pieces : 0;
    Word *spare = static_cast<Word *>(args.spare);
    for (int64_t piece = blockIdx.x; piece < pieces; piece += gridDim.x) {
        sleep_until(start + uint64_t(pace * (piece - blockIdx.x)));
        if (piece < fills)
            copy_piece(static_cast<const Word *>(args.from), args.from_bytes / sizeof(Word),
                       static_cast<Word *>(args.to), filled, piece * PIECE, filled);
        else
            copy_piece(spare, half, spare + half, half, (piece - fills) * PIECE, extra);
    }
    sleep_until(start + uint64_t(1e9 * args.seconds));
    __syncthreads();
    if (args.nanoseconds && blockIdx.x == 0 && threadIdx.x == 0)
        *args.nanoseconds += now() - start;
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_stand_in(const bt_stand_in_args *args, const bt_launch *launch)
{
    const bool is_wide =
        aligned(args->from, args->to) && (args->from_bytes | args->to_bytes) % sizeof(uint4) == 0;
    const auto kernel = is_wide ? stand_in_kernel<uint4> : stand_in_kernel<uint16_t>;
    const bool is_hopper = runs_hopper_code(launch);
    const size_t shared_bytes = is_hopper ? HOPPER_SHARED_BYTES : OTHER_SHARED_BYTES;
    BT_PASS_FAULT(allow_shared_bytes(kernel, shared_bytes));
    cudaLaunchAttribute cluster = {};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {2, 1, 1};
    const cudaLaunchConfig_t config = {dim3(launch->workers), dim3(THREADS), shared_bytes,
                                       stream_of(launch),     &cluster,      is_hopper};
    return fault_of(cudaLaunchKernelEx(&config, kernel, *args));
}
