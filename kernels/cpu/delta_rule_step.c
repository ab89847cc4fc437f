/* The delta rule in its recurrent form, for decoding. A state is stored transposed, so each value
 * column is a row of its own. */
#include <math.h>

#include "kernels/cpu/tile.h"

static reals head_at(const bt_delta_rule_args *args, bt_heads heads, int64_t token, int64_t head)
{
    return reals_at(heads.data, args->type, token * heads.token_stride + head * heads.head_stride);
}

static void normalise(reals x, int64_t width, float scale, float *to)
{
    const float factor = scale / sqrtf(ISA(dot)(x, x, width) + BT_DELTA_RULE_EPSILON);
    for (int64_t i = 0; i < width; i += LANES)
        put(to + i, load(x, i, width) * factor);
}

/* `line` counts [heads, group]. */
static void advance(const bt_delta_rule_step_args *step, int64_t token, int64_t line)
{
    const bt_delta_rule_args *args = &step->tokens;
    const int64_t width = args->width, value_width = args->value_width, head = line / args->group;
    const int64_t lines = args->heads * args->group, gate = token * lines + line;
    const reals v = skip(head_at(args, args->v, token, head), line % args->group * value_width);
    const reals out = reals_at(args->out, args->type, gate * value_width);
    if (step->slots[token] < 0) {
        memset(out.data, 0, value_width * bt_real_bytes(args->type));
        return;
    }
    float q[BT_MAX_HEAD_DIM], k[BT_MAX_HEAD_DIM];
    normalise(head_at(args, args->q, token, head), width, 1 / sqrtf((float)width), q);
    normalise(head_at(args, args->k, token, head), width, 1, k);
    float *state = step->states + (step->slots[token] * lines + line) * value_width * width;
    if (args->positions[token] == 0)
        memset(state, 0, value_width * width * sizeof *state);
    const float decay = expf(args->log_decay[gate]);
    for (int64_t j = 0; j < value_width; j++) {
        const reals row = floats(state + j * width);
        const float delta =
            args->beta[gate] * (load(v, j, j + 1)[0] - decay * ISA(dot)(row, floats(k), width));
        for (int64_t i = 0; i < width; i += LANES)
            store(row, i, width, load(row, i, width) * decay + get(k + i) * delta);
        store(out, j, j + 1, splat(ISA(dot)(row, floats(q), width)));
    }
}

bt_fault ISA(delta_rule_step)(const bt_delta_rule_step_args *args, const bt_launch *launch)
{
    const bt_fault fault = bt_delta_rule_fault(&args->tokens);
    if (fault)
        return fault;
#pragma omp parallel for num_threads(launch->workers)
    for (int64_t line = 0; line < args->tokens.heads * args->tokens.group; line++)
        for (int64_t token = 0; token < args->tokens.sequence; token++)
            advance(args, token, line);
    return NULL;
}
