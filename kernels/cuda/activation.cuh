/* The activation functions and their gradients, for pointwise kernels and for epilogues. T is the
 * type that the result is rounded to, and sets the accuracy. */
#ifndef BT_KERNELS_CUDA_ACTIVATION_CUH
#define BT_KERNELS_CUDA_ACTIVATION_CUH

#include "kernels/cuda/vector.cuh"

namespace bt
{

constexpr float GELU_LINEAR = 0.7978845608028654f; /* sqrt(2 / pi) */
constexpr float GELU_CUBIC = 0.044715f * GELU_LINEAR;
constexpr float SQRT_HALF = 0.7071067811865476f;

/* One instruction, good to 11 bits. */
BT_DEVICE float rough_tanh(float x)
{
    float y;
    asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

/* (1 + tanh(x)) / 2, which is the sigmoid of 2 x. */
template <typename T>
BT_DEVICE float unit_tanh(float x)
{
    if constexpr (std::is_same_v<T, float>)
        return __fdividef(1.0f, 1.0f + fast_exp2(-2.0f * LOG2_E * x));
    else
        return fmaf(rough_tanh(x), 0.5f, 0.5f);
}

BT_DEVICE float gelu_argument(float x)
{
    return x * fmaf(x * x, GELU_CUBIC, GELU_LINEAR);
}

/* Each function of one input is x times a gate between 0 and 1. */
template <typename T>
BT_DEVICE float gate_of(bt_activate function, float x)
{
    if (function == BT_ACTIVATE_GELU_TANH)
        return unit_tanh<T>(gelu_argument(x));
    if (function == BT_ACTIVATE_GELU_ERF)
        return fmaf(erff(x * SQRT_HALF), 0.5f, 0.5f);
    if (function == BT_ACTIVATE_SILU)
        return unit_tanh<T>(0.5f * x);
    return x > 0.0f ? 1.0f : 0.0f;
}

/* With t = tanh(u), the slope is (1 + t) (1 + (1 - t) x u') / 2, and x u' = 3 u - 2 GELU_LINEAR x.
 * Written for few instructions, as it sets the speed of its epilogue. */
template <typename T>
BT_DEVICE float gelu_gradient(float x, float dy)
{
    float u = gelu_argument(x), third = fmaf(x, -2.0f / 3 * GELU_LINEAR, u);
    if constexpr (std::is_same_v<T, float>) {
        float gate = unit_tanh<T>(u);
        return dy * gate * fmaf(third, fmaf(gate, -6.0f, 6.0f), 1.0f);
    } else {
        float t = rough_tanh(u);
        return fmaf(t, dy, dy) * fmaf(third, fmaf(t, -1.5f, 1.5f), 0.5f);
    }
}

template <typename T>
BT_DEVICE float silu_slope(float x)
{
    const float sigmoid = unit_tanh<T>(0.5f * x);
    return fmaf(x * sigmoid, 1.0f - sigmoid, sigmoid);
}

template <typename T, int N>
BT_DEVICE Floats<N> activate(bt_activate function, Floats<N> x)
{
    BT_UNROLL
    for (int i = 0; i < N; i++)
        x[i] *= gate_of<T>(function, x[i]);
    return x;
}

template <typename T, int N>
BT_DEVICE Floats<N> gradient(bt_activate function, const Floats<N> &x, Floats<N> dy)
{
    BT_UNROLL
    for (int i = 0; i < N; i++) {
        if (function == BT_ACTIVATE_GELU_TANH)
            dy[i] = gelu_gradient<T>(x[i], dy[i]);
        else if (function == BT_ACTIVATE_GELU_ERF)
            dy[i] *= fmaf(x[i] * (0.5f * GELU_LINEAR), expf(-0.5f * x[i] * x[i]),
                          gate_of<T>(function, x[i]));
        else if (function == BT_ACTIVATE_SILU)
            dy[i] *= silu_slope<T>(x[i]);
        else
            dy[i] *= gate_of<T>(function, x[i]);
    }
    return dy;
}

template <typename T, int N>
BT_DEVICE Floats<N / 2> swiglu(const Floats<N> &pairs)
{
    Floats<N / 2> y;
    BT_UNROLL
    for (int i = 0; i < N; i += 2)
        y[i / 2] = pairs[i] * unit_tanh<T>(0.5f * pairs[i]) * pairs[i + 1];
    return y;
}

template <typename T, int N>
BT_DEVICE Floats<N> swiglu_gradient(Floats<N> pairs, const Floats<N / 2> &dy)
{
    BT_UNROLL
    for (int i = 0; i < N; i += 2) {
        float sigmoid = unit_tanh<T>(0.5f * pairs[i]), silu = pairs[i] * sigmoid;
        pairs[i] = dy[i / 2] * pairs[i + 1] * fmaf(silu, 1.0f - sigmoid, sigmoid);
        pairs[i + 1] = dy[i / 2] * silu;
    }
    return pairs;
}

BT_DEVICE bt_activate gelu_of(bt_activate geglu)
{
    return geglu == BT_ACTIVATE_GEGLU_TANH ? BT_ACTIVATE_GELU_TANH : BT_ACTIVATE_GELU_ERF;
}

/* Clamped SwiGLU's two factors. Comparisons keep a NaN, which fminf would not. */
template <typename T>
struct Clamped {
    float scaled, activated, linear;

    BT_DEVICE Clamped(float gate, float up, float limit)
    {
        gate = gate > limit ? limit : gate;
        scaled = BT_CLAMPED_SWIGLU_ALPHA * gate;
        activated = gate * unit_tanh<T>(0.5f * scaled);
        linear = (fabsf(up) > limit ? copysignf(limit, up) : up) + 1.0f;
    }
};

template <typename T, int N>
BT_DEVICE Floats<N / 2> gated(bt_activate function, float limit, const Floats<N> &pairs)
{
    if (function == BT_ACTIVATE_SWIGLU)
        return swiglu<T>(pairs);
    Floats<N / 2> y;
    BT_UNROLL
    for (int i = 0; i < N; i += 2) {
        if (function == BT_ACTIVATE_CLAMPED_SWIGLU) {
            const Clamped<T> x(pairs[i], pairs[i + 1], bt_swiglu_limit(limit));
            y[i / 2] = x.activated * x.linear;
        } else {
            y[i / 2] = pairs[i] * gate_of<T>(gelu_of(function), pairs[i]) * pairs[i + 1];
        }
    }
    return y;
}

template <typename T, int N>
BT_DEVICE Floats<N> gated_gradient(bt_activate function, float limit, Floats<N> pairs,
                                   const Floats<N / 2> &dy)
{
    if (function == BT_ACTIVATE_SWIGLU)
        return swiglu_gradient<T>(pairs, dy);
    limit = bt_swiglu_limit(limit);
    BT_UNROLL
    for (int i = 0; i < N; i += 2) {
        const float gate = pairs[i], up = pairs[i + 1], d = dy[i / 2];
        if (function == BT_ACTIVATE_CLAMPED_SWIGLU) {
            const Clamped<T> x(gate, up, limit);
            pairs[i] = gate > limit ? 0.0f : d * x.linear * silu_slope<T>(x.scaled);
            pairs[i + 1] = fabsf(up) > limit ? 0.0f : d * x.activated;
        } else {
            pairs[i] = gradient<T, 1>(gelu_of(function), {gate}, {d * up})[0];
            pairs[i + 1] = d * gate * gate_of<T>(gelu_of(function), gate);
        }
    }
    return pairs;
}

/* A gated function's x and dx move as whole vectors, and its y and dy as halves. */
template <int N>
constexpr int PAIRS = (N + 1) / 2;

/* A lone pair is aligned only to its elements. */
template <typename T, int N>
BT_DEVICE Floats<2 * PAIRS<N>> load_pairs(const void *x, int64_t at)
{
    if constexpr (N == 1)
        return {load<T, 1>(x, at)[0], load<T, 1>(x, at + 1)[0]};
    else
        return load<T, N>(x, at);
}

template <typename T, int N>
BT_DEVICE void store_pairs(void *x, int64_t at, const Floats<2 * PAIRS<N>> &pairs)
{
    if constexpr (N == 1) {
        store<T, 1>(x, at, {pairs[0]});
        store<T, 1>(x, at + 1, {pairs[1]});
    } else {
        store<T, N>(x, at, pairs);
    }
}

} // namespace bt

#endif
