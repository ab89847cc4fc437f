/* Attention over a key/value cache, for decoding. A block serves one query. */
#include "kernels/cuda/attention/dispatch.cuh"

namespace bt::attention
{
namespace
{

constexpr int WARPS = THREADS / 32, LANE_WIDTH = BT_MAX_HEAD_WIDTH / 32;

template <typename T>
__device__ const T *head_at(const bt_heads &heads, int64_t token, int head)
{
    return static_cast<const T *>(heads.data) + token * heads.token_stride +
           head * heads.head_stride;
}

template <typename T>
__device__ T *cache_of(const bt_cached_attention_args &args, int64_t token, int head)
{
    const int64_t line = token / args.sequence * args.heads + head;
    return static_cast<T *>(args.cache) + line * args.capacity * 2 * args.width;
}

template <typename T>
__global__ void append(const __grid_constant__ bt_cached_attention_args args)
{
    const int token = blockIdx.x / args.heads, head = blockIdx.x % args.heads;
    T *entry = cache_of<T>(args, token, head) + args.positions[token] * 2 * args.width;
    for (int i = threadIdx.x; i < args.width; i += THREADS) {
        entry[i] = head_at<T>(args.k, token, head)[i];
        entry[args.width + i] = head_at<T>(args.v, token, head)[i];
    }
}

/* What each warp made of its share of the entries. */
struct Shares {
    float maximum[WARPS], sum[WARPS], mixed[WARPS][BT_MAX_HEAD_WIDTH];

    __device__ float combine(int column) const
    {
        float largest = -FLT_MAX, total = 0, result = 0;
        for (float value : maximum)
            largest = fmaxf(largest, value);
        for (int warp = 0; warp < WARPS; warp++) {
            const float weight = expf(maximum[warp] - largest);
            total += weight * sum[warp];
            result += weight * mixed[warp][column];
        }
        return result / total;
    }
};

template <typename T>
__global__ void attend(const __grid_constant__ bt_cached_attention_args args)
{
    const int member = blockIdx.x % args.group, head = blockIdx.x / args.group % args.heads;
    const int token = blockIdx.x / args.group / args.heads, width = args.width;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const auto element = [&](const T *row, int i) {
        return lane + 32 * i < width ? float(row[lane + 32 * i]) : 0.f;
    };

    float query[LANE_WIDTH], mixed[LANE_WIDTH] = {}, maximum = -FLT_MAX, sum = 0;
#pragma unroll
    for (int i = 0; i < LANE_WIDTH; i++)
        query[i] = element(head_at<T>(args.q, token, head) + member * width, i) * args.scale;
    for (int64_t position = warp; position <= args.positions[token]; position += WARPS) {
        const T *entry = cache_of<T>(args, token, head) + position * 2 * width;
        float score = 0;
#pragma unroll
        for (int i = 0; i < LANE_WIDTH; i++)
            score += query[i] * element(entry, i);
        score = warp_sum(score);
        const float previous = maximum;
        maximum = fmaxf(maximum, score);
        const float shrink = expf(previous - maximum), weight = expf(score - maximum);
        sum = sum * shrink + weight;
#pragma unroll
        for (int i = 0; i < LANE_WIDTH; i++)
            mixed[i] = mixed[i] * shrink + weight * element(entry + width, i);
    }

    Shares &shares = shared_storage<Shares>();
    if (lane == 0) {
        shares.maximum[warp] = maximum;
        shares.sum[warp] = sum;
    }
#pragma unroll
    for (int i = 0; i < LANE_WIDTH; i++)
        shares.mixed[warp][lane + 32 * i] = mixed[i];
    __syncthreads();
    for (int i = threadIdx.x; i < width; i += THREADS)
        static_cast<T *>(args.out)[blockIdx.x * args.width + i] = T(shares.combine(i));
}

template <typename T>
bt_fault append_and_attend(const bt_cached_attention_args &args, const bt_launch *launch)
{
    const int64_t entries = args.batch * args.sequence * args.heads;
    BT_PASS_FAULT(start<Shares>(append<T>, entries, launch, args));
    return start<Shares>(attend<T>, entries * args.group, launch, args);
}

} // namespace
} // namespace bt::attention

bt_fault bt_cuda_cached_attention(const bt_cached_attention_args *args, const bt_launch *launch)
{
    return bt::with_real(args->type, [&](auto real) {
        return bt::attention::append_and_attend<decltype(real)>(*args, launch);
    });
}
