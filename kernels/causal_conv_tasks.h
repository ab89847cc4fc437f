/* For back ends: the causal convolution of one channel. The arrays are indexed by lag, the distance
 * back from a token. Their loops have fixed lengths, so that a GPU keeps them in registers. */
#ifndef BT_KERNELS_CAUSAL_CONV_TASKS_H
#define BT_KERNELS_CAUSAL_CONV_TASKS_H

#include "kernels/kernels.h"

typedef struct {
    float weights[BT_MAX_CONV_TAPS], inputs[BT_MAX_CONV_TAPS];
    int64_t sample_start, first, end, channel; /* the tokens count over the whole batch */
} bt_conv_segment;

/* Moves on to a token, whose input is x. */
BT_INLINE void bt_conv_push(float *by_lag, float x)
{
    for (int lag = BT_MAX_CONV_TAPS - 1; lag > 0; lag--)
        by_lag[lag] = by_lag[lag - 1];
    by_lag[0] = x;
}

BT_INLINE float bt_conv_load(const bt_causal_conv_args *args, const void *array, int64_t token,
                             int64_t channel)
{
    return bt_load_real(array, bt_element_of_real(args->type), token * args->channels + channel);
}

BT_INLINE void bt_conv_store(const bt_causal_conv_args *args, void *array, int64_t token,
                             int64_t channel, float x)
{
    bt_store_real(array, bt_element_of_real(args->type), token * args->channels + channel, x);
}

BT_INLINE bt_conv_segment bt_conv_begin(const bt_causal_conv_args *args, int64_t index,
                                        int64_t channel)
{
    const int64_t per_sample = bt_ceil_div(args->sequence, BT_CONV_SEGMENT);
    bt_conv_segment s;
    s.sample_start = index / per_sample * args->sequence;
    s.first = s.sample_start + index % per_sample * BT_CONV_SEGMENT;
    s.end = bt_least(s.first + BT_CONV_SEGMENT, s.sample_start + args->sequence);
    s.channel = channel;
    for (int lag = 0; lag < BT_MAX_CONV_TAPS; lag++) {
        const bool used = lag < args->taps, earlier = used && s.first - 1 - lag >= s.sample_start;
        s.weights[lag] = used ? args->weight[(channel + 1) * args->taps - 1 - lag] : 0;
        s.inputs[lag] = earlier ? bt_conv_load(args, args->x, s.first - 1 - lag, channel) : 0;
    }
    return s;
}

/* The greatest lag that the token reads. */
BT_INLINE int bt_conv_reach(const bt_causal_conv_args *args, int64_t token)
{
    const int last = (int)args->taps - 1;
    return args->positions && args->positions[token] < last ? args->positions[token] : last;
}

/* Moves on to the token, and returns its sum before SiLU. */
BT_INLINE float bt_conv_advance(const bt_causal_conv_args *args, bt_conv_segment *s, int64_t token)
{
    const int reach = bt_conv_reach(args, token);
    float sum = 0;
    bt_conv_push(s->inputs, bt_conv_load(args, args->x, token, s->channel));
    for (int lag = 0; lag < BT_MAX_CONV_TAPS; lag++)
        sum = lag < args->taps && lag <= reach ? sum + s->weights[lag] * s->inputs[lag] : sum;
    return sum;
}

BT_INLINE float bt_conv_sigmoid(float x)
{
#ifdef __CUDA_ARCH__
    return __fdividef(1, 1 + __expf(-x));
#else
    return 1 / (1 + expf(-x));
#endif
}

BT_INLINE void bt_conv_forward_task(const bt_causal_conv_args *args, int64_t index, int64_t channel)
{
    bt_conv_segment s = bt_conv_begin(args, index, channel);
    for (int64_t token = s.first; token < s.end; token++) {
        const float sum = bt_conv_advance(args, &s, token);
        bt_conv_store(args, args->y, token, channel, sum * bt_conv_sigmoid(sum));
    }
}

/* It goes on past the segment's end, as later tokens add to the segment's last dx. */
BT_INLINE void bt_conv_backward_task(const bt_causal_conv_backward_args *backward, int64_t index,
                                     int64_t channel, float *partials)
{
    enum { LAST = BT_MAX_CONV_TAPS - 1 };
    const bt_causal_conv_args *args = &backward->forward;
    bt_conv_segment s = bt_conv_begin(args, index, channel);
    const int64_t readers_end = bt_least(s.end + args->taps - 1, s.sample_start + args->sequence);
    float dx[BT_MAX_CONV_TAPS] = {0}, d_weights[BT_MAX_CONV_TAPS] = {0};
    for (int64_t token = s.first; token < s.end + LAST; token++) {
        bt_conv_push(dx, 0);
        if (token < readers_end) {
            const float sum = bt_conv_advance(args, &s, token), sigmoid = bt_conv_sigmoid(sum);
            const float d_sum = bt_conv_load(args, backward->dy, token, channel) * sigmoid *
                                (1 + sum * (1 - sigmoid));
            const int reach = bt_conv_reach(args, token), own_reach = token < s.end ? reach : -1;
            for (int lag = 0; lag < BT_MAX_CONV_TAPS; lag++) {
                if (lag >= args->taps)
                    continue;
                dx[lag] += lag <= reach ? d_sum * s.weights[lag] : 0;
                d_weights[lag] += lag <= own_reach ? d_sum * s.inputs[lag] : 0;
            }
        }
        if (token - LAST >= s.first)
            bt_conv_store(args, backward->dx, token - LAST, channel, dx[LAST]);
    }
    for (int lag = 0; lag < BT_MAX_CONV_TAPS; lag++)
        if (lag < args->taps)
            partials[(index * args->channels + channel + 1) * args->taps - 1 - lag] =
                d_weights[lag];
}

/* The input at a lag from the token: from this step if its run reaches that far, and otherwise
 * from the state. */
BT_INLINE float bt_conv_step_input(const bt_causal_conv_step_args *step, int64_t token, int lag,
                                   int64_t channel)
{
    const bt_causal_conv_args *args = &step->tokens;
    if (lag > args->positions[token])
        return 0;
    for (; lag > 0 && bt_continues_run(step->slots, args->sequence, token); lag--)
        token--;
    return lag == 0 ? bt_conv_load(args, args->x, token, channel)
                    : bt_conv_load(args, step->states,
                                   step->slots[token] * (args->taps - 1) + lag - 1, channel);
}

BT_INLINE void bt_conv_step_task(const bt_causal_conv_step_args *step, int64_t token,
                                 int64_t channel)
{
    const bt_causal_conv_args *args = &step->tokens;
    float sum = 0;
    for (int lag = 0; lag < args->taps && step->slots[token] >= 0; lag++)
        sum += args->weight[(channel + 1) * args->taps - 1 - lag] *
               bt_conv_step_input(step, token, lag, channel);
    bt_conv_store(args, args->y, token, channel, sum * bt_conv_sigmoid(sum));
}

/* After every token's bt_conv_step_task(), a run's last token renews the state. The oldest entry
 * goes first, as each may be read from a later one. */
BT_INLINE void bt_conv_save_task(const bt_causal_conv_step_args *step, int64_t token,
                                 int64_t channel)
{
    const bt_causal_conv_args *args = &step->tokens;
    if (step->slots[token] < 0 || bt_continues_run(step->slots, args->sequence, token + 1))
        return;
    for (int lag = (int)args->taps - 2; lag >= 0; lag--)
        bt_conv_store(args, step->states, step->slots[token] * (args->taps - 1) + lag, channel,
                      bt_conv_step_input(step, token, lag, channel));
}

#endif
