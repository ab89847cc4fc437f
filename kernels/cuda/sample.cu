/* Sampling a token: greedy, or with temperature, top-k and top-p. A block has a row, which stays in
 * the cache while it is read again and again. */
#include "kernels/cuda/reduce.cuh"

namespace bt
{
namespace
{

constexpr int THREADS = 1024;

struct Entrant {
    float score;
    int32_t token;

    BT_DEVICE void meet(Entrant other)
    {
        if (other.score > score || (other.score == score && other.token < token))
            *this = other;
    }

    BT_DEVICE void meet_warp()
    {
        for (int distance = WARP / 2; distance > 0; distance /= 2)
            meet({__shfl_xor_sync(ALL_LANES, score, distance),
                  __shfl_xor_sync(ALL_LANES, token, distance)});
    }
};

constexpr int32_t NOBODY = INT32_MAX;

/* The whole block calls each of these, and every thread gets the result. */
template <typename T, int N>
struct Field {
    const T *logits;
    int count;
    float greatest;

    template <typename Visit>
    BT_DEVICE void each(Visit visit) const
    {
#pragma unroll 4
        for (int first = threadIdx.x * N; first < count; first += THREADS * N) {
            const Floats<N> x = load<T, N>(logits, first);
            BT_UNROLL
            for (int i = 0; i < N; i++)
                if (first + i < count)
                    visit(first + i, x[i]);
        }
    }

    static BT_DEVICE int32_t winner_of(Entrant own)
    {
        __shared__ Entrant of_warps[THREADS / WARP];
        own.meet_warp();
        __syncthreads();
        if (threadIdx.x % WARP == 0)
            of_warps[threadIdx.x / WARP] = own;
        __syncthreads();
        own = of_warps[threadIdx.x % WARP];
        own.meet_warp();
        return own.token == NOBODY ? 0 : own.token;
    }

    /* The likeliest token of those that rank behind `after`, which is -1 for none. */
    __device__ int32_t likeliest(int32_t after) const
    {
        const float limit = after < 0 ? INFINITY : float(logits[after]);
        Entrant own = {-INFINITY, NOBODY};
        each([&](int token, float logit) {
            if (logit < limit || (logit == limit && token > after))
                own.meet({logit, token});
        });
        return winner_of(own);
    }

    BT_DEVICE float weight_of(float logit, float temperature) const
    {
        return fast_exp2((logit - greatest) * (LOG2_E / temperature));
    }

    /* Of the weights from `least` up: their sum, or their number. */
    __device__ float total_from(float temperature, float least, bool counting) const
    {
        __shared__ TeamSlots<1> slots;
        float total = 0;
        each([&](int, float logit) {
            const float weight = weight_of(logit, temperature);
            total += weight < least ? 0 : counting ? 1 : weight;
        });
        __syncthreads();
        return team_sum(total, slots);
    }

    /* The greatest bound from which that total reaches `wanted`. Weights order as their bits do. */
    __device__ float bound_for(float temperature, float wanted, bool counting) const
    {
        uint32_t bits = 0;
#pragma unroll 1
        for (uint32_t bit = 1u << 29; bit > 0; bit /= 2)
            if (total_from(temperature, __uint_as_float(bits | bit), counting) >= wanted)
                bits |= bit;
        return __uint_as_float(bits);
    }

    __device__ int32_t race(const bt_sample_options &how) const
    {
        const float temperature = how.temperature;
        float least = how.top_k > 0 ? bound_for(temperature, how.top_k, true) : 0;
        if (how.top_p < 1) {
            const float wanted = how.top_p * total_from(temperature, least, false);
            least = fmaxf(least, bound_for(temperature, wanted, false));
        }
        least = fminf(least, 1);
        Entrant own = {0, NOBODY};
        each([&](int token, float logit) {
            const float weight = weight_of(logit, temperature), u = bt_race_uniform(how.key, token);
            if (weight >= least && weight > own.score * u) /* the time is above u */
                own.meet({weight / -log1pf(-u), token});
        });
        return winner_of(own);
    }
};

template <typename T, int N>
__global__ __launch_bounds__(THREADS) void sample_kernel(bt_sample_args args)
{
    await_inputs();
    const bt_sample_options how = args.options[blockIdx.x];
    bt_sample_result &choice = args.choices[blockIdx.x];
    Field<T, N> field = {static_cast<const T *>(args.logits) + blockIdx.x * args.stride,
                         int(args.count), 0};
    int32_t token = how.given >= 0 && !how.scored ? 0 : field.likeliest(-1);
    field.greatest = field.logits[token];
    const int32_t chosen = how.given >= 0        ? how.given
                           : how.temperature > 0 ? field.race(how)
                                                 : token;
    if (threadIdx.x == 0)
        choice.chosen.token = chosen;
    if (!how.scored)
        return;
    const float logsumexp = logf(field.total_from(1, 0, false));
    if (threadIdx.x == 0)
        choice.chosen.log_probability = float(field.logits[chosen]) - field.greatest - logsumexp;
    for (int i = 0; i < how.alternatives; i++) {
        token = i > 0 ? field.likeliest(token) : token;
        if (threadIdx.x == 0)
            choice.alternatives[i] = {token,
                                      float(field.logits[token]) - field.greatest - logsumexp};
    }
}

} // namespace
} // namespace bt

using namespace bt;

bt_fault bt_cuda_sample(const bt_sample_args *args, const bt_launch *launch)
{
    return with_vector(args->type, args->stride, aligned(args->logits), [&](auto t, auto n) {
        launch_early(sample_kernel<decltype(t), n>, args->rows, THREADS, 0, launch, *args);
    });
}
