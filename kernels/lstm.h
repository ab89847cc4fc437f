/* An LSTM over whole sequences, from a state of zeros. The second direction runs from the end.
 *
 * Arrays are [batch, steps, directions, width], and those of gates [..., 4, width], in the order
 * input, forget, candidate, output. The weight is [directions, 4, width, width]. */
#ifndef BT_KERNELS_LSTM_H
#define BT_KERNELS_LSTM_H

#include "kernels/workspace.h"

enum { BT_GATE_INPUT, BT_GATE_FORGET, BT_GATE_CANDIDATE, BT_GATE_OUTPUT, BT_GATES };

typedef struct {
    bt_real type;
    bool tf32;
    int64_t batch, steps, directions, width;
    const void *weight;
} bt_lstm_shape;

typedef struct {
    bt_lstm_shape shape;
    const void *inputs; /* what the sequence and the bias add to each gate */
    void *y;
    /* For the backward pass; each may be NULL. `previous` is the y that each step started from. */
    void *gates, *previous;
    float *cells;
} bt_lstm_args;

typedef struct {
    bt_lstm_shape shape;
    const void *dy, *gates;
    const float *cells;
    void *d_inputs;
} bt_lstm_backward_args;

/* The row of an array that a direction of a sample works on, `step` steps from its start. */
BT_INLINE int64_t bt_lstm_row(const bt_lstm_shape *s, int64_t sample, int64_t direction,
                              int64_t step)
{
    return (sample * s->steps + (direction ? s->steps - 1 - step : step)) * s->directions +
           direction;
}

/* What follows is for kernels that go a step at a time: a GEMM, and then the cells. */

/* Both are fp32 [directions, batch, ...]: that GEMM, and the cells or their gradients. */
typedef struct {
    float *matmul, *carried;
    bt_launch launch; /* for the GEMM */
    size_t bytes;
} bt_lstm_state;

BT_INLINE bt_lstm_state bt_lstm_state_of(const bt_lstm_shape *s, const bt_launch *launch)
{
    const int64_t bytes = s->directions * s->batch * s->width * (int64_t)sizeof(float);
    bt_workspace workspace = {(char *)launch->workspace, 0};
    bt_lstm_state state;
    state.matmul = (float *)bt_workspace_take(&workspace, BT_GATES * bytes);
    state.carried = (float *)bt_workspace_take(&workspace, bytes);
    state.launch = workspace.start ? bt_workspace_rest(&workspace, launch) : *launch;
    state.bytes = workspace.taken;
    return state;
}

/* The weight times the rows of `step` in y, or for the backward pass in d_inputs. */
BT_INLINE bt_gemm_args bt_lstm_matmul(const bt_lstm_shape *s, bool backward, const void *array,
                                      int64_t direction, int64_t step, float *matmul)
{
    const int64_t unit = (int64_t)bt_real_bytes(s->type), gates = BT_GATES * s->width;
    bt_gemm_args args;
    memset(&args, 0, sizeof args);
    args.type = s->type;
    args.out_type = BT_REAL_F32;
    args.tf32 = s->tf32;
    args.m = s->batch;
    args.n = args.out_stride = backward ? s->width : gates;
    args.k = backward ? gates : s->width;
    args.a.stride = s->steps * s->directions * args.k;
    args.a.k_major = true;
    args.b.stride = s->width;
    args.b.k_major = !backward;
    if (matmul) {
        args.a.data = (const char *)array + bt_lstm_row(s, 0, direction, step) * args.k * unit;
        args.b.data = (const char *)s->weight + direction * gates * s->width * unit;
        args.out = matmul + direction * args.m * args.n;
    }
    return args;
}

static inline size_t bt_lstm_workspace(const bt_lstm_shape *s, bool backward, bt_target target)
{
    bt_launch none;
    memset(&none, 0, sizeof none);
    const bt_gemm_args matmul = bt_lstm_matmul(s, backward, NULL, 0, 0, NULL);
    return bt_lstm_state_of(s, &none).bytes + bt_gemm_workspace(&matmul, target);
}

#endif
