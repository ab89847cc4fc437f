/* GELU, ReLU and SiLU, and their gated forms (GeGLU, SwiGLU). */
#include "kernels/cpu/activation.h"

#include "kernels/cpu/functions.h"

enum { RUN = 2048 };

/* (1 + tanh(u)) / 2 is sigmoid(2u), and GELU's 2u is x * (LINEAR + CUBIC * x^2). */
static const float LINEAR = 2 * M_2_SQRTPI * M_SQRT1_2;
static const float CUBIC = 2 * M_2_SQRTPI * M_SQRT1_2 * 0.044715;

INLINE vector value_at(bt_activate function, vector x)
{
    if (function == BT_ACTIVATE_GELU_TANH)
        return x / (1 + exponential(x * (-LINEAR - CUBIC * x * x)));
    if (function == BT_ACTIVATE_GELU_ERF)
        return x * normal_distribution(x, exponential(-.5f * x * x));
    return function == BT_ACTIVATE_SILU ? x * sigmoid(x) : only(~(x < 0), x);
}

INLINE vector gradient_at(bt_activate function, vector x, vector dy)
{
    if (function == BT_ACTIVATE_GELU_TANH) {
        const vector s = sigmoid(x * (LINEAR + CUBIC * x * x));
        return dy * (s + s * (1 - s) * x * (LINEAR + 3 * CUBIC * x * x));
    }
    if (function == BT_ACTIVATE_GELU_ERF) {
        const vector bell = exponential(-.5f * x * x);
        return dy * (normal_distribution(x, bell) + x * bell * (float)(M_2_SQRTPI * M_SQRT1_2 / 2));
    }
    if (function == BT_ACTIVATE_SILU) {
        const vector s = sigmoid(x);
        return dy * s * (1 + x * (1 - s));
    }
    return only(x > 0, dy);
}

typedef struct {
    vector gate, up;
} pairs;

INLINE pairs load_pairs(reals x, int64_t index, int64_t end)
{
    const vector low = load(x, 2 * index, 2 * end), high = load(x, 2 * index + LANES, 2 * end);
    return (pairs){SHUFFLE(low, high, EVENS), SHUFFLE(low, high, ODDS)};
}

INLINE bt_activate gelu_of(bt_activate geglu)
{
    return geglu == BT_ACTIVATE_GEGLU_TANH ? BT_ACTIVATE_GELU_TANH : BT_ACTIVATE_GELU_ERF;
}

/* It keeps a NaN. */
INLINE pairs clamped(pairs x, float limit)
{
    const vector top = splat(limit);
    return (pairs){choose(x.gate > top, top, x.gate),
                   choose(x.up > top, top, choose(x.up < -top, -top, x.up))};
}

INLINE vector gated_value_at(bt_activate function, float limit, pairs x)
{
    if (function == BT_ACTIVATE_SWIGLU)
        return x.gate * sigmoid(x.gate) * x.up;
    if (function != BT_ACTIVATE_CLAMPED_SWIGLU)
        return value_at(gelu_of(function), x.gate) * x.up;
    x = clamped(x, limit);
    return x.gate * sigmoid(BT_CLAMPED_SWIGLU_ALPHA * x.gate) * (x.up + 1);
}

INLINE pairs gated_gradient_at(bt_activate function, float limit, pairs x, vector dy)
{
    if (function == BT_ACTIVATE_SWIGLU) {
        const vector s = sigmoid(x.gate);
        return (pairs){dy * x.up * s * (1 + x.gate * (1 - s)), dy * x.gate * s};
    }
    if (function != BT_ACTIVATE_CLAMPED_SWIGLU)
        return (pairs){gradient_at(gelu_of(function), x.gate, dy * x.up),
                       dy * value_at(gelu_of(function), x.gate)};
    const pairs in = clamped(x, limit);
    const vector scaled = BT_CLAMPED_SWIGLU_ALPHA * in.gate;
    return (pairs){only(~(x.gate > limit), gradient_at(BT_ACTIVATE_SILU, scaled, dy * (in.up + 1))),
                   only(~((x.up > limit) | (x.up < -limit)), dy * in.gate * sigmoid(scaled))};
}

void ISA(activate)(bt_activate function, float limit, reals x, reals y, int64_t count)
{
    limit = bt_swiglu_limit(limit);
    for (int64_t i = 0; i < count; i += LANES)
        store(y, i, count,
              bt_is_gated(function) ? gated_value_at(function, limit, load_pairs(x, i, count))
                                    : value_at(function, load(x, i, count)));
}

void ISA(differentiate)(bt_activate function, float limit, reals dy, reals x, reals dx,
                        int64_t count)
{
    limit = bt_swiglu_limit(limit);
    for (int64_t i = 0; i < count; i += LANES) {
        const vector incoming = load(dy, i, count);
        if (bt_is_gated(function)) {
            const pairs d = gated_gradient_at(function, limit, load_pairs(x, i, count), incoming);
            store(dx, 2 * i, 2 * count, SHUFFLE(d.gate, d.up, ZIP_LOW));
            store(dx, 2 * i + LANES, 2 * count, SHUFFLE(d.gate, d.up, ZIP_HIGH));
        } else {
            store(dx, i, count, gradient_at(function, load(x, i, count), incoming));
        }
    }
}

bt_fault ISA(activation)(const bt_activation_args *args, const bt_launch *launch)
{
    const int64_t spread = bt_inputs_per_output(args->function);
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t i = 0; i < args->count; i += RUN)
        ISA(activate)
    (args->function, args->limit, reals_at(args->x, args->type, i * spread),
     reals_at(args->y, args->type, i), lesser(RUN, args->count - i));
    return NULL;
}

bt_fault ISA(activation_backward)(const bt_activation_backward_args *args, const bt_launch *launch)
{
    const int64_t spread = bt_inputs_per_output(args->function);
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t i = 0; i < args->count; i += RUN)
        ISA(differentiate)
    (args->function, args->limit, reals_at(args->dy, args->type, i),
     reals_at(args->x, args->type, i * spread), reals_at(args->dx, args->type, i * spread),
     lesser(RUN, args->count - i));
    return NULL;
}
