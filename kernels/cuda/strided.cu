#include "kernels/cuda/vector.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = 256, PER_THREAD = 4;

/* Index is 32 bits wide where the count allows, since its divisions set the pace. */
template <typename Index>
BT_DEVICE void locate(const bt_map_args &args, Index rest, int64_t (&at)[BT_MAP_OPERANDS])
{
    for (int dim = args.rank - 1; dim >= 0; dim--) {
        Index outer = dim > 0 ? rest / (Index)args.sizes[dim] : 0;
        int64_t index = rest - outer * (Index)args.sizes[dim];
        rest = outer;
#pragma unroll
        for (int i = 0; i < BT_MAP_OPERANDS; i++)
            at[i] += index * args.operands[i].strides[dim];
    }
}

template <typename Index, bool INTEGERS>
__global__ void map_kernel(const __grid_constant__ bt_map_args args, int64_t count)
{
    using Number = std::conditional_t<INTEGERS, int64_t, float>;
    int64_t first = (int64_t)blockIdx.x * THREADS * PER_THREAD + threadIdx.x;
    Number x[PER_THREAD][BT_MAP_OPERANDS];
    await_inputs();
    /* Every load is under way before the first store, which may be to the same array. */
#pragma unroll
    for (int j = 0; j < PER_THREAD; j++) {
        int64_t at[BT_MAP_OPERANDS] = {}, index = first + j * THREADS;
        locate(args, (Index)index, at);
#pragma unroll
        for (int i = 0; i < BT_MAP_OPERANDS; i++) {
            const bt_strided &operand = args.operands[i];
            if (!operand.data || index >= count)
                x[j][i] = args.function == BT_FUNCTION_INDEX ? (Number)index : (Number)args.number;
            else if constexpr (INTEGERS)
                x[j][i] = bt_load_integer(operand.data, operand.type, at[i]);
            else
                x[j][i] = bt_load_real(operand.data, operand.type, at[i]);
        }
    }
#pragma unroll
    for (int j = 0; j < PER_THREAD; j++) {
        int64_t index = first + j * THREADS;
        if (index >= count)
            return;
        if constexpr (INTEGERS)
            bt_store_integer(args.y, args.y_type, index,
                             bt_apply_to_integers(args.function, x[j][0], x[j][1], x[j][2]));
        else
            bt_store_real(args.y, args.y_type, index,
                          bt_apply_to_reals(args.function, x[j][0], x[j][1], x[j][2]));
    }
}

/* A broadcast or transposition that keeps runs of whole vectors. `args` counts in those. */
__global__ void copy_vectors_kernel(const __grid_constant__ bt_map_args args, uint32_t count)
{
    const uint32_t index = blockIdx.x * THREADS + threadIdx.x;
    int64_t at[BT_MAP_OPERANDS] = {};
    locate(args, index, at);
    if (index < count)
        static_cast<uint4 *>(args.y)[index] =
            static_cast<const uint4 *>(args.operands[0].data)[at[0]];
}

/* Turns the sizes and strides into vectors, if the map is such a copy. */
bool as_vectors(bt_map_args &args)
{
    bt_strided &x = args.operands[0];
    const int last = args.rank - 1, items = x.type == bt_element_of_real(BT_REAL_F32) ? 4 : 8;
    int64_t sizes = args.sizes[last];
    for (int dim = 0; dim < last; dim++)
        sizes |= x.strides[dim];
    if (args.function != BT_FUNCTION_COPY || !x.data || x.type != args.y_type ||
        !bt_element_is_real(x.type) || x.strides[last] != 1 || sizes % items ||
        !aligned(x.data, args.y) || bt_map_count(&args) / items > INT32_MAX)
        return false;
    args.sizes[last] /= items;
    for (int dim = 0; dim < last; dim++)
        x.strides[dim] /= items;
    return true;
}

/* A block's x runs along the inner dim, its y along the length, and its z over the lines: each an
 * outer index and one of `parts` of the length. It reads the elements, or else earlier results. */
__global__ void reduce_kernel(const __grid_constant__ bt_reduce_args args,
                              const bt_partial_reduction *earlier, int64_t length, int64_t parts,
                              bt_partial_reduction *results)
{
    __shared__ bt_partial_reduction shared[THREADS];
    int64_t tiles = bt_ceil_div(args.inner, blockDim.x);
    int64_t inner = blockIdx.x % tiles * blockDim.x + threadIdx.x;
    int64_t line = blockIdx.x / tiles * blockDim.z + threadIdx.z, outer = line / parts;
    int64_t each = bt_ceil_div(length, parts), first = line % parts * each;
    bool active = inner < args.inner && outer < args.outer;

    bt_partial_reduction own = {0, -1};
    for (int64_t i = first + threadIdx.y; active && i < min(first + each, length); i += blockDim.y)
        own = bt_reduce_together(args.kind, own,
                                 earlier ? earlier[(outer * length + i) * args.inner + inner]
                                         : bt_reduce_element(&args, outer, i, inner));
    bt_partial_reduction *slot =
        &shared[(threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x];
    *slot = own;
    for (unsigned distance = blockDim.y / 2; distance > 0; distance /= 2) {
        __syncthreads();
        if (threadIdx.y < distance)
            *slot = bt_reduce_together(args.kind, *slot, slot[distance * blockDim.x]);
    }
    if (active && threadIdx.y == 0 && results)
        results[line * args.inner + inner] = *slot;
    else if (active && threadIdx.y == 0)
        bt_reduce_store(&args, line * args.inner + inner, *slot);
}

/* A thread sums N adjacent results over the whole length. */
template <typename T, int N>
__global__ void sum_vectors_kernel(bt_reduce_args args)
{
    const int64_t result = flat_index() * N, outer = result / args.inner;
    if (outer >= args.outer)
        return;
    const int64_t first = outer * args.length * args.inner + result % args.inner;
    double sums[N] = {};
#pragma unroll 8
    for (int64_t along = 0; along < args.length; along++) {
        const Floats<N> x = load<T, N>(args.x, first + along * args.inner);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            sums[i] += x[i];
    }
    Floats<N> y;
    BT_UNROLL
    for (int i = 0; i < N; i++)
        y[i] = (float)sums[i];
    store<float>(args.y, result, y);
}

/* Such as a broadcast's gradient. With fewer results, too few loads would be in flight. */
bool sums_vectors(const bt_reduce_args &args)
{
    constexpr int64_t LEAST_RESULTS = 1 << 17;
    return args.kind == BT_REDUCE_SUM && args.y_type == BT_ELEMENT_F32 &&
           (args.x_type == BT_ELEMENT_F32 || args.x_type == BT_ELEMENT_BF16) &&
           args.inner % WIDE<bf16> == 0 && args.outer * args.inner >= LEAST_RESULTS &&
           aligned(args.x, args.y);
}

template <typename T>
bt_fault sum_vectors(const bt_reduce_args &args, const bt_launch *launch)
{
    launch_flat(sum_vectors_kernel<T, WIDE<T>>, args.outer * args.inner / WIDE<T>, &args, launch);
    return launch_fault();
}

unsigned power_of_two_for(int64_t count, unsigned most)
{
    unsigned power = 1;
    while (power < count && power < most)
        power *= 2;
    return power;
}

void launch_reduce(const bt_reduce_args &args, const bt_partial_reduction *earlier, int64_t length,
                   int64_t parts, bt_partial_reduction *results, const bt_launch *launch)
{
    dim3 block(power_of_two_for(args.inner, WARP));
    block.y = power_of_two_for(bt_ceil_div(length, parts * PER_THREAD), THREADS / block.x);
    block.z = min(THREADS / (block.x * block.y), 64u);
    int64_t blocks = bt_ceil_div(args.inner, block.x) * bt_ceil_div(args.outer * parts, block.z);
    reduce_kernel<<<(unsigned)blocks, block, 0, stream_of(launch)>>>(args, earlier, length, parts,
                                                                     results);
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_map(const bt_map_args *args, const bt_launch *launch)
{
    if (bt_map_args vectors = *args; as_vectors(vectors)) {
        const int64_t count = bt_map_count(&vectors);
        copy_vectors_kernel<<<bt_ceil_div(count, THREADS), THREADS, 0, stream_of(launch)>>>(vectors,
                                                                                            count);
        return launch_fault();
    }
    int64_t count = bt_map_count(args);
    auto kernel = args->integers       ? map_kernel<uint64_t, true>
                  : count <= INT32_MAX ? map_kernel<uint32_t, false>
                                       : map_kernel<uint64_t, false>;
    unsigned blocks = (unsigned)bt_ceil_div(count, THREADS * PER_THREAD);
    launch_early(kernel, blocks, THREADS, 0, launch, *args, count);
    return launch_fault();
}

bt_fault bt_cuda_reduce(const bt_reduce_args *args, const bt_launch *launch)
{
    if (sums_vectors(*args))
        return args->x_type == BT_ELEMENT_F32 ? sum_vectors<float>(*args, launch)
                                              : sum_vectors<bf16>(*args, launch);
    int64_t parts = bt_reduce_parts(args);
    bt_partial_reduction *halfway =
        parts > 1 ? static_cast<bt_partial_reduction *>(launch->workspace) : nullptr;
    launch_reduce(*args, nullptr, args->length, parts, halfway, launch);
    if (halfway)
        launch_reduce(*args, halfway, parts, 1, nullptr, launch);
    return launch_fault();
}
