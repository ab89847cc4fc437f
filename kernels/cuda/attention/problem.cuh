/* What every attention kernel asks of its arguments: where a head is, and what a query sees. */
#ifndef BT_KERNELS_CUDA_ATTENTION_PROBLEM_CUH
#define BT_KERNELS_CUDA_ATTENTION_PROBLEM_CUH

#include <float.h>

#include "kernels/cuda/common.cuh"

namespace bt::attention
{

constexpr float LN_2 = 0.6931471805599453f;
constexpr int QUAD = 4; /* the adjacent lanes that share a row of a tensor-core accumulator */

/* `out` and its gradient, described as the other operands are. */
__host__ BT_DEVICE bt_heads dense_heads(const bt_attention_args &args, const void *data)
{
    const int64_t head_stride = args.group * args.width;
    return {const_cast<void *>(data), args.heads * head_stride, head_stride};
}

/* A query head; with member 0, also the KV head that it reads. */
struct Head {
    int sample, head, member;

    /* `index` counts [batch, heads, group]. */
    __device__ static Head of(const bt_attention_args &args, int index)
    {
        const int group = args.group, heads = args.heads;
        return {index / group / heads, index / group % heads, index % group};
    }

    __device__ Head shared() const
    {
        return {sample, head, 0};
    }

    __device__ int64_t offset(const bt_attention_args &args, const bt_heads &heads) const
    {
        return sample * args.sequence * heads.token_stride + head * heads.head_stride +
               member * args.width;
    }

    /* Where its queries start in an array shaped like `logsumexp`. */
    __device__ int64_t first_row(const bt_attention_args &args) const
    {
        return ((sample * args.heads + head) * args.group + member) * args.sequence;
    }

    __device__ uint64_t dropout_key(const bt_attention_args &args, int query) const
    {
        const uint64_t line = uint64_t(head * args.group + member) << 32 | query;
        return args.dropout.rate > 0 ? bt_dropout_line_key(&args.dropout, sample, line) : 0;
    }
};

/* The keys that a query sees: none, for a query past the end of the sequence. */
struct Window {
    int first, last;

    __device__ static Window of(const bt_attention_args &args, int sample, int query)
    {
        const int sequence = args.sequence;
        if (query >= sequence)
            return {sequence, -1};
        const int position =
            args.positions ? args.positions[sample * args.sequence + query] : query;
        return {max(query - position, 0), args.causal ? query : sequence - 1};
    }

    __device__ bool holds(int key) const
    {
        return key >= first && key <= last;
    }

    __device__ bool holds_all(int key, int count) const
    {
        return key >= first && key + count - 1 <= last;
    }

    __device__ bool holds_any(int key, int count) const
    {
        return key + count - 1 >= first && key <= last;
    }
};

struct Dropout {
    uint32_t threshold;
    float inverse_keep;

    __device__ explicit Dropout(const bt_attention_args &args)
        : threshold(bt_dropout_threshold(args.dropout.rate)),
          inverse_keep(1 / (1 - args.dropout.rate))
    {
    }

    __device__ float factor(uint64_t line_key, int key) const
    {
        return bt_random_bits(line_key, key) >= threshold ? inverse_keep : 0.f;
    }
};

} // namespace bt::attention

#endif
