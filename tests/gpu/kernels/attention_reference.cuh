/* Attention and its gradients by the textbook, in double precision, for one KV head. */
#ifndef BT_TESTS_GPU_KERNELS_ATTENTION_REFERENCE_CUH
#define BT_TESTS_GPU_KERNELS_ATTENTION_REFERENCE_CUH

#include "kernels/cuda/common.cuh"

enum Output { OUT, LOGSUMEXP, DQ, DK, DV, OUTPUTS };

struct Deviation {
    double error, norm; /* sums of squares */
};

struct Reference {
    bt_attention_backward_args args;
    int sample, head;
    double *weights, *d_scores; /* [group, sequence, sequence] */
    Deviation *deviations;      /* [OUTPUTS] */

    __device__ double at(const bt_heads &x, int token, int member, int column) const
    {
        const bt_attention_args &a = args.forward;
        const int64_t i = (sample * a.sequence + token) * x.token_stride + head * x.head_stride +
                          member * a.width + column;
        return a.type == BT_REAL_F32 ? static_cast<float *>(x.data)[i]
                                     : float(static_cast<bt::bf16 *>(x.data)[i]);
    }

    __device__ bt_heads dense(const void *data) const
    {
        const bt_attention_args &a = args.forward;
        return {const_cast<void *>(data), a.heads * a.group * a.width, a.group * a.width};
    }

    __device__ double dot(const bt_heads &x, int query, int member, const bt_heads &y,
                          int key) const
    {
        double sum = 0;
        for (int i = 0; i < args.forward.width; i++)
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
        atomicAdd(&deviations[output].error, (found - expected) * (found - expected));
        atomicAdd(&deviations[output].norm, expected * expected);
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
    const int query = blockIdx.x, member = blockIdx.y;
    const int first = a.positions ? query - a.positions[r.sample * a.sequence + query] : 0;
    double *weights = r.weights + (member * a.sequence + query) * a.sequence;
    double *d_scores = r.d_scores + (weights - r.weights), sum = 0, delta = 0;
    for (int key = threadIdx.x; key < a.sequence; key += 32) {
        weights[key] = d_scores[key] = 0;
        if (key < first || (a.causal && key > query))
            continue;
        weights[key] = exp(a.scale * r.dot(a.q, query, member, a.k, key));
        d_scores[key] =
            r.dot(r.dense(r.args.d_out), query, member, a.v, key) * r.kept(query, member, key);
        sum += weights[key];
        delta += weights[key] * d_scores[key];
    }
    sum = sum_over_warp(sum);
    delta = sum_over_warp(delta) / sum;
    for (int key = threadIdx.x; key < a.sequence; key += 32) {
        d_scores[key] = a.scale * weights[key] / sum * (d_scores[key] - delta);
        weights[key] *= r.kept(query, member, key) / sum;
    }
    const int64_t row = ((r.sample * a.heads + r.head) * a.group + member) * a.sequence + query;
    if (threadIdx.x == 0)
        r.compare(LOGSUMEXP, a.logsumexp[row], log(sum));
}

/* A block for each token, a thread for each column. */
static __global__ void reference_outputs(Reference r)
{
    const bt_attention_args &a = r.args.forward;
    const int token = blockIdx.x, column = threadIdx.x;
    double dk = 0, dv = 0;
    for (int member = 0; member < a.group; member++) {
        double out = 0, dq = 0;
        for (int other = 0; other < a.sequence; other++) {
            const int64_t as_query = (member * a.sequence + token) * a.sequence + other;
            const int64_t as_key = (member * a.sequence + other) * a.sequence + token;
            out += r.weights[as_query] * r.at(a.v, other, 0, column);
            dq += r.d_scores[as_query] * r.at(a.k, other, 0, column);
            dk += r.d_scores[as_key] * r.at(a.q, other, member, column);
            dv += r.weights[as_key] * r.at(r.dense(r.args.d_out), other, member, column);
        }
        r.compare(OUT, r.at(r.dense(a.out), token, member, column), out);
        r.compare(DQ, r.at(r.args.dq, token, member, column), dq);
    }
    r.compare(DK, r.at(r.args.dk, token, 0, column), dk);
    r.compare(DV, r.at(r.args.dv, token, 0, column), dv);
}

#endif
