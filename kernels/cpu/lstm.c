#include "kernels/cpu/functions.h"

INLINE vector squash(vector x)
{
    return 2 * sigmoid(2 * x) - 1;
}

static reals row_of(const bt_lstm_shape *s, const void *array, int64_t row)
{
    return reals_at(array, s->type, row * s->width);
}

/* `lane` counts samples within directions. */
static void advance(const bt_lstm_args *args, const bt_lstm_state *state, int64_t lane,
                    int64_t step)
{
    const bt_lstm_shape *s = &args->shape;
    const int64_t width = s->width, direction = lane / s->batch, sample = lane % s->batch;
    const int64_t row = bt_lstm_row(s, sample, direction, step), held = step ? width : 0;
    const reals before =
        row_of(s, args->y, bt_lstm_row(s, sample, direction, greater(step - 1, 0)));
    const reals carried = floats(state->carried + lane * width);
    for (int64_t i = 0; i < width; i += LANES) {
        vector gates[BT_GATES];
        for (int gate = 0; gate < BT_GATES; gate++) {
            vector sum = load(row_of(s, args->inputs, row * BT_GATES + gate), i, width) +
                         load(floats(state->matmul + (lane * BT_GATES + gate) * width), i, held);
            gates[gate] = gate == BT_GATE_CANDIDATE ? squash(sum) : sigmoid(sum);
            if (args->gates)
                store(row_of(s, args->gates, row * BT_GATES + gate), i, width, gates[gate]);
        }
        vector cell = gates[BT_GATE_FORGET] * load(carried, i, held) +
                      gates[BT_GATE_INPUT] * gates[BT_GATE_CANDIDATE];
        store(carried, i, width, cell);
        if (args->cells)
            store(floats(args->cells + row * width), i, width, cell);
        if (args->previous)
            store(row_of(s, args->previous, row), i, width, load(before, i, held));
        store(row_of(s, args->y, row), i, width, gates[BT_GATE_OUTPUT] * squash(cell));
    }
}

static void retreat(const bt_lstm_backward_args *args, const bt_lstm_state *state, int64_t lane,
                    int64_t step)
{
    const bt_lstm_shape *s = &args->shape;
    const int64_t width = s->width, direction = lane / s->batch, sample = lane % s->batch;
    const int64_t row = bt_lstm_row(s, sample, direction, step),
                  held = step + 1 < s->steps ? width : 0;
    const reals before =
        floats(args->cells + bt_lstm_row(s, sample, direction, greater(step - 1, 0)) * width);
    const reals carried = floats(state->carried + lane * width);
    for (int64_t i = 0; i < width; i += LANES) {
        vector gates[BT_GATES], d_gates[BT_GATES];
        for (int gate = 0; gate < BT_GATES; gate++)
            gates[gate] = load(row_of(s, args->gates, row * BT_GATES + gate), i, width);
        const vector shown = squash(load(floats(args->cells + row * width), i, width));
        const vector dy = load(row_of(s, args->dy, row), i, width) +
                          load(floats(state->matmul + lane * width), i, held);
        const vector d_cell =
            load(carried, i, held) + dy * gates[BT_GATE_OUTPUT] * (1 - shown * shown);
        store(carried, i, width, d_cell * gates[BT_GATE_FORGET]);
        d_gates[BT_GATE_INPUT] = d_cell * gates[BT_GATE_CANDIDATE];
        d_gates[BT_GATE_FORGET] = d_cell * load(before, i, step ? width : 0);
        d_gates[BT_GATE_CANDIDATE] = d_cell * gates[BT_GATE_INPUT];
        d_gates[BT_GATE_OUTPUT] = dy * shown;
        for (int gate = 0; gate < BT_GATES; gate++) {
            vector slope =
                (gate == BT_GATE_CANDIDATE ? 1 + gates[gate] : gates[gate]) * (1 - gates[gate]);
            store(row_of(s, args->d_inputs, row * BT_GATES + gate), i, width,
                  d_gates[gate] * slope);
        }
    }
}

static void multiply(const bt_lstm_shape *s, bool backward, const void *array, int64_t step,
                     const bt_lstm_state *state)
{
    for (int64_t direction = 0; direction < s->directions && step >= 0 && step < s->steps;
         direction++) {
        bt_gemm_args matmul = bt_lstm_matmul(s, backward, array, direction, step, state->matmul);
        ISA(gemm)(&matmul, &state->launch);
    }
}

bt_fault ISA(lstm)(const bt_lstm_args *args, const bt_launch *launch)
{
    const bt_lstm_shape *s = &args->shape;
    const bt_lstm_state state = bt_lstm_state_of(s, launch);
    const int64_t lanes = s->directions * s->batch;
    for (int64_t step = 0; step < s->steps; step++) {
        multiply(s, false, args->y, step - 1, &state);
#pragma omp parallel for num_threads(threads_for(launch, lanes * s->width))
        for (int64_t lane = 0; lane < lanes; lane++)
            advance(args, &state, lane, step);
    }
    return NULL;
}

bt_fault ISA(lstm_backward)(const bt_lstm_backward_args *args, const bt_launch *launch)
{
    const bt_lstm_shape *s = &args->shape;
    const bt_lstm_state state = bt_lstm_state_of(s, launch);
    const int64_t lanes = s->directions * s->batch;
    for (int64_t step = s->steps - 1; step >= 0; step--) {
        multiply(s, true, args->d_inputs, step + 1, &state);
#pragma omp parallel for num_threads(threads_for(launch, lanes * s->width))
        for (int64_t lane = 0; lane < lanes; lane++)
            retreat(args, &state, lane, step);
    }
    return NULL;
}
