/* Gated DeltaNet's kernels, against their definitions token by token. The delta rule's gradients
 * are checked by central differences of that definition. */
#include "tests/kernels/support.h"

/* Documents of 70, 1, 3 and 54 tokens end within chunks and at a chunk's end. */
static int32_t *document_positions(int64_t batch, int64_t sequence)
{
    int32_t *positions = zeroed(batch * sequence * sizeof *positions);
    for (int64_t i = 0; i < batch * sequence; i++) {
        const int64_t t = i % sequence;
        const bool begins = t == 0 || (i < sequence && (t == 70 || t == 71 || t == 74 || t == 128));
        positions[i] = begins ? 0 : positions[i - 1] + 1;
    }
    return positions;
}

static double *exact_copy(array x)
{
    double *copy = zeroed(x.count * sizeof *copy);
    for (int64_t i = 0; i < x.count; i++)
        copy[i] = element(x, i);
    return copy;
}

static void *from_token(const void *data, bt_real type, int64_t token, int64_t stride)
{
    return (char *)data + token * stride * bt_real_bytes(type);
}

/* The inputs are packed q, k and v, log_decay and beta. */
enum { INPUTS = 3 };

typedef struct {
    bt_delta_rule_backward_args args;
    array inputs[INPUTS], gradients[INPUTS], out, d_out;
    double *exact[INPUTS], *exact_out;
} problem;

static void unpack(const bt_delta_rule_args *a, void *packed, bt_heads *q, bt_heads *k, bt_heads *v)
{
    const int64_t stride = 2 * a->width + a->group * a->value_width;
    *q = (bt_heads){packed, a->heads * stride, stride};
    *k = (bt_heads){from_token(packed, a->type, 1, a->width), a->heads * stride, stride};
    *v = (bt_heads){from_token(packed, a->type, 2, a->width), a->heads * stride, stride};
}

/* Decays are mostly slight, so that the state reaches across chunks, and now and then severe. */
static problem random_problem(bt_delta_rule_args a)
{
    const int64_t rows = a.batch * a.sequence * a.heads, gates = rows * a.group;
    problem p = {.inputs = {random_array(a.type, rows * (2 * a.width + a.group * a.value_width)),
                            random_array(BT_REAL_F32, gates), random_array(BT_REAL_F32, gates)},
                 .out = random_array(a.type, gates * a.value_width),
                 .d_out = random_array(a.type, gates * a.value_width)};
    for (int64_t i = 0; i < gates; i++) {
        set_element(p.inputs[1], i, i % 499 == 498 ? -300 : (element(p.inputs[1], i) - 2) / 200);
        set_element(p.inputs[2], i, (element(p.inputs[2], i) + 2) / 4);
    }
    for (int i = 0; i < INPUTS; i++) {
        p.gradients[i] = copy_of(p.inputs[i]);
        p.exact[i] = exact_copy(p.inputs[i]);
    }
    p.exact_out = exact_copy(p.out);
    unpack(&a, p.inputs[0].data, &a.q, &a.k, &a.v);
    a.log_decay = p.inputs[1].data, a.beta = p.inputs[2].data, a.out = p.out.data;
    p.args = (bt_delta_rule_backward_args){a, p.d_out.data, .d_log_decay = p.gradients[1].data,
                                           .d_beta = p.gradients[2].data};
    unpack(&a, p.gradients[0].data, &p.args.dq, &p.args.dk, &p.args.dv);
    return p;
}

static double dot(const double *x, const double *y, int64_t width)
{
    double sum = 0;
    for (int64_t i = 0; i < width; i++)
        sum += x[i] * y[i];
    return sum;
}

/* One column of one value head. Fills its part of exact_out, and returns that times d_out. */
static double reference_column(problem *p, int64_t sample, int64_t line, int64_t column)
{
    const bt_delta_rule_args *a = &p->args.forward;
    const int64_t width = a->width;
    double state[BT_MAX_HEAD_DIM] = {0}, total = 0;
    for (int64_t t = sample * a->sequence; t < (sample + 1) * a->sequence; t++) {
        const double *q = p->exact[0] + t * a->q.token_stride + line / a->group * a->q.head_stride;
        const double *k = q + width, v = k[width + line % a->group * a->value_width + column];
        const double q_norm = sqrt(dot(q, q, width) + 1e-6), k_norm = sqrt(dot(k, k, width) + 1e-6);
        const int64_t gate = t * a->heads * a->group + line, at = gate * a->value_width + column;
        const double decay = a->positions && a->positions[t] == 0 ? 0 : exp(p->exact[1][gate]);
        const double delta = p->exact[2][gate] * (v - decay * dot(k, state, width) / k_norm);
        for (int64_t i = 0; i < width; i++)
            state[i] = state[i] * decay + k[i] / k_norm * delta;
        p->exact_out[at] = dot(q, state, width) / q_norm / sqrt((double)width);
        total += p->exact_out[at] * element(p->d_out, at);
    }
    return total;
}

static double reference_head(problem *p, int64_t sample, int64_t head)
{
    const bt_delta_rule_args *a = &p->args.forward;
    double total = 0;
    for (int64_t i = 0; i < a->group * a->value_width; i++)
        total +=
            reference_column(p, sample, head * a->group + i / a->value_width, i % a->value_width);
    return total;
}

static void expect_output(problem *p)
{
    const bt_delta_rule_args *a = &p->args.forward;
    for (int64_t i = 0; i < a->batch * a->heads; i++)
        reference_head(p, i / a->heads, i % a->heads);
    for (int64_t i = 0; i < p->out.count; i++)
        expect_element(p->out, i, p->exact_out[i], 4e-6);
}

static void expect_gradient(problem *p, int input, int64_t at)
{
    const bt_delta_rule_args *a = &p->args.forward;
    const int64_t row = at / (input == 0 ? a->q.head_stride : a->group);
    double ends[2], *x = &p->exact[input][at];
    const double middle = *x;
    for (int i = 0; i < 2; i++) {
        *x = middle + (i ? 1e-5 : -1e-5);
        ends[i] = reference_head(p, row / a->heads / a->sequence, row % a->heads);
    }
    *x = middle;
    expect_element(p->gradients[input], at, (ends[1] - ends[0]) / 2e-5, 3e-5);
}

static void check_delta_rule(bt_delta_rule_args a, int samples)
{
    problem p = random_problem(a);
    RUN(delta_rule, &p.args.forward, bt_delta_rule_workspace(&a, BT_TARGET_CPU));
    RUN(delta_rule_backward, &p.args, bt_delta_rule_backward_workspace(&p.args, BT_TARGET_CPU));
    expect_output(&p);
    for (int input = 0; input < INPUTS; input++)
        for (int i = 0; i < samples; i++)
            expect_gradient(&p, input, (int64_t)(bt_random_key(input, i) % p.inputs[input].count));
}

static void the_chunked_delta_rule_matches_the_recurrence(void **state)
{
    (void)state;
    EACH_TYPE(type) {
        check_delta_rule((bt_delta_rule_args){type, false, 1, 1, 1, 1, 2, 1, .positions = NULL}, 4);
        check_delta_rule((bt_delta_rule_args){type, false, 2, 200, 2, 2, 7, 3,
                                              .positions = document_positions(2, 200)},
                         100);
    }
    /* More heads than go at once. */
    check_delta_rule((bt_delta_rule_args){BT_REAL_F32, false, 5, 66, 7, 1, 3, 2, .positions = NULL},
                     20);
    check_delta_rule(
        (bt_delta_rule_args){BT_REAL_F32, false, 1, 130, 1, 1, 70, 40, .positions = NULL}, 6);
}

/* The steps take 1, 2 and 97 tokens of one sequence, each followed by a token that pads. */
static const int64_t STEP_STARTS[] = {0, 1, 3, 100};
enum { STEPS = 3, STEP_TOKENS = 100, SLOT = 2 };

static int32_t *slots_of_step(int64_t count)
{
    int32_t *slots = zeroed((count + 1) * sizeof *slots);
    for (int64_t i = 0; i <= count; i++)
        slots[i] = i < count ? SLOT : -1;
    return slots;
}

static void expect_zeros(array x, int64_t first, int64_t count)
{
    for (int64_t i = first; i < first + count; i++)
        expect_element(x, i, 0, 0);
}

static void decoding_the_delta_rule_goes_on_from_its_state(void **state)
{
    (void)state;
    enum { LINES = 4, WIDTH = 21, VALUE_WIDTH = 5 };
    EACH_TYPE(type) {
        problem p = random_problem(
            (bt_delta_rule_args){type, false, 1, STEP_TOKENS + 1, 2, 2, WIDTH, VALUE_WIDTH,
                                 .positions = document_positions(1, STEP_TOKENS + 1)});
        const array states = random_array(BT_REAL_F32, (SLOT + 1) * LINES * VALUE_WIDTH * WIDTH);
        for (int i = 0; i < STEPS; i++) {
            const int64_t first = STEP_STARTS[i], count = STEP_STARTS[i + 1] - first;
            bt_delta_rule_step_args step = {p.args.forward, slots_of_step(count), states.data};
            bt_delta_rule_args *a = &step.tokens;
            unpack(a, from_token(a->q.data, type, first, a->q.token_stride), &a->q, &a->k, &a->v);
            a->sequence = count + 1;
            a->positions += first, a->log_decay += first * LINES, a->beta += first * LINES;
            a->out = from_token(a->out, type, first, LINES * VALUE_WIDTH);
            RUN(delta_rule_step, &step, 0);
            expect_zeros(p.out, (first + count) * LINES * VALUE_WIDTH, LINES * VALUE_WIDTH);
        }
        p.args.forward.sequence = STEP_TOKENS;
        p.out.count = STEP_TOKENS * LINES * VALUE_WIDTH;
        expect_output(&p);
    }
}

enum { CHANNELS = 37 };

static void check_conv_steps(bt_causal_conv_args whole, array y)
{
    const array stepped = random_array(y.type, y.count);
    const array states = random_array(y.type, (SLOT + 1) * whole.taps * CHANNELS);
    for (int i = 0; i < STEPS; i++) {
        const int64_t first = STEP_STARTS[i], count = STEP_STARTS[i + 1] - first;
        const bt_causal_conv_step_args step = {
            {y.type, 1, count + 1, CHANNELS, whole.taps, whole.positions + first,
             from_token(whole.x, y.type, first, CHANNELS), whole.weight,
             from_token(stepped.data, y.type, first, CHANNELS)},
            slots_of_step(count),
            states.data};
        RUN(causal_conv_step, &step, 0);
        expect_zeros(stepped, (first + count) * CHANNELS, CHANNELS);
    }
    for (int64_t i = 0; i < STEP_TOKENS * CHANNELS; i++)
        expect_element(stepped, i, element(y, i), 4e-6);
}

static void check_conv(bt_real type, int64_t taps, bool documents)
{
    enum { BATCH = 2, SEQUENCE = 131, COUNT = BATCH * SEQUENCE * CHANNELS };
    const array x = random_array(type, COUNT), y = copy_of(x), dy = random_array(type, COUNT),
                dx = copy_of(x);
    const array weight = random_array(BT_REAL_F32, CHANNELS * taps), d_weight = copy_of(weight);
    const int32_t *positions = documents ? document_positions(BATCH, SEQUENCE) : NULL;
    const bt_causal_conv_backward_args args = {
        {type, BATCH, SEQUENCE, CHANNELS, taps, positions, x.data, weight.data, y.data},
        dy.data,
        dx.data,
        d_weight.data,
        d_weight.data};
    RUN(causal_conv, &args.forward, 0);
    RUN(causal_conv_backward, &args, bt_causal_conv_backward_workspace(&args));
    double *exact_dx = zeroed(COUNT * sizeof(double)), *exact_d_weight = exact_copy(weight);
    for (int64_t i = 0; i < COUNT; i++) {
        const int64_t position = positions ? positions[i / CHANNELS] : i / CHANNELS % SEQUENCE;
        const int64_t last = (i % CHANNELS + 1) * taps - 1;
        double sum = 0;
        for (int64_t lag = 0; lag < taps && lag <= position; lag++)
            sum += element(weight, last - lag) * element(x, i - lag * CHANNELS);
        expect_element(y, i, activation_of(BT_ACTIVATE_SILU, sum), 4e-6);
        const double d_sum = element(dy, i) * slope_of(BT_ACTIVATE_SILU, sum);
        for (int64_t lag = 0; lag < taps && lag <= position; lag++) {
            exact_dx[i - lag * CHANNELS] += d_sum * element(weight, last - lag);
            exact_d_weight[last - lag] += d_sum * element(x, i - lag * CHANNELS);
        }
    }
    for (int64_t i = 0; i < COUNT; i++)
        expect_element(dx, i, exact_dx[i], 1e-5);
    for (int64_t i = 0; i < weight.count; i++)
        expect_element(d_weight, i, exact_d_weight[i], 5e-5);
    if (documents)
        check_conv_steps(args.forward, y);
}

static void the_convolution_keeps_within_documents_in_training_and_decoding(void **state)
{
    (void)state;
    EACH_TYPE(type) {
        check_conv(type, 4, false);
        check_conv(type, 4, true);
        check_conv(type, 1, true);
        check_conv(type, BT_MAX_CONV_TAPS, true);
    }
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(the_chunked_delta_rule_matches_the_recurrence),
        KERNEL_TEST(decoding_the_delta_rule_goes_on_from_its_state),
        KERNEL_TEST(the_convolution_keeps_within_documents_in_training_and_decoding),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
