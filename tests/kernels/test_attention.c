#include "tests/kernels/support.h"

#include <string.h>

enum { MAX_SEQUENCE = 128 };

/* One array holds q, k and v: packed as a model packs them, or one after another. */
typedef struct {
    bt_attention_backward_args args;
    int64_t keys, value_width, k_start, v_start;
    array packed, d_packed, out, d_out, logsumexp, d_sinks;
    double *expected_out, *expected_d_packed, *expected_logsumexp, *expected_d_sinks;
} problem;

static void unpack(const problem *p, array packed, bt_heads *q, bt_heads *k, bt_heads *v)
{
    const bt_attention_args *a = &p->args.forward;
    const int64_t bytes = bt_real_bytes(a->type);
    const int64_t stride = (a->group + 1) * a->width + p->value_width;
    *q = *k = *v = (bt_heads){packed.data, a->heads * stride, stride};
    if (a->key_sequence) {
        *q = (bt_heads){packed.data, a->heads * a->group * a->width, a->group * a->width};
        *k = (bt_heads){NULL, a->heads * a->width, a->width};
        *v = (bt_heads){NULL, a->heads * p->value_width, p->value_width};
    }
    k->data = (char *)packed.data + p->k_start * bytes;
    v->data = (char *)packed.data + p->v_start * bytes;
}

static problem random_problem(bt_attention_args a)
{
    problem p = {.keys = a.key_sequence ? a.key_sequence : a.sequence,
                 .value_width = a.value_width ? a.value_width : a.width};
    const int64_t rows = a.batch * a.sequence * a.heads, key_rows = a.batch * p.keys * a.heads;
    p.k_start = (a.key_sequence ? rows : 1) * a.group * a.width;
    p.v_start = p.k_start + (a.key_sequence ? key_rows : 1) * a.width;
    p.packed =
        random_array(a.type, rows * a.group * a.width + key_rows * (a.width + p.value_width));
    p.out = random_array(a.type, rows * a.group * p.value_width);
    p.logsumexp = random_array(BT_REAL_F32, rows * a.group);
    p.d_packed = random_array(a.type, p.packed.count);
    p.d_out = random_array(a.type, p.out.count);
    p.expected_out = zeroed(p.out.count * sizeof(double));
    p.expected_d_packed = zeroed(p.packed.count * sizeof(double));
    p.expected_logsumexp = zeroed(p.logsumexp.count * sizeof(double));
    p.expected_d_sinks = zeroed(a.heads * a.group * sizeof(double));
    if (a.sinks) {
        p.d_sinks = random_array(BT_REAL_F32, a.heads * a.group);
        p.args.d_sinks_addend = p.args.d_sinks = p.d_sinks.data;
        p.args.d_logsumexp = random_array(BT_REAL_F32, p.logsumexp.count).data;
    }
    for (int64_t i = 0; i < p.d_sinks.count; i++)
        p.expected_d_sinks[i] = element(p.d_sinks, i);
    a.scale = 1 / sqrtf(a.width);
    a.out = p.out.data;
    a.logsumexp = p.logsumexp.data;
    p.args.forward = a;
    unpack(&p, p.packed, &p.args.forward.q, &p.args.forward.k, &p.args.forward.v);
    unpack(&p, p.d_packed, &p.args.dq, &p.args.dk, &p.args.dv);
    p.args.d_out = p.d_out.data;
    return p;
}

static double dot(array x, int64_t i, array y, int64_t j, int64_t width)
{
    double sum = 0;
    for (int64_t d = 0; d < width; d++)
        sum += element(x, i + d) * element(y, j + d);
    return sum;
}

static void add_row(double *to, double factor, array x, int64_t i, int64_t width)
{
    for (int64_t d = 0; d < width; d++)
        to[d] += factor * element(x, i + d);
}

static int64_t place(bt_heads heads, int64_t token, int64_t head)
{
    return token * heads.token_stride + head * heads.head_stride;
}

/* Adds the part of one query, counted as `logsumexp` is, to the expected values. */
static void reference_row(problem *p, int64_t row)
{
    const bt_attention_args *a = &p->args.forward;
    const int64_t line = row / a->sequence % (a->heads * a->group), head = line / a->group;
    const int64_t sample = row / a->sequence / a->heads / a->group, width = a->width;
    const int64_t token = sample * a->sequence + row % a->sequence, value_width = p->value_width;
    const int64_t own = row % a->sequence + a->query_offset;
    const int64_t q = place(a->q, token, head) + line % a->group * width;
    const int64_t out = (token * a->heads * a->group + line) * value_width;
    const int64_t end = a->causal ? own + 1 : p->keys;
    int64_t first = a->positions ? own - a->positions[token] : 0;
    first = a->window && end - first > a->window ? end - a->window : first;
    const float rate = a->dropout.rate, cap = a->soft_cap;
    const uint64_t key = rate > 0 ? bt_dropout_line_key(&a->dropout, sample, line << 32 | own) : 0;

    double terms[MAX_SEQUENCE], slopes[MAX_SEQUENCE], kept[MAX_SEQUENCE];
    const double sink = a->sinks ? exp((double)a->sinks[line]) : 0;
    double sum = sink;
    for (int64_t j = first; j < end; j++) {
        const int64_t k = p->k_start + place(a->k, sample * p->keys + j, head);
        const double score = a->scale * dot(p->packed, q, p->packed, k, width);
        sum += terms[j] = exp(cap > 0 ? cap * tanh(score / cap) : score);
        slopes[j] = cap > 0 ? a->scale / pow(cosh(score / cap), 2) : a->scale;
        kept[j] = (bt_random_bits(key, j) >= bt_dropout_threshold(rate)) / (1. - rate);
    }
    p->expected_logsumexp[row] = log(sum);
    const double d_logsumexp = p->args.d_logsumexp ? p->args.d_logsumexp[row] : 0;
    const double delta = dot(p->out, out, p->d_out, out, value_width); /* of `out` as stored */
    p->expected_d_sinks[line] += sink / sum * (d_logsumexp - delta);
    for (int64_t j = first; j < end; j++) {
        const int64_t k = p->k_start + place(a->k, sample * p->keys + j, head);
        const int64_t v = p->v_start + place(a->v, sample * p->keys + j, head);
        const double weight = terms[j] / sum * kept[j];
        const double d_weight = dot(p->d_out, out, p->packed, v, value_width);
        const double d_score =
            slopes[j] * terms[j] / sum * (d_weight * kept[j] - delta + d_logsumexp);
        add_row(p->expected_out + out, weight, p->packed, v, value_width);
        add_row(p->expected_d_packed + v, weight, p->d_out, out, value_width);
        add_row(p->expected_d_packed + k, d_score, p->packed, q, width);
        add_row(p->expected_d_packed + q, d_score, p->packed, k, width);
    }
}

static void expect_all(array x, const double *expected, double tolerance)
{
    for (int64_t i = 0; i < x.count; i++)
        expect_element(x, i, expected[i], tolerance);
}

static problem check(bt_attention_args a)
{
    problem p = random_problem(a);
    RUN(attention, &p.args.forward, bt_attention_workspace(&p.args.forward, BT_TARGET_CPU));
    RUN(attention_backward, &p.args, bt_attention_backward_workspace(&p.args, BT_TARGET_CPU));
    for (int64_t row = 0; row < p.logsumexp.count; row++)
        reference_row(&p, row);
    expect_all(p.out, p.expected_out, 4e-6);
    expect_all(p.logsumexp, p.expected_logsumexp, 4e-6);
    expect_all(p.d_packed, p.expected_d_packed, 2e-5);
    expect_all(p.d_sinks, p.expected_d_sinks, 1e-4);
    return p;
}

static bt_attention_args sized(bt_real type, int batch, int sequence, int heads, int group,
                               int width)
{
    return (bt_attention_args){.type = type,
                               .batch = batch,
                               .sequence = sequence,
                               .heads = heads,
                               .group = group,
                               .width = width,
                               .causal = true};
}

static void awkward_sizes_match_the_definition(void **state)
{
    EACH_TYPE(type) {
        const bt_attention_args cases[] = {sized(type, 1, 1, 1, 1, 1), sized(type, 2, 101, 2, 3, 7),
                                           sized(type, 9, 35, 4, 1, 32),
                                           sized(type, 1, 50, 1, 2, 256)};
        for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
            bt_attention_args a = cases[i / 2];
            a.causal = i % 2;
            check(a);
            free_arrays(state);
        }
    }
}

static void documents_and_dropout_mask_the_weights(void **state)
{
    (void)state;
    int32_t positions[2 * MAX_SEQUENCE];
    for (int i = 0; i < 2 * MAX_SEQUENCE; i++)
        positions[i] = i < MAX_SEQUENCE ? i % 90 : (i - MAX_SEQUENCE) % 7;
    bt_attention_args a = sized(BT_REAL_F32, 2, MAX_SEQUENCE, 2, 2, 20);
    a.positions = positions;
    a.dropout = (bt_dropout_mask){0.3f, 5, (const uint64_t[]){11, 12}};
    check(a);
}

/* The first 62 products are huge and cancel, so key j scores 2048 + j. */
static void huge_scores_keep_their_differences(void **state)
{
    (void)state;
    enum { TOKENS = 5, WIDTH = 64, PAIRS = 31 };
    problem p = random_problem(sized(BT_REAL_F32, 1, TOKENS, 1, 1, WIDTH));
    float(*qkv)[3][WIDTH] = p.packed.data;
    for (int j = 0; j < TOKENS; j++) {
        float *q = qkv[j][0], *k = qkv[j][1];
        for (int d = 0; d < PAIRS; d++) {
            q[d] = 3001, q[PAIRS + d] = -3001;
            k[d] = k[PAIRS + d] = k[d] + 100;
        }
        q[WIDTH - 2] = k[WIDTH - 2] = 128;
        q[WIDTH - 1] = 8, k[WIDTH - 1] = (float)j;
    }
    RUN(attention, &p.args.forward, bt_attention_workspace(&p.args.forward, BT_TARGET_CPU));
    double sum = 0, weighted = 0;
    for (int j = 0; j < TOKENS; j++) {
        sum += exp(j);
        weighted += exp(j) * qkv[j][2][0];
        expect_element(p.out, (int64_t)j * WIDTH, weighted / sum, 4e-6);
    }
}

/* The last sink is far above every score. */
static const float SINKS[] = {-1, 0, 2.5f, 4, -30, 30};

/* Each bit of `features` adds one. */
static bt_attention_args with_features(bt_attention_args a, int features)
{
    a.window = features & 1 ? 19 : 0;
    a.soft_cap = features & 2 ? 1.5f : 0;
    a.sinks = features & 4 ? SINKS : NULL;
    a.value_width = features & 8 ? a.width * 2 / 3 : 0;
    return a;
}

static const int FEATURES[] = {0, 1, 2, 4, 8, 15};

static void windows_caps_sinks_and_narrow_values_match_the_definition(void **state)
{
    EACH_TYPE(type) {
        for (size_t i = 1; i < COUNT_OF(FEATURES); i++) {
            check(with_features(sized(type, 2, 101, 2, 3, 24), FEATURES[i]));
            free_arrays(state);
        }
    }
}

static void queries_may_stand_anywhere_among_more_keys(void **state)
{
    enum { QUERIES = 37 };
    int32_t positions[2 * QUERIES];
    for (int offset = 0; offset <= 90; offset += 45) {
        bt_attention_args a = with_features(sized(BT_REAL_F32, 2, QUERIES, 2, 3, 10), offset % 16);
        a.key_sequence = 90 + QUERIES;
        a.query_offset = offset;
        for (int i = 0; i < 2 * QUERIES; i++)
            positions[i] = (offset + i % QUERIES) % 56;
        a.positions = positions;
        a.dropout = (bt_dropout_mask){0.3f, 5, (const uint64_t[]){11, 12}};
        check(a);
        free_arrays(state);
    }
    bt_attention_args cross = sized(BT_REAL_F32, 2, QUERIES, 1, 2, 10);
    cross.key_sequence = 5;
    assert_non_null(bt_cpu_attention(&cross, &(bt_launch){.workers = 1}));
    cross.causal = false;
    check(cross);
}

static void check_decoding(bt_real type, int features)
{
    enum { TOKENS = 41, FIRST_CALL = 38, HEADS = 2, GROUP = 3, WIDTH = 21 };
    int32_t positions[TOKENS], starts[TOKENS], pages[] = {1, 4, 0, 3};
    for (int i = 0; i < TOKENS; i++)
        positions[i] = i, starts[i] = 1;
    const problem p = check(with_features(sized(type, 1, TOKENS, HEADS, GROUP, WIDTH), features));
    const bt_attention_args *a = &p.args.forward;
    const array cache = random_array(type, 5 * HEADS * BT_PAGE_TOKENS * (WIDTH + p.value_width));
    bt_paged_attention_args args = {
        type,           FIRST_CALL,
        HEADS,          GROUP,
        WIDTH,          a->scale,
        positions,      starts,
        pages,          a->q,
        a->k,           a->v,
        cache.data,     memset(p.out.data, 0xff, p.out.count * bt_real_bytes(type)),
        a->value_width, a->window,
        a->soft_cap,    a->sinks};
    RUN(paged_attention, &args, 0);

    const int64_t done = FIRST_CALL * bt_real_bytes(type);
    const array rest = {.data = (char *)p.packed.data + done * a->q.token_stride};
    unpack(&p, rest, &args.q, &args.k, &args.v);
    args.tokens = TOKENS - FIRST_CALL;
    args.positions += FIRST_CALL;
    args.out = (char *)args.out + done * HEADS * GROUP * p.value_width;
    RUN(paged_attention, &args, 0);
    expect_all(p.out, p.expected_out, 4e-6);
}

static void decoding_in_two_calls_matches_causal_attention(void **state)
{
    (void)state;
    EACH_TYPE(type)
        for (size_t i = 0; i < COUNT_OF(FEATURES); i++)
            check_decoding(type, FEATURES[i]);
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(awkward_sizes_match_the_definition),
        KERNEL_TEST(documents_and_dropout_mask_the_weights),
        KERNEL_TEST(huge_scores_keep_their_differences),
        KERNEL_TEST(windows_caps_sinks_and_narrow_values_match_the_definition),
        KERNEL_TEST(queries_may_stand_anywhere_among_more_keys),
        KERNEL_TEST(decoding_in_two_calls_matches_causal_attention),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
