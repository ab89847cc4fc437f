/* The variants of RoPE, alone and fused with QK norm. */
#include "tests/kernels/support.h"

enum { TOKENS = 9, HEADS = 2, MEMBERS = 3, WIDTH = 54, ROWS = TOKENS * HEADS * MEMBERS };
static const int32_t POSITIONS[TOKENS] = {0, 1, 2, 3, 50, 700, 0, 9001, 12};

static const bt_rope_args VARIANTS[] = {
    {.magnitude = 1.25f},
    {.rotary_width = 18},
    {.interleaved = true},
    {.rotary_width = 38, .rotary_start = 16, .interleaved = true, .magnitude = .75f},
    {.rotary_width = 2, .rotary_start = 7},
};

static bt_rope_args completed(bt_rope_args args, array x, array y)
{
    args.type = x.type;
    args.tokens = TOKENS, args.heads = HEADS, args.members = MEMBERS, args.width = WIDTH;
    args.rotated = MEMBERS - 1;
    args.positions = POSITIONS, args.x = x.data, args.y = y.data;
    for (int i = 0; i < WIDTH / 2; i++)
        args.frequencies[i] = powf(.8f, (float)i);
    return args;
}

static void read_row(array x, int row, double *to)
{
    for (int i = 0; i < WIDTH; i++)
        to[i] = element(x, row * WIDTH + i);
}

static void rotate_row(const bt_rope_args *args, int row, int direction, double *x)
{
    const int64_t half = (args->rotary_width ? args->rotary_width : WIDTH) / 2;
    const double magnitude = args->magnitude ? args->magnitude : 1;
    const int32_t position = POSITIONS[row / MEMBERS / HEADS];
    for (int i = 0; i < half && row % MEMBERS < args->rotated; i++) {
        double *a = x + args->rotary_start + (args->interleaved ? 2 * i : i);
        double *b = a + (args->interleaved ? 1 : half), first = *a;
        const double angle = (float)(direction * position) * args->frequencies[i];
        *a = magnitude * (first * cos(angle) - *b * sin(angle));
        *b = magnitude * (*b * cos(angle) + first * sin(angle));
    }
}

static void expect_row(array x, int row, const double *expected, double tolerance)
{
    for (int i = 0; i < WIDTH; i++)
        expect_element(x, row * WIDTH + i, expected[i], tolerance);
}

static void each_variant_rotates_its_own_pairs(void **state)
{
    (void)state;
    EACH_TYPE(type) {
        for (size_t i = 0; i < 2 * COUNT_OF(VARIANTS); i++) {
            const array x = random_array(type, ROWS * WIDTH), before = copy_of(x);
            const array y = i % 2 ? x : random_array(type, x.count);
            bt_rope_args args = completed(VARIANTS[i / 2], x, y);
            args.inverse = i % 2;
            RUN(rope, &args, 0);
            for (int row = 0; row < ROWS; row++) {
                double expected[WIDTH];
                read_row(before, row, expected);
                rotate_row(&args, row, args.inverse ? -1 : 1, expected);
                expect_row(y, row, expected, 1e-6);
            }
        }
    }
}

/* Turns a row of x into y and one of dy into dx, and adds to the norm weight's gradient. */
static void reference_row(const bt_qk_norm_rope_args *args, int row, double *x, double *dy,
                          double *d_weight)
{
    const float *weight = args->weights[row % MEMBERS];
    double squares = 0, slope = 0;
    for (int i = 0; i < WIDTH; i++)
        squares += x[i] * x[i];
    const double scale = 1 / sqrt(squares / WIDTH + args->epsilon);
    rotate_row(&args->rope, row, -1, dy);
    for (int i = 0; i < WIDTH; i++) {
        d_weight[i] += dy[i] * x[i] * scale;
        dy[i] *= weight[i] + args->weight_offset;
        slope += dy[i] * x[i] * scale / WIDTH;
    }
    for (int i = 0; i < WIDTH; i++) {
        dy[i] = (dy[i] - x[i] * scale * slope) * scale;
        x[i] *= scale * (weight[i] + args->weight_offset);
    }
    rotate_row(&args->rope, row, 1, x);
}

static void check_qk_norm(bt_real type, bt_rope_args variant, float offset)
{
    const array x = random_array(type, ROWS * WIDTH), y = random_array(type, x.count);
    const array dy = random_array(type, x.count), dx = copy_of(dy);
    const array weights = random_array(BT_REAL_F32, 2 * WIDTH), d_weights = copy_of(weights);
    const bt_qk_norm_rope_backward_args args = {
        {completed(variant, x, y), .01f, {weights.data, (float *)weights.data + WIDTH}, offset},
        dx.data,
        dx.data,
        .d_weights = {d_weights.data, (float *)d_weights.data + WIDTH}};
    RUN(qk_norm_rope, &args.forward, 0);
    RUN(qk_norm_rope_backward, &args, 0);
    double sums[2][WIDTH] = {0}, values[WIDTH], gradients[WIDTH];
    for (int row = 0; row < ROWS; row++) {
        read_row(x, row, values);
        read_row(dy, row, gradients);
        if (row % MEMBERS < 2)
            reference_row(&args.forward, row, values, gradients, sums[row % MEMBERS]);
        expect_row(y, row, values, 4e-6);
        expect_row(dx, row, gradients, 4e-6);
    }
    expect_row(d_weights, 0, sums[0], 1e-5);
    expect_row(d_weights, 1, sums[1], 1e-5);
}

static void qk_norm_takes_each_variant_and_a_weight_offset(void **state)
{
    (void)state;
    EACH_TYPE(type)
        for (size_t i = 0; i < COUNT_OF(VARIANTS); i++)
            check_qk_norm(type, VARIANTS[i], (float)(i % 2));
}

static void a_rotary_part_outside_the_head_is_refused(void **state)
{
    (void)state;
    const array x = random_array(BT_REAL_F32, ROWS * WIDTH);
    const bt_rope_args args = completed((bt_rope_args){.rotary_start = 2}, x, x);
    assert_non_null(bt_cpu_rope(&args, &(bt_launch){.workers = 1}));
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(each_variant_rotates_its_own_pairs),
        KERNEL_TEST(qk_norm_takes_each_variant_and_a_weight_offset),
        KERNEL_TEST(a_rotary_part_outside_the_head_is_refused),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
