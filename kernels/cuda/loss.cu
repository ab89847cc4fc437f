/* Softmax cross-entropy. A block takes a row. An online softmax finds its sum while the row streams
 * into shared memory, and writes the gradient from there. What does not fit is read again from the
 * cache. */
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

constexpr int MAX_THREADS = 1024;
constexpr int BATCH = 4;         /* vectors that a thread loads at once */
constexpr float LOWEST = -1e30f; /* a finite maximum for threads that see no class */

template <typename T>
BT_DEVICE float exp_below(float x, float maximum)
{
    if constexpr (std::is_same_v<T, float>)
        return expf(x - maximum);
    else
        return fast_exp2(fmaf(x, LOG2_E, -maximum * LOG2_E));
}

template <typename T, int N>
struct Row {
    T *logits;
    int classes, vectors;
    Packed<T, N> *kept; /* each entry is written and read by one thread */
    int kept_vectors;

    /* The padding after the last class counts as minus infinity. */
    BT_DEVICE Floats<N> masked(const Packed<T, N> &packed, int vector) const
    {
        Floats<N> x = packed.unpack();
        if (vector >= vectors - 1) {
            BT_UNROLL
            for (int i = 0; i < N; i++)
                x[i] = vector * N + i < classes ? x[i] : -INFINITY;
        }
        return x;
    }

    /* This thread's largest logit, and its sum of exponentials below that. */
    BT_DEVICE void scan(float &maximum, float &total) const
    {
        for (int first = threadIdx.x; first < vectors; first += BATCH * blockDim.x) {
            Packed<T, N> batch[BATCH];
            BT_UNROLL
            for (int b = 0; b < BATCH; b++)
                batch[b] = load_packed<T, N>(logits, min(first + b * blockDim.x, vectors - 1) * N);
            BT_UNROLL
            for (int b = 0; b < BATCH; b++) {
                int vector = first + b * blockDim.x;
                if (vector < kept_vectors)
                    kept[vector] = batch[b];
                if (vector < vectors)
                    absorb(masked(batch[b], vector), maximum, total);
            }
        }
    }

    BT_DEVICE static void absorb(const Floats<N> &x, float &maximum, float &total)
    {
        float highest = maximum, share = 0.0f;
        BT_UNROLL
        for (int i = 0; i < N; i++)
            highest = fmaxf(highest, x[i]);
        BT_UNROLL
        for (int i = 0; i < N; i++)
            share += exp_below<T>(x[i], highest);
        total = fmaf(total, rescaling(maximum, highest), share);
        maximum = highest;
    }

    /* Exactly 1 while the maximum stays. */
    BT_DEVICE static float rescaling(float old_maximum, float maximum)
    {
        return exp_below<T>(old_maximum - maximum, 0.0f);
    }

    BT_DEVICE void write_gradient(int target, float maximum, float total, float scale) const
    {
        float factor = scale / total;
#pragma unroll 2
        for (int vector = threadIdx.x; vector < vectors; vector += blockDim.x) {
            Floats<N> x =
                vector < kept_vectors ? kept[vector].unpack() : load<T, N>(logits, vector * N);
            BT_UNROLL
            for (int i = 0; i < N; i++)
                x[i] = exp_below<T>(x[i], maximum) * factor;
            if (vector == target / N) {
                BT_UNROLL
                for (int i = 0; i < N; i++)
                    x[i] -= i == target % N ? scale : 0.0f;
            }
            store<T>(logits, vector * N, x);
        }
    }

    BT_DEVICE void clear() const
    {
        for (int vector = threadIdx.x; vector < vectors; vector += blockDim.x)
            store<T>(logits, vector * N, Floats<N>{});
    }
};

template <typename T, int N>
__global__ __launch_bounds__(MAX_THREADS) void cross_entropy_kernel(bt_cross_entropy_args args,
                                                                    int kept_vectors)
{
    extern __shared__ uint4 kept[];
    __shared__ TeamSlots<1> slots[2];
    const Row<T, N> row = {static_cast<T *>(args.logits) + blockIdx.x * args.stride,
                           int(args.classes), int(bt_ceil_div(args.classes, N)),
                           reinterpret_cast<Packed<T, N> *>(kept), kept_vectors};
    int target = bt_class_or_none(args.targets[blockIdx.x], args.classes);
    if (target < 0) {
        if (threadIdx.x == 0)
            args.losses[blockIdx.x] = 0.0f;
        if (args.gradient)
            row.clear();
        return;
    }

    float chosen = row.logits[target], scale = args.gradient ? *args.scale : 0.0f;
    float own_maximum = LOWEST, total = 0.0f;
    row.scan(own_maximum, total);
    float maximum = team_max(own_maximum, slots[0]);
    total = team_sum(total * row.rescaling(own_maximum, maximum), slots[1]);
    if (threadIdx.x == 0)
        args.losses[blockIdx.x] = logf(total) + (maximum - chosen);
    if (args.gradient)
        row.write_gradient(target, maximum, total, scale);
}

bt_fault shared_bytes_limit(int *bytes)
{
    int device;
    BT_PASS_FAULT(fault_of(cudaGetDevice(&device)));
    return fault_of(cudaDeviceGetAttribute(bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_cross_entropy(const bt_cross_entropy_args *args, const bt_launch *launch)
{
    if (args->classes > 1 << 30)
        return "cross-entropy takes at most 2^30 classes";
    int room;
    BT_PASS_FAULT(shared_bytes_limit(&room));
    room -= 2 * sizeof(TeamSlots<1>);
    return with_vector(args->type, args->stride, aligned(args->logits), [&](auto t, auto n) {
        using T = decltype(t);
        int64_t vectors = bt_ceil_div(args->classes, n), vector_bytes = n * sizeof(T);
        int kept = args->gradient ? bt_least(vectors, room / vector_bytes) : 0;
        /* Where two rows fit a multiprocessor, one is read while the other is written. */
        int most = vectors * vector_bytes > 110 << 10 ? MAX_THREADS : MAX_THREADS / 2;
        int threads = team_threads(bt_ceil_div(vectors, BATCH), most);
        if (!allow_shared_bytes(cross_entropy_kernel<T, n>, room))
            cross_entropy_kernel<T, n>
                <<<args->rows, threads, kept * vector_bytes, stream_of(launch)>>>(*args, kept);
    });
}
