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
    return only(~(x < 0), x);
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

void ISA(activate)(bt_activate function, reals x, reals y, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        if (function == BT_ACTIVATE_SWIGLU) {
            const pairs in = load_pairs(x, i, count);
            store(y, i, count, in.gate * sigmoid(in.gate) * in.up);
        } else {
            store(y, i, count, value_at(function, load(x, i, count)));
        }
    }
}

void ISA(differentiate)(bt_activate function, reals dy, reals x, reals dx, int64_t count)
{
    for (int64_t i = 0; i < count; i += LANES) {
        const vector incoming = load(dy, i, count);
        if (function == BT_ACTIVATE_SWIGLU) {
            const pairs in = load_pairs(x, i, count);
            const vector s = sigmoid(in.gate), d_up = incoming * in.gate * s;
            const vector d_gate = incoming * in.up * s * (1 + in.gate * (1 - s));
            store(dx, 2 * i, 2 * count, SHUFFLE(d_gate, d_up, ZIP_LOW));
            store(dx, 2 * i + LANES, 2 * count, SHUFFLE(d_gate, d_up, ZIP_HIGH));
        } else {
            store(dx, i, count, gradient_at(function, load(x, i, count), incoming));
        }
    }
}

bt_fault ISA(activation)(const bt_activation_args *args, const bt_launch *launch)
{
    const int64_t spread = inputs_per_output(args->function);
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t i = 0; i < args->count; i += RUN)
        ISA(activate)
    (args->function, reals_at(args->x, args->type, i * spread), reals_at(args->y, args->type, i),
     lesser(RUN, args->count - i));
    return NULL;
}

bt_fault ISA(activation_backward)(const bt_activation_backward_args *args, const bt_launch *launch)
{
    const int64_t spread = inputs_per_output(args->function);
#pragma omp parallel for num_threads(threads_for(launch, args->count))
    for (int64_t i = 0; i < args->count; i += RUN)
        ISA(differentiate)
    (args->function, reals_at(args->dy, args->type, i), reals_at(args->x, args->type, i * spread),
     reals_at(args->dx, args->type, i * spread), lesser(RUN, args->count - i));
    return NULL;
}
