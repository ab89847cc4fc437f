#include "tests/kernels/support.h"

#include <string.h>

enum { MAX_SEQUENCE = 128 };

typedef struct {
    bt_attention_backward_args args;
    array packed, d_packed, out, d_out, logsumexp;
    double *expected_out, *expected_d_packed, *expected_logsumexp;
} problem;

static void unpack(const bt_attention_args *a, array packed, bt_heads *q, bt_heads *k, bt_heads *v)
{
    const int64_t stride = (a->group + 2) * a->width, bytes = a->width * bt_real_bytes(a->type);
    *q = *k = *v = (bt_heads){packed.data, a->heads * stride, stride};
    k->data = (char *)packed.data + a->group * bytes;
    v->data = (char *)k->data + bytes;
}

static problem random_problem(bt_attention_args a)
{
    const int64_t rows = a.batch * a.sequence * a.heads;
    problem p = {.packed = random_array(a.type, rows * (a.group + 2) * a.width),
                 .out = random_array(a.type, rows * a.group * a.width),
                 .logsumexp = random_array(BT_REAL_F32, rows * a.group)};
    p.d_packed = random_array(a.type, p.packed.count);
    p.d_out = random_array(a.type, p.out.count);
    p.expected_out = zeroed(p.out.count * sizeof(double));
    p.expected_d_packed = zeroed(p.packed.count * sizeof(double));
    p.expected_logsumexp = zeroed(p.logsumexp.count * sizeof(double));
    a.scale = 1 / sqrtf(a.width);
    a.out = p.out.data;
    a.logsumexp = p.logsumexp.data;
    unpack(&a, p.packed, &a.q, &a.k, &a.v);
    unpack(&a, p.d_packed, &p.args.dq, &p.args.dk, &p.args.dv);
    p.args.forward = a;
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

/* Adds the part of one query, counted as `logsumexp` are, to the expected values. */
static void reference_row(problem *p, int64_t row)
{
    const bt_attention_args *a = &p->args.forward;
    const int64_t query = row % a->sequence, line = row / a->sequence % (a->heads * a->group);
    const int64_t sample = row / a->sequence / a->heads / a->group, width = a->width;
    const int64_t token = sample * a->sequence + query, stride = a->q.token_stride;
    const int64_t head = sample * a->sequence * stride + line / a->group * a->q.head_stride;
    const int64_t q = head + query * stride + line % a->group * width, k = head + a->group * width;
    const int64_t out = (token * a->heads * a->group + line) * width, v = k + width;
    const int64_t first = a->positions ? query - a->positions[token] : 0;
    const int64_t end = a->causal ? query + 1 : a->sequence;
    const float rate = a->dropout.rate;
    const uint64_t key =
        rate > 0 ? bt_dropout_line_key(&a->dropout, sample, line << 32 | query) : 0;

    double terms[MAX_SEQUENCE], kept[MAX_SEQUENCE], sum = 0;
    for (int64_t j = first; j < end; j++) {
        sum += terms[j] = exp(a->scale * dot(p->packed, q, p->packed, k + j * stride, width));
        kept[j] = (bt_random_bits(key, j) >= bt_dropout_threshold(rate)) / (1. - rate);
    }
    p->expected_logsumexp[row] = log(sum);
    const double delta = dot(p->out, out, p->d_out, out, width); /* of `out` as it was stored */
    for (int64_t j = first; j < end; j++) {
        const double weight = terms[j] / sum * kept[j];
        const double d_weight = dot(p->d_out, out, p->packed, v + j * stride, width);
        const double d_score = a->scale * terms[j] / sum * (d_weight * kept[j] - delta);
        add_row(p->expected_out + out, weight, p->packed, v + j * stride, width);
        add_row(p->expected_d_packed + v + j * stride, weight, p->d_out, out, width);
        add_row(p->expected_d_packed + k + j * stride, d_score, p->packed, q, width);
        add_row(p->expected_d_packed + q, d_score, p->packed, k + j * stride, width);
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

static void decoding_in_two_calls_matches_causal_attention(void **state)
{
    (void)state;
    enum { TOKENS = 41, FIRST_CALL = 38, HEADS = 2, GROUP = 3, WIDTH = 21 };
    int32_t positions[TOKENS], starts[TOKENS], pages[] = {1, 4, 0, 3};
    for (int i = 0; i < TOKENS; i++)
        positions[i] = i, starts[i] = 1;
    EACH_TYPE(type) {
        const problem p = check(sized(type, 1, TOKENS, HEADS, GROUP, WIDTH));
        const bt_attention_args *a = &p.args.forward;
        bt_paged_attention_args args = {
            type,
            FIRST_CALL,
            HEADS,
            GROUP,
            WIDTH,
            a->scale,
            positions,
            starts,
            pages,
            a->q,
            a->k,
            a->v,
            random_array(type, 5 * HEADS * BT_PAGE_TOKENS * 2 * WIDTH).data,
            memset(p.out.data, 0xff, p.out.count * bt_real_bytes(type))};
        RUN(paged_attention, &args, 0);

        const int64_t done = FIRST_CALL * bt_real_bytes(type);
        const array rest = {.data = (char *)p.packed.data + done * a->q.token_stride};
        unpack(a, rest, &args.q, &args.k, &args.v);
        args.tokens = TOKENS - FIRST_CALL;
        args.positions += FIRST_CALL;
        args.out = (char *)args.out + done * HEADS * GROUP * WIDTH;
        RUN(paged_attention, &args, 0);
        expect_all(p.out, p.expected_out, 4e-6);
    }
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(awkward_sizes_match_the_definition),
        KERNEL_TEST(documents_and_dropout_mask_the_weights),
        KERNEL_TEST(decoding_in_two_calls_matches_causal_attention),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
