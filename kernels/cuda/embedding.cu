/* Embedding look-ups. The backward pass sorts the rows by id, so that sums need no atomics. The
 * sorted rows are cut into equal pieces, so that a frequent id is shared among many blocks. */
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

template <typename T, int N>
__global__ void embedding_kernel(bt_embedding_args args)
{
    int64_t at = flat_index() * N, row = at / args.width;
    if (row >= args.count)
        return;
    int64_t found = bt_vocabulary_row(args.ids[row], args.first, args.entries);
    Floats<N> y = {};
    if (found < args.entries)
        y = load<T, N>(args.weight, at + (found - row) * args.width);
    if (args.addend)
        y += load<T, N>(args.addend, at);
    store<T>(args.y, at, y);
}

/* An id above the index of its row: no two are equal. */
using Key = uint64_t;

BT_DEVICE Key key_of(int64_t id, int64_t row)
{
    return Key(id) << 32 | row;
}

BT_DEVICE int64_t id_of(Key key)
{
    return key >> 32;
}

BT_DEVICE int count_below(const Key *sorted, int count, Key key)
{
    int low = 0;
    for (int step = 1 << (31 - __clz(count)); step > 0; step /= 2) {
        if (step <= count - low && sorted[low + step - 1] < key)
            low += step;
    }
    return low;
}

constexpr int RUN = 512, MERGE_DEPTH = 8;

/* A key's place in its run is the number of smaller ones. */
__global__ void sort_runs_kernel(bt_embedding_backward_args args, Key *runs)
{
    __shared__ Key keys[RUN];
    int first = blockIdx.x * RUN, row = first + threadIdx.x, place = first;
    bool inside = row < args.count;
    Key key = keys[threadIdx.x] =
        inside ? key_of(bt_vocabulary_row(args.ids[row], args.first, args.entries), row) : ~Key{0};
    __syncthreads();
    for (Key other : keys)
        place += other < key;
    if (inside)
        runs[place] = key;
}

/* Its final place is the number of smaller ones in all runs, which the block's warps share. */
__global__ void merge_runs_kernel(const Key *runs, int count, Key *sorted)
{
    __shared__ int shares[MERGE_DEPTH][WARP];
    int index = blockIdx.x * WARP + threadIdx.x, place = 0;
    Key key = runs[min(index, count - 1)];
    for (int first = threadIdx.y * RUN; first < count; first += MERGE_DEPTH * RUN)
        place += count_below(runs + first, min(RUN, count - first), key);
    shares[threadIdx.y][threadIdx.x] = place;
    __syncthreads();
    if (threadIdx.y > 0 || index >= count)
        return;
    for (int warp = 1; warp < MERGE_DEPTH; warp++)
        place += shares[warp][threadIdx.x];
    sorted[place] = key;
}

constexpr int PIECE = BT_EMBEDDING_PIECE;

/* Whether a piece starts with the id that ended the one before. */
BT_DEVICE bool continues(const Key *sorted, int piece)
{
    return piece > 0 && id_of(sorted[piece * PIECE - 1]) == id_of(sorted[piece * PIECE]);
}

template <int N>
BT_DEVICE void add_to_weight(const bt_embedding_backward_args &args, int64_t id, int64_t column,
                             Floats<N> total)
{
    if (id == args.entries)
        return;
    total += load<float, N>(args.d_weight, id * args.width + column);
    store<float>(args.d_weight, id * args.width + column, total);
}

/* The piece where an id starts adds to the embedding matrix. Later ones leave their share in
 * `carries`. */
template <typename T, int N>
__global__ void add_pieces_kernel(bt_embedding_backward_args args, const Key *sorted,
                                  float *carries)
{
    int64_t column = (int64_t{blockIdx.y} * blockDim.x + threadIdx.x) * N;
    if (column >= args.width)
        return;
    int first = blockIdx.x * PIECE, end = bt_least(first + PIECE, args.count);
    bool carried = continues(sorted, blockIdx.x);
    Floats<N> total = {};
    for (int i = first; i < end; i++) {
        Key key = sorted[i];
        total += load<T, N>(args.dy, uint32_t(key) * args.width + column);
        if (i + 1 < end && id_of(sorted[i + 1]) == id_of(key))
            continue;
        if (carried)
            store<float>(carries, blockIdx.x * args.width + column, total);
        else
            add_to_weight(args, id_of(key), column, total);
        carried = false;
        total = {};
    }
}

/* The first piece that carries an id adds up all that do. */
template <int N>
__global__ void add_carries_kernel(bt_embedding_backward_args args, const Key *sorted,
                                   const float *carries)
{
    int64_t column = (int64_t{blockIdx.y} * blockDim.x + threadIdx.x) * N;
    int first = blockIdx.x;
    int64_t id = id_of(sorted[first * PIECE]);
    if (column >= args.width || !continues(sorted, first) ||
        (first > 1 && id_of(sorted[(first - 1) * PIECE - 1]) == id))
        return;
    int end = bt_ceil_div(count_below(sorted, args.count, key_of(id + 1, 0)), PIECE);
    Floats<N> total = {};
#pragma unroll 8
    for (int piece = first; piece < end; piece++)
        total += load<float, N>(carries, piece * args.width + column);
    add_to_weight(args, id, column, total);
}

bt_fault start_weight(const bt_embedding_backward_args *args, cudaStream_t stream)
{
    size_t bytes = args->entries * args->width * sizeof(float);
    if (args->addend == args->d_weight)
        return nullptr;
    if (!args->addend)
        return fault_of(cudaMemsetAsync(args->d_weight, 0, bytes, stream));
    return fault_of(
        cudaMemcpyAsync(args->d_weight, args->addend, bytes, cudaMemcpyDeviceToDevice, stream));
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_embedding(const bt_embedding_args *args, const bt_launch *launch)
{
    bool wide = aligned(args->weight, args->addend, args->y);
    return with_vector(args->type, args->width, wide, [&](auto t, auto n) {
        launch_flat(embedding_kernel<decltype(t), n>, args->count * args->width / n, args, launch);
    });
}

bt_fault bt_cuda_embedding_backward(const bt_embedding_backward_args *args, const bt_launch *launch)
{
    if (args->count > 1 << 30)
        return "an embedding takes at most 2^30 ids at once: use a smaller micro-batch";
    cudaStream_t stream = stream_of(launch);
    int count = args->count;
    Key *runs = static_cast<Key *>(launch->workspace), *sorted = runs + count;
    float *carries = reinterpret_cast<float *>(sorted + count);
    BT_PASS_FAULT(start_weight(args, stream));
    sort_runs_kernel<<<bt_ceil_div(count, RUN), RUN, 0, stream>>>(*args, runs);
    merge_runs_kernel<<<bt_ceil_div(count, WARP), dim3(WARP, MERGE_DEPTH), 0, stream>>>(runs, count,
                                                                                        sorted);
    return with_real(args->type, [&](auto t) {
        return with_width<WIDE<float>>(args->width, aligned(args->dy, args->d_weight), [&](auto n) {
            int threads = team_threads(args->width / n, 256);
            dim3 grid(bt_ceil_div(count, PIECE), bt_ceil_div(args->width / n, threads));
            add_pieces_kernel<decltype(t), n><<<grid, threads, 0, stream>>>(*args, sorted, carries);
            add_carries_kernel<n><<<grid, threads, 0, stream>>>(*args, sorted, carries);
        });
    });
}
