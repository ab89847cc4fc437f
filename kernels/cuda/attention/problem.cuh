/* What every attention kernel asks of its arguments: where a head is, and what a query sees. */
#ifndef BT_KERNELS_CUDA_ATTENTION_PROBLEM_CUH
#define BT_KERNELS_CUDA_ATTENTION_PROBLEM_CUH

#include <float.h>

#include "kernels/attention_operands.h"
#include "kernels/cuda/activation.cuh"

namespace bt::attention
{

constexpr float LN_2 = 0.6931471805599453f;
constexpr int QUAD = 4; /* the adjacent lanes that share a row of a tensor-core accumulator */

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

    __device__ int64_t offset(const bt_attention_operand &x) const
    {
        return sample * x.tokens * x.heads.token_stride + head * x.heads.head_stride +
               member * x.width;
    }

    /* Where its queries start in an array shaped like `logsumexp`. */
    __device__ int64_t first_row(const bt_attention_args &args) const
    {
        return ((sample * args.heads + head) * args.group + member) * args.sequence;
    }

    __device__ uint64_t dropout_key(const bt_attention_args &args, int query) const
    {
        const uint64_t line =
            uint64_t(head * args.group + member) << 32 | (query + int(args.query_offset));
        return args.dropout.rate > 0 ? bt_dropout_line_key(&args.dropout, sample, line) : 0;
    }

    /* Adds the sink's term to a softmax in base 2, whose weights are relative to `base`. Returns
     * the factor that brings the earlier weights to the new base. */
    __device__ float add_sink(const bt_attention_args &args, float &base, float &sum) const
    {
        const float sink = args.sinks[head * int(args.group) + member] * LOG2_E;
        const float larger = fmaxf(base, sink), shrink = fast_exp2(base - larger);
        sum = sum * shrink + fast_exp2(sink - larger);
        base = larger;
        return shrink;
    }
};

/* The keys that a query sees: none, for a query past the end of the sequence. */
struct Window {
    int first, last;

    __device__ static Window of(const bt_attention_args &args, int sample, int query)
    {
        const int keys = args.key_sequence;
        if (query >= int(args.sequence))
            return {keys, -1};
        return {bt_attention_first_key(&args, sample, query),
                args.causal ? query + int(args.query_offset) : keys - 1};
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

/* The queries that may see any of `count` keys, documents aside. It is never empty, so that keys
 * that no query sees still take one masked step, and get their gradients of zero. */
struct QueryRange {
    int first, last;

    __device__ static QueryRange seeing(const bt_attention_args &args, int key, int count)
    {
        const int last = int(args.sequence) - 1, own = key - int(args.query_offset);
        const int first = args.causal ? min(max(own, 0), last) : 0, window = args.window;
        return {first, window ? min(max(own + count + window - 2, first), last) : last};
    }
};

/* A capped score in base 2 is `height` times tanh_of(q.k), and its slope 1 - tanh^2 times the
 * uncapped one's. T is the operands' type, and sets the accuracy. */
template <typename T>
struct SoftCap {
    float factor, height;

    __device__ explicit SoftCap(const bt_attention_args &args)
        : factor(args.scale / args.soft_cap), height(args.soft_cap * LOG2_E)
    {
    }

    __device__ float tanh_of(float dot) const
    {
        return std::is_same_v<T, float> ? tanhf(dot * factor) : rough_tanh(dot * factor);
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
