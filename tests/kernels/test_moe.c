#include "tests/kernels/support.h"

static double probability(array logits, int64_t token, int64_t experts, int64_t expert)
{
    double sum = 0;
    for (int64_t e = 0; e < experts; e++)
        sum += exp(element(logits, token * experts + e));
    return exp(element(logits, token * experts + expert)) / sum;
}

static double gate_of(array logits, const bt_route_args *args, int64_t token, int64_t c)
{
    const int32_t *choices = args->choices + token * args->top_k;
    double sum = 0;
    for (int64_t i = 0; i < args->top_k; i++)
        sum += probability(logits, token, args->experts, choices[i]);
    return probability(logits, token, args->experts, choices[c]) / sum;
}

static void check_choices(array logits, const bt_route_args *args, array gates)
{
    for (int64_t i = 0; i < gates.count; i++) {
        const int64_t token = i / args->top_k, first = token * args->experts;
        const double own = element(logits, first + args->choices[i]);
        int64_t ahead = 0;
        for (int64_t e = 0; e < args->experts; e++)
            ahead += element(logits, first + e) > own ||
                     (element(logits, first + e) == own && e < args->choices[i]);
        assert_int_equal(ahead, i % args->top_k);
        expect_element(gates, i, gate_of(logits, args, token, i % args->top_k), 1e-6);
    }
}

static void check_balance(array logits, const bt_route_args *args, array load, array importance)
{
    for (int64_t i = 0; i < load.count; i++) {
        double chosen = 0, sum = 0;
        for (int64_t t = 0; t < args->sequence; t++) {
            const int64_t token = i / args->experts * args->sequence + t;
            sum += probability(logits, token, args->experts, i % args->experts);
            for (int64_t c = 0; c < args->top_k; c++)
                chosen += args->choices[token * args->top_k + c] == i % args->experts;
        }
        expect_element(load, i, chosen, 0);
        expect_element(importance, i, sum, 1e-5);
    }
}

/* The gates and importance serve as their own gradients. */
static void check_route_backward(array logits, const bt_route_args *f)
{
    const array d_logits = copy_of(logits);
    const bt_route_backward_args args = {f->type,       f->batch,      f->sequence,    f->experts,
                                         f->top_k,      f->logits,     f->choices,     f->gates,
                                         f->importance, d_logits.data, .gate_scale = 0};
    RUN(route_backward, &args, 0);
    for (int64_t i = 0; i < logits.count; i += 7) {
        const int64_t token = i / f->experts, own = i % f->experts;
        const double p = probability(logits, token, f->experts, own);
        double expected = 0, own_gate = 0;
        for (int64_t e = 0; e < f->experts; e++)
            expected += f->importance[token / f->sequence * f->experts + e] *
                        probability(logits, token, f->experts, e) * ((e == own) - p);
        const int64_t first = token * f->top_k;
        for (int64_t c = first; c < first + f->top_k; c++)
            own_gate += f->choices[c] == own ? f->gates[c] : 0;
        for (int64_t c = first; c < first + f->top_k; c++)
            expected += f->gates[c] * f->gates[c] * ((f->choices[c] == own) - own_gate);
        expect_element(d_logits, i, expected, 1e-5);
    }
}

static void routing_takes_the_greatest_logits(void **state)
{
    static const int64_t SIZES[][4] = {{1, 1, 1, 1}, {3, 37, 5, 2}, {2, 2, 256, 8}, {2, 9, 8, 8}};
    EACH_TYPE(type) {
        for (size_t i = 0; i < COUNT_OF(SIZES); i++) {
            const int64_t *s = SIZES[i], tokens = s[0] * s[1];
            const array logits = random_array(type, tokens * s[2]);
            const array gates = random_array(BT_REAL_F32, tokens * s[3]), choices = copy_of(gates);
            const array load = random_array(BT_REAL_F32, s[0] * s[2]), importance = copy_of(load);
            for (int64_t e = 0; e < s[2]; e++)
                set_element(logits, e, e % 2 ? 0.0f : -0.0f);
            const bt_route_args args = {
                type,           s[0],       s[1],         s[2],      s[3],
                logits.data,    gates.data, choices.data, load.data, importance.data,
                .gate_scale = 0};
            RUN(route, &args, 0);
            check_choices(logits, &args, gates);
            check_balance(logits, &args, load, importance);
            check_route_backward(logits, &args);
            free_arrays(state);
        }
    }
}

static void take_scores(const bt_route_args *args, const double *logits, double *scores)
{
    double sum = 0;
    for (int64_t e = 0; e < args->experts; e++)
        sum += exp(logits[e]);
    for (int64_t e = 0; e < args->experts; e++)
        scores[e] = exp(logits[e]) / (args->sigmoid ? 1 + exp(logits[e]) : sum);
}

static int64_t count_above(const double *x, int64_t count, double level)
{
    int64_t above = 0;
    for (int64_t i = 0; i < count; i++)
        above += x[i] > level;
    return above;
}

/* Turns scores into what the choice goes by. */
static void bias_and_limit(const bt_route_args *args, double *scores)
{
    for (int64_t e = 0; args->bias && e < args->experts; e++)
        scores[e] += args->bias[e];
    if (!args->groups)
        return;
    const int64_t size = args->experts / args->groups;
    double best_two[BT_MAX_EXPERT_GROUPS] = {0};
    for (int64_t e = 0; e < args->experts; e++)
        if (count_above(scores + e / size * size, size, scores[e]) < 2)
            best_two[e / size] += scores[e];
    for (int64_t e = 0; e < args->experts; e++)
        if (count_above(best_two, args->groups, best_two[e / size]) >= args->top_groups)
            scores[e] = -INFINITY;
}

/* Gives one token's gates and importance, and returns their sum as weighted by the gradients. */
static double routed(const bt_route_args *args, const bt_route_backward_args *backward,
                     const double *logits, double *gates, double *shares)
{
    double all = 0, chosen = 0, total = 0;
    take_scores(args, logits, shares);
    for (int64_t e = 0; e < args->experts; e++)
        all += shares[e];
    for (int64_t c = 0; c < args->top_k; c++)
        chosen += shares[args->choices[c]];
    for (int64_t c = 0; c < args->top_k; c++) {
        gates[c] = args->gate_scale * shares[args->choices[c]] / (args->unnormalized ? 1 : chosen);
        total += gates[c] * backward->d_gates[c];
    }
    for (int64_t e = 0; e < args->experts; e++)
        total += (shares[e] /= all) * backward->d_importance[e];
    return total;
}

/* One token, whose gradient is checked by central differences. */
static void check_routing_variant(bt_route_args args, bool biased)
{
    const int64_t experts = args.experts, top_k = args.top_k;
    const array logits = random_array(BT_REAL_F32, experts), d_logits = copy_of(logits);
    const array gates = random_array(BT_REAL_F32, top_k), importance = copy_of(logits);
    args.batch = args.sequence = 1;
    args.logits = logits.data, args.gates = gates.data, args.importance = importance.data;
    args.choices = copy_of(gates).data, args.load = copy_of(logits).data;
    args.bias = biased ? random_array(BT_REAL_F32, experts).data : NULL;
    const bt_route_backward_args backward = {BT_REAL_F32,
                                             1,
                                             1,
                                             experts,
                                             top_k,
                                             logits.data,
                                             args.choices,
                                             copy_of(gates).data,
                                             random_array(BT_REAL_F32, experts).data,
                                             d_logits.data,
                                             args.unnormalized,
                                             args.sigmoid,
                                             args.gate_scale};
    RUN(route, &args, 0);
    RUN(route_backward, &backward, 0);

    double x[BT_MAX_EXPERTS] = {0}, scores[BT_MAX_EXPERTS] = {0}, exact[BT_MAX_TOP_K] = {0};
    for (int64_t e = 0; e < experts; e++)
        x[e] = element(logits, e);
    take_scores(&args, x, scores);
    bias_and_limit(&args, scores);
    for (int64_t c = 0; c < top_k; c++)
        assert_int_equal(count_above(scores, experts, scores[args.choices[c]]), c);
    routed(&args, &backward, x, exact, scores);
    for (int64_t c = 0; c < top_k; c++)
        expect_element(gates, c, exact[c], 1e-6);
    for (int64_t e = 0; e < experts; e++)
        expect_element(importance, e, scores[e], 1e-6);
    for (int64_t i = 0; i < top_k + 5; i++) {
        const int64_t e = i < top_k ? args.choices[i] : i * 7 % experts;
        x[e] += 1e-5;
        const double above = routed(&args, &backward, x, exact, scores);
        x[e] -= 2e-5;
        const double below = routed(&args, &backward, x, exact, scores);
        x[e] += 1e-5;
        expect_element(d_logits, e, (above - below) / 2e-5, 2e-6);
    }
}

static void routing_takes_sigmoids_a_bias_groups_and_a_scale(void **state)
{
    /* experts, top_k, groups, top_groups */
    static const int64_t SIZES[][4] = {{5, 2}, {1024, 16}, {256, 8, 8, 4}, {18, 3, 6, 1}};
    for (size_t i = 0; i < 8 * COUNT_OF(SIZES); i++) {
        const int64_t *s = SIZES[i / 8];
        check_routing_variant((bt_route_args){.experts = s[0],
                                              .top_k = s[1],
                                              .groups = s[2],
                                              .top_groups = s[3],
                                              .unnormalized = i & 1,
                                              .sigmoid = i & 2,
                                              .gate_scale = 2.5f},
                              i & 4);
        free_arrays(state);
    }
    const bt_route_args uneven = {.experts = 7, .top_k = 1, .groups = 2, .top_groups = 1};
    assert_non_null(bt_cpu_route(&uneven, &(bt_launch){.workers = 1}));
}

typedef struct {
    array found;
    double *exact;
} result;

typedef struct {
    bt_experts_args args;
    array x, dy, up, down;
    result y, dx, d_gates, d_up, d_down, d_up_bias, d_down_bias;
} mixture;

/* With `adds`, the expected values start from what the array holds. */
static result make_result(bt_real type, int64_t count, bool adds)
{
    const result r = {random_array(type, count), zeroed(count * sizeof(double))};
    for (int64_t i = 0; i < count && adds; i++)
        r.exact[i] = element(r.found, i);
    return r;
}

/* One hidden unit's share of every result. */
static void add_unit(const mixture *m, int64_t choice, int64_t expert, int64_t unit)
{
    const int64_t width = m->args.width, hidden = m->args.hidden;
    const int64_t token = choice / m->args.top_k * width, up = (expert * hidden + unit) * 2 * width;
    const int64_t down = expert * width * hidden + unit;
    const double gate = m->args.gates[choice];
    const int64_t pair = up / width;
    const float *bias = m->args.up_bias;
    double a = bias ? bias[pair] : 0, b = bias ? bias[pair + 1] : 0, g = 0;
    for (int64_t i = 0; i < width; i++) {
        a += element(m->up, up + i) * element(m->x, token + i);
        b += element(m->up, up + width + i) * element(m->x, token + i);
        g += element(m->down, down + i * hidden) * element(m->dy, token + i);
    }
    static const bt_activate FUNCTIONS[] = {BT_ACTIVATE_SWIGLU, BT_ACTIVATE_CLAMPED_SWIGLU,
                                            BT_ACTIVATE_GEGLU_TANH};
    const bt_activate f = FUNCTIONS[m->args.activation];
    const double h = activation_of(f, a) * up_of(f, b);
    const double da = gate * g * up_of(f, b) * slope_of(f, a);
    const double db = gate * g * activation_of(f, a) * up_slope_of(f, b);
    m->d_up_bias.exact[pair] += da;
    m->d_up_bias.exact[pair + 1] += db;
    m->d_gates.exact[choice] += g * h;
    for (int64_t i = 0; i < width; i++) {
        m->y.exact[token + i] += gate * h * element(m->down, down + i * hidden);
        m->dx.exact[token + i] += da * element(m->up, up + i) + db * element(m->up, up + width + i);
        m->d_down.exact[down + i * hidden] += gate * h * element(m->dy, token + i);
        m->d_up.exact[up + i] += da * element(m->x, token + i);
        m->d_up.exact[up + width + i] += db * element(m->x, token + i);
    }
}

static void add_down_bias(const mixture *m, int64_t choice, int64_t expert)
{
    const int64_t width = m->args.width, token = choice / m->args.top_k * width;
    for (int64_t i = 0; i < width; i++) {
        const double bias = m->args.down_bias ? m->args.down_bias[expert * width + i] : 0;
        m->y.exact[token + i] += m->args.gates[choice] * bias;
        m->d_gates.exact[choice] += element(m->dy, token + i) * bias;
        m->d_down_bias.exact[expert * width + i] +=
            m->args.gates[choice] * element(m->dy, token + i);
    }
}

static void expect_result(result r, bt_real type)
{
    double largest = 0;
    for (int64_t i = 0; i < r.found.count; i++)
        largest = fmax(largest, fabs(r.exact[i]));
    for (int64_t i = 0; i < r.found.count; i++)
        expect_element(r.found, i, r.exact[i], largest * (type == BT_REAL_F32 ? 3e-6 : 2e-2));
}

/* The choices are among 7 experts, and never the fourth. */
static void check_experts(bt_experts_args args, bool saves, bool biased, bool splits)
{
    const int64_t count = args.tokens * args.top_k, size = args.tokens * args.width;
    const int64_t weights = args.experts * args.width * args.hidden;
    int32_t *choices = zeroed(count * sizeof *choices);
    for (int64_t i = 0; i < count; i++) {
        choices[i] = (int32_t)((bt_random_key(5, i / args.top_k) % 6 + i % args.top_k) % 6);
        choices[i] += choices[i] >= 3;
    }
    mixture m = {args,
                 random_array(args.type, size),
                 random_array(args.type, size),
                 random_array(args.type, 2 * weights),
                 random_array(args.type, weights),
                 make_result(args.type, size, true),
                 make_result(args.type, size, false),
                 make_result(BT_REAL_F32, count, false),
                 make_result(BT_REAL_F32, 2 * weights, true),
                 make_result(BT_REAL_F32, weights, false),
                 make_result(BT_REAL_F32, 2 * args.experts * args.hidden, saves),
                 make_result(BT_REAL_F32, args.experts * args.width, !saves)};
    m.args.up_bias = biased ? random_array(BT_REAL_F32, m.d_up_bias.found.count).data : NULL;
    m.args.down_bias = biased ? random_array(BT_REAL_F32, m.d_down_bias.found.count).data : NULL;
    m.args.x = m.x.data;
    m.args.gates = random_array(BT_REAL_F32, count).data;
    m.args.choices = choices;
    m.args.up = m.up.data;
    m.args.down = m.down.data;
    m.args.saved = saves ? random_array(args.type, count * args.hidden * 2).data : NULL;
    m.args.addend = m.args.y = m.y.found.data;
    bt_experts_backward_args backward = {m.args,
                                         m.dy.data,
                                         m.dx.found.data,
                                         m.d_gates.found.data,
                                         m.d_up.found.data,
                                         m.d_down.found.data,
                                         m.d_up.found.data,
                                         NULL,
                                         m.d_up_bias.found.data,
                                         m.d_down_bias.found.data,
                                         saves ? m.d_up_bias.found.data : NULL,
                                         saves ? NULL : m.d_down_bias.found.data,
                                         .d_pairs = NULL};
    RUN(experts, &m.args, bt_experts_workspace(&m.args, BT_TARGET_CPU));
    if (splits) {
        backward.d_up = NULL;
        backward.d_pairs =
            random_array(args.type, bt_experts_backward_rows(&args) * 2 * args.hidden).data;
    }
    RUN(experts_backward, &backward, bt_experts_backward_workspace(&backward, BT_TARGET_CPU));
    if (splits) {
        args.x = m.x.data;
        args.choices = choices;
        const bt_experts_backward_args late = {args, .d_up = m.d_up.found.data,
                                               .d_up_addend = m.d_up.found.data,
                                               .d_pairs = backward.d_pairs};
        RUN(experts_backward, &late, bt_experts_backward_workspace(&late, BT_TARGET_CPU));
    }

    for (int64_t choice = 0; choice < count; choice++) {
        const int64_t expert = choices[choice] - args.first;
        if (expert < 0 || expert >= args.experts)
            continue;
        add_down_bias(&m, choice, expert);
        for (int64_t unit = 0; unit < args.hidden; unit++)
            add_unit(&m, choice, expert, unit);
    }
    const result results[] = {m.y, m.dx, m.d_gates, m.d_up, m.d_down, m.d_up_bias, m.d_down_bias};
    for (size_t i = 0; i < COUNT_OF(results); i++)
        expect_result(results[i], args.type);
}

static void experts_match_their_definition(void **state)
{
    /* tokens, width, hidden, top_k, first, experts */
    static const int64_t SIZES[][6] = {
        {1, 1, 1, 1, 0, 7}, {210, 19, 13, 2, 0, 7}, {9, 5, 530, 3, 2, 3}, {40, 8, 8, 4, 5, 1}};
    EACH_TYPE(type) {
        for (size_t i = 0; i < 2 * COUNT_OF(SIZES); i++) {
            const int64_t *s = SIZES[i / 2];
            check_experts((bt_experts_args){.type = type,
                                            .tokens = s[0],
                                            .width = s[1],
                                            .hidden = s[2],
                                            .top_k = s[3],
                                            .first = s[4],
                                            .experts = s[5]},
                          i % 2, false, false);
            free_arrays(state);
        }
    }
}

/* In fp32 alone: bf16's rounding could carry a value across the clamp, where the slope jumps. */
static void experts_take_biases_and_other_activations(void **state)
{
    for (int i = 0; i < 12; i++) {
        check_experts((bt_experts_args){.tokens = 70,
                                        .width = 19,
                                        .hidden = 13,
                                        .top_k = 2,
                                        .first = 1,
                                        .experts = i == 2 ? BT_MAX_EXPERTS : 5,
                                        .activation = i / 4,
                                        .limit = SWIGLU_LIMIT},
                      i & 1, i & 2, false);
        free_arrays(state);
    }
}

static void a_later_call_can_make_the_up_gradient(void **state)
{
    EACH_TYPE(type) {
        for (int i = 0; i < 4; i++) {
            check_experts((bt_experts_args){.type = type,
                                            .tokens = 210,
                                            .width = 19,
                                            .hidden = 13,
                                            .top_k = 2,
                                            .experts = 7},
                          i & 1, i & 2, true);
            free_arrays(state);
        }
    }
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(routing_takes_the_greatest_logits),
        KERNEL_TEST(routing_takes_sigmoids_a_bias_groups_and_a_scale),
        KERNEL_TEST(experts_match_their_definition),
        KERNEL_TEST(experts_take_biases_and_other_activations),
        KERNEL_TEST(a_later_call_can_make_the_up_gradient),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
