/* PagedAttention for decoding. A block serves up to four queries of one KV head, so that
 * they share its reads. With few tokens, several blocks split the keys (flash-decoding). */
#include <cfloat>

#include "kernels/cuda/arrival.cuh"
#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/vector.cuh"
#include "kernels/workspace.h"

namespace bt
{
namespace
{

constexpr int THREADS = 128, WARPS = THREADS / WARP;
constexpr int SLICE = 8;   /* the elements of a head that one lane has */
constexpr int QUERIES = 4; /* of a block */
constexpr int AHEAD = 4;   /* entries that a team of lanes loads at once */
constexpr int LEAST_SHARE = 64, MOST_SPLITS = 32;

/* A softmax over some of the entries, not yet divided by its sum. */
struct Share {
    float maximum, sum, mixed[BT_MAX_HEAD_DIM];
};

struct Problem : bt_paged_attention_args {
    bool wide;      /* slices may be read as vectors */
    bool prefilled; /* the tensor cores have served the chunks */
    Share (*shares)[QUERIES];
    uint32_t *arrivals;
};

template <typename T>
BT_DEVICE const T *head_at(const bt_heads &heads, int64_t token, int head)
{
    return static_cast<const T *>(heads.data) + token * heads.token_stride +
           head * heads.head_stride;
}

template <typename T>
__global__ void append_kernel(const __grid_constant__ bt_paged_attention_args args)
{
    await_inputs_in_chain();
    const int token = blockIdx.x, head = blockIdx.y, start = args.starts[token];
    if (start < 0)
        return;
    T *entry = static_cast<T *>(args.cache) +
               bt_paged_entry(&args, args.pages + start, head, args.positions[token]);
    for (int i = threadIdx.x; i < args.width; i += blockDim.x) {
        const bool in_value = i < args.value_width;
        const T key = head_at<T>(args.k, token, head)[i];
        const T value = in_value ? head_at<T>(args.v, token, head)[i] : key;
        entry[i] = key;
        if (in_value)
            entry[args.width + i] = value;
    }
    const int size = args.width + args.value_width;
    const int cleared = size * bt_entries_to_clear(&args, token);
    for (int i = threadIdx.x; i < cleared; i += blockDim.x)
        entry[size + i] = 0.0f;
}

/* Zeros from the head's width on. */
template <typename T>
BT_DEVICE Packed<T, SLICE> load_slice(const Problem &p, const T *row, int first, int width)
{
    if (p.wide)
        return first < width ? load_packed<T, SLICE>(row, first) : Packed<T, SLICE>{};
    Floats<SLICE> x;
    BT_UNROLL
    for (int i = 0; i < SLICE; i++)
        x[i] = first + i < width ? float(row[first + i]) : 0.0f;
    return pack<T>(x);
}

/* One query's online softmax in base 2, as a lane sees it. */
struct Running {
    float maximum = -FLT_MAX, sum = 0;
    Floats<SLICE> mixed = {};

    BT_DEVICE void raise_to(float larger)
    {
        const float shrink = fast_exp2(maximum - larger);
        maximum = larger;
        sum *= shrink;
        BT_UNROLL
        for (int i = 0; i < SLICE; i++)
            mixed[i] *= shrink;
    }

    /* `cap` is in base 2, as the scores are. */
    template <int LANES, bool CAPPED, typename T>
    BT_DEVICE void take(const Floats<SLICE> &query, const Packed<T, SLICE> (&keys)[AHEAD],
                        const Packed<T, SLICE> (&values)[AHEAD], int count, float cap)
    {
        float scores[AHEAD], larger = maximum;
        BT_UNROLL
        for (int j = 0; j < AHEAD; j++) {
            const Floats<SLICE> key = keys[j].unpack();
            float score = 0;
            BT_UNROLL
            for (int i = 0; i < SLICE; i++)
                score += query[i] * key[i];
            score = warp_sum<LANES>(score);
            if constexpr (CAPPED)
                score = cap * tanhf(__fdividef(score, cap));
            scores[j] = j < count ? score : -INFINITY;
            larger = fmaxf(larger, scores[j]);
        }
        raise_to(larger);
        BT_UNROLL
        for (int j = 0; j < AHEAD; j++) {
            const Floats<SLICE> value = values[j].unpack();
            const float weight = fast_exp2(scores[j] - maximum);
            sum += weight;
            BT_UNROLL
            for (int i = 0; i < SLICE; i++)
                mixed[i] += weight * value[i];
        }
    }

    template <int LANES>
    BT_DEVICE void join_teams_of_warp()
    {
        raise_to(warp_max(maximum));
        BT_UNROLL
        for (int distance = LANES; distance < WARP; distance *= 2) {
            sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            BT_UNROLL
            for (int i = 0; i < SLICE; i++)
                mixed[i] += __shfl_xor_sync(ALL_LANES, mixed[i], distance);
        }
    }
};

struct Joined {
    float maximum = -FLT_MAX, sum = 0, mixed = 0;
};

template <typename Read>
BT_DEVICE Joined join(const Share (*shares)[QUERIES], int count, int query, int column, Read read)
{
    Joined all;
#pragma unroll 4
    for (int i = 0; i < count; i++) {
        const Share &share = shares[i][query];
        const float maximum = read(&share.maximum), larger = fmaxf(all.maximum, maximum);
        const float shrink = fast_exp2(all.maximum - larger), weight = fast_exp2(maximum - larger);
        all = {larger, all.sum * shrink + read(&share.sum) * weight,
               all.mixed * shrink + read(&share.mixed[column]) * weight};
    }
    return all;
}

/* `query` counts [heads, group]. A sink far above the scores makes the sum infinite, and the
 * result the zero that it should be. */
BT_DEVICE float finished(const Problem &p, const Joined &all, int query)
{
    return all.mixed /
           (p.sinks ? all.sum + fast_exp2(p.sinks[query] * LOG2_E - all.maximum) : all.sum);
}

/* A team of LANES lanes reads an entry. The grid is [tokens, heads * sets of queries, splits]. */
template <typename T, int LANES, bool CAPPED>
__global__ __launch_bounds__(THREADS, 3) void attend_kernel(const __grid_constant__ Problem p)
{
    __shared__ Share of_warps[WARPS][QUERIES];
    await_inputs_in_chain();
    const int token = blockIdx.x, head = blockIdx.y % p.heads;
    const int key_width = p.width, width = p.value_width;
    const int member = blockIdx.y / p.heads * QUERIES,
              members = min(QUERIES, int(p.group) - member);
    const int start = p.starts[token], length = start < 0 ? 0 : p.positions[token] + 1;
    const int begin = bt_window_start(p.window, length), seen = length - begin;
    const int share = max((seen + gridDim.z - 1) / gridDim.z, LEAST_SHARE);
    const int splits = max((seen + share - 1) / share, 1), split = blockIdx.z;
    if (split >= splits ||
        (p.prefilled && (bt_continues_chunk(&p, token) || bt_continues_chunk(&p, token + 1))))
        return;

    const int column = threadIdx.x % LANES * SLICE, end = min(length, begin + (split + 1) * share);
    Floats<SLICE> queries[QUERIES];
    Running running[QUERIES];
    BT_UNROLL
    for (int q = 0; q < QUERIES; q++) {
        const T *query = head_at<T>(p.q, token, head) + (member + min(q, members - 1)) * key_width;
        queries[q] = load_slice(p, query, column, key_width).unpack();
        BT_UNROLL
        for (int i = 0; i < SLICE; i++)
            queries[q][i] *= p.scale * LOG2_E;
    }
    for (int first = begin + split * share; first < end; first += THREADS / LANES * AHEAD) {
        const int own = first + threadIdx.x / LANES * AHEAD;
        Packed<T, SLICE> keys[AHEAD], values[AHEAD];
        BT_UNROLL
        for (int j = 0; j < AHEAD; j++) {
            const T *entry = static_cast<const T *>(p.cache) +
                             bt_paged_entry(&p, p.pages + start, head, min(own + j, end - 1));
            keys[j] = load_slice(p, entry, column, key_width);
            values[j] = load_slice(p, entry + key_width, column, width);
        }
        BT_UNROLL
        for (int q = 0; q < QUERIES; q++)
            running[q].template take<LANES, CAPPED>(queries[q], keys, values, end - own,
                                                    p.soft_cap * LOG2_E);
    }
    BT_UNROLL
    for (int q = 0; q < QUERIES; q++) {
        running[q].template join_teams_of_warp<LANES>();
        Share &own = of_warps[threadIdx.x / WARP][q];
        if (threadIdx.x % WARP == 0)
            own.maximum = running[q].maximum, own.sum = running[q].sum;
        BT_UNROLL
        for (int i = 0; i < SLICE && threadIdx.x % WARP < LANES; i++)
            own.mixed[column + i] = running[q].mixed[i];
    }
    __syncthreads();

    const int line = blockIdx.x * gridDim.y + blockIdx.y;
    Share(*of_blocks)[QUERIES] = p.shares + line * gridDim.z;
    const int query = head * p.group + member;
    T *out = static_cast<T *>(p.out) + ((token * p.heads + head) * p.group + member) * width;
    for (int i = threadIdx.x; i < members * width; i += THREADS) {
        const Joined all = join(of_warps, WARPS, i / width, i % width, [](auto x) { return *x; });
        if (splits == 1) {
            out[i] = length > 0 ? finished(p, all, query + i / width) : 0.0f;
            continue;
        }
        Share &own = of_blocks[split][i / width];
        own.mixed[i % width] = all.mixed;
        if (i % width == 0)
            own.maximum = all.maximum, own.sum = all.sum;
    }
    if (splits == 1 || !arrives_last(&p.arrivals[line], splits))
        return;
    for (int i = threadIdx.x; i < members * width; i += THREADS) {
        const Joined all =
            join(of_blocks, splits, i / width, i % width, [](auto x) { return __ldcg(x); });
        out[i] = finished(p, all, query + i / width);
    }
}

bool allows_vectors(const bt_paged_attention_args &args)
{
    return aligned(args.q.data, args.cache) &&
           (args.width | args.value_width | args.q.token_stride | args.q.head_stride) % SLICE == 0;
}

template <typename T, bool CAPPED>
auto attend_kernel_for(int64_t width)
{
    return width <= 8 * SLICE    ? attend_kernel<T, 8, CAPPED>
           : width <= 16 * SLICE ? attend_kernel<T, 16, CAPPED>
                                 : attend_kernel<T, 32, CAPPED>;
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_paged_attention(const bt_paged_attention_args *given, const bt_launch *launch)
{
    bt_paged_attention_args resolved = *given, *args = &resolved;
    BT_PASS_FAULT(bt_paged_attention_resolve(args));
    constexpr int BLOCKS = Scratch::ARRIVALS / 2;
    static_assert(BLOCKS * QUERIES * sizeof(Share) <= sizeof(Scratch::staging));
    const int64_t sets = args->heads * bt_ceil_div(args->group, QUERIES);
    const int64_t splits = bt_least(BLOCKS / (args->tokens * sets), MOST_SPLITS);
    const dim3 grid(args->tokens, sets, splits > 1 ? splits : 1);
    Scratch *scratch = scratch_of(launch);
    const Problem problem = {*args, allows_vectors(*args), sm90::attention::prefills(*args, launch),
                             reinterpret_cast<Share(*)[QUERIES]>(scratch->staging),
                             scratch->arrivals};
    return with_real(args->type, [&](auto t) {
        using T = decltype(t);
        launch_early(append_kernel<T>, dim3(args->tokens, args->heads), 64, 0, launch, *args);
        if (problem.prefilled)
            BT_PASS_FAULT(sm90::attention::prefill(*args, launch));
        launch_early(args->soft_cap > 0 ? attend_kernel_for<T, true>(args->width)
                                        : attend_kernel_for<T, false>(args->width),
                     grid, THREADS, 0, launch, problem);
        return launch_fault();
    });
}
