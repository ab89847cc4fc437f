/* RoPE's backward pass over whole heads, as an epilogue of dq and dk. A thread's sums hold both
 * elements of each of its pairs. */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_INVERSE_ROPE_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_INVERSE_ROPE_CUH

#include "kernels/cuda/rope.cuh"
#include "kernels/cuda/sm90/attention/registers.cuh"

namespace bt::sm90::attention
{

struct InverseRope {
    static constexpr int MAX_WIDTH = 128;

    const int32_t *positions; /* [batch, sequence], or NULL for no RoPE */
    float magnitude;
    alignas(8) float frequencies[MAX_WIDTH / 2];

    /* Those of the thread's two rows, among the tokens from `first` on. */
    BT_DEVICE int2 positions_at(const bt_attention_args &args, int sample, int first) const
    {
        if (!positions)
            return {};
        const int32_t *own = positions + sample * args.sequence;
        const int last = int(args.sequence) - 1;
        return {__ldg(own + min(first + thread_row(0), last)),
                __ldg(own + min(first + thread_row(1), last))};
    }

    /* Scales a gradient, and rotates it if there is a RoPE. */
    template <int WIDTH>
    BT_DEVICE void finish(Sums<WIDTH> &x, float scale, int2 at) const
    {
        if constexpr (WIDTH <= MAX_WIDTH) {
            if (positions)
                return rotate(x, scale * magnitude, at);
        }
        x.scale(scale, scale);
    }

    template <int WIDTH>
    BT_DEVICE void rotate(Sums<WIDTH> &x, float scale, int2 at) const
    {
        const float *own = frequencies + thread_column();
        Sums<WIDTH / 2>::each([&](int i, int row, int column) {
            float sine, cosine;
            sine_and_cosine<bf16>((row == 0 ? at.x : at.y) * own[column], &sine, &cosine);
            const float low = x[i] * scale, high = x[WIDTH / 4 + i] * scale;
            x[i] = low * cosine + high * sine;
            x[WIDTH / 4 + i] = high * cosine - low * sine;
        });
    }
};

} // namespace bt::sm90::attention

#endif
