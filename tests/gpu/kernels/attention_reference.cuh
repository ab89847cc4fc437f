/* Attention and its gradients by the textbook, in double precision, for one KV head. */
#ifndef BT_TESTS_GPU_KERNELS_ATTENTION_REFERENCE_CUH
#define BT_TESTS_GPU_KERNELS_ATTENTION_REFERENCE_CUH

#include "kernels/attention_operands.h"
#include "kernels/cuda/common.cuh"

enum Output { OUT, LOGSUMEXP, DQ, DK, DV, D_SINKS, OUTPUTS };

struct SquaredError {
    double error, norm; /* sums of squares */
};

struct Reference {
    bt_attention_backward_args args; /* resolved */
    int sample, head;
    double *weights, *d_scores;   /* [group, sequence, key_sequence] */
    double *d_sinks;              /* [heads, group], summed over the samples so far */
    SquaredError *squared_errors; /* [OUTPUTS] */

    __device__ double at(const bt_attention_operand &x, int token, int member, int column) const
    {
        const int64_t i = (sample * x.tokens + token) * x.heads.token_stride +
                          head * x.heads.head_stride + member * x.width + column;
        return args.forward.type == BT_REAL_F32 ? static_cast<float *>(x.heads.data)[i]
                                                : float(static_cast<bt::bf16 *>(x.heads.data)[i]);
    }

    __device__ double dot(const bt_attention_operand &x, int query, int member,
                          const bt_attention_operand &y, int key) const
    {
        double sum = 0;
        for (int i = 0; i < x.width; i++)
            sum += at(x, query, member, i) * at(y, key, 0, i);
        return sum;
    }

    __device__ double kept(int query, int member, int key) const
    {
        const bt_dropout_mask &mask = args.forward.dropout;
        if (mask.rate == 0)
            return 1;
        const uint64_t line = uint64_t(head * args.forward.group + member) << 32 | query;
        const uint32_t bits = bt_random_bits(bt_dropout_line_key(&mask, sample, line), key);
        return bits >= bt_dropout_threshold(mask.rate) ? 1 / (1 - double(mask.rate)) : 0;
    }

    __device__ void compare(Output output, double found, double expected) const
    {
        atomicAdd(&squared_errors[output].error, (found - expected) * (found - expected));
        atomicAdd(&squared_errors[output].norm, expected * expected);
    }
};

__device__ inline double sum_over_warp(double x)
{
    for (int distance = 16; distance > 0; distance /= 2)
        x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

/* A warp for each query and member. */
static __global__ void reference_scores(Reference r)
{
    const bt_attention_args &a = r.args.forward;
    const int query = blockIdx.x, member = blockIdx.y, own = query + a.query_offset;
    const int first = a.positions ? own - a.positions[r.sample * a.sequence + query] : 0;
    const int64_t line = r.head * a.group + member;
    const int64_t row = (r.sample * a.heads * a.group + line) * a.sequence + query;
    const double cap = a.soft_cap, sink = a.sinks ? exp(double(a.sinks[line])) : 0;
    double *weights = r.weights + (member * a.sequence + query) * a.key_sequence;
    double *d_scores = r.d_scores + (weights - r.weights), sum = 0, delta = 0;
    for (int key = threadIdx.x; key < a.key_sequence; key += 32) {
        weights[key] = d_scores[key] = 0;
        if (key < first || (a.causal && key > own) || (a.window && own - key >= a.window))
            continue;
        const double score =
            a.scale * r.dot(bt_like_q(&a, a.q), query, member, bt_like_k(&a, a.k), key);
        weights[key] = exp(cap > 0 ? cap * tanh(score / cap) : score);
        d_scores[key] =
            r.dot(bt_like_out(&a, r.args.d_out), query, member, bt_like_v(&a, a.v), key) *
            r.kept(own, member, key);
        sum += weights[key];
        delta += weights[key] * d_scores[key];
    }
    sum = sum_over_warp(sum) + sink;
    delta = sum_over_warp(delta) / sum - (r.args.d_logsumexp ? r.args.d_logsumexp[row] : 0);
    for (int key = threadIdx.x; key < a.key_sequence; key += 32) {
        const double slope = cap > 0 && weights[key] > 0 ? 1 - pow(log(weights[key]) / cap, 2) : 1;
        d_scores[key] = a.scale * slope * weights[key] / sum * (d_scores[key] - delta);
        weights[key] *= r.kept(own, member, key) / sum;
    }
    if (threadIdx.x > 0)
        return;
    r.compare(LOGSUMEXP, a.logsumexp[row], log(sum));
    atomicAdd(&r.d_sinks[line], -sink / sum * delta);
}

/* A block for each query, a thread for each column. */
static __global__ void reference_queries(Reference r)
{
    const bt_attention_args &a = r.args.forward;
    const int query = blockIdx.x, column = threadIdx.x;
    const bool in_value = column < a.value_width;
    for (int member = 0; member < a.group; member++) {
        double out = 0, dq = 0;
        for (int key = 0; key < a.key_sequence; key++) {
            const int64_t i = (member * a.sequence + query) * a.key_sequence + key;
            out += in_value ? r.weights[i] * r.at(bt_like_v(&a, a.v), key, 0, column) : 0;
            dq += r.d_scores[i] * r.at(bt_like_k(&a, a.k), key, 0, column);
        }
        if (in_value)
            r.compare(OUT, r.at(bt_like_out(&a, a.out), query, member, column), out);
        r.compare(DQ, r.at(bt_like_q(&a, r.args.dq), query, member, column), dq);
    }
}

/* A block for each key, a thread for each column. */
static __global__ void reference_keys(Reference r)
{
    const bt_attention_args &a = r.args.forward;
    const int key = blockIdx.x, column = threadIdx.x;
    const bool in_value = column < a.value_width;
    double dk = 0, dv = 0;
    for (int member = 0; member < a.group; member++) {
        for (int query = 0; query < a.sequence; query++) {
            const int64_t i = (member * a.sequence + query) * a.key_sequence + key;
            dk += r.d_scores[i] * r.at(bt_like_q(&a, a.q), query, member, column);
            dv += in_value
                      ? r.weights[i] * r.at(bt_like_out(&a, r.args.d_out), query, member, column)
                      : 0;
        }
    }
    r.compare(DK, r.at(bt_like_k(&a, r.args.dk), key, 0, column), dk);
    if (in_value)
        r.compare(DV, r.at(bt_like_v(&a, r.args.dv), key, 0, column), dv);
}

/* A thread for each query head, once every sample and head has been through reference_scores. */
static __global__ void reference_sinks(Reference r)
{
    const int line = threadIdx.x;
    r.compare(D_SINKS, r.args.d_sinks[line], r.d_sinks[line] + r.args.d_sinks_addend[line]);
}

#endif
