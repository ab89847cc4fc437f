#include "tests/kernels/support.h"

enum { COUNT = 9001 }; /* enough for threads, and no whole number of vectors */

static void check_activation(bt_real type, bt_activate function)
{
    const int64_t spread = bt_inputs_per_output(function);
    const array x = random_array(type, COUNT * spread), dx = copy_of(x);
    const array y = random_array(type, COUNT), dy = random_array(type, COUNT);
    for (int64_t i = 0; i < 400; i++)
        set_element(x, i * spread, (i % 2 ? 1 : -1) * powf(1.03f, i));
    set_element(x, 400 * spread, NAN);
    if (spread == 2)
        set_element(x, 801, 1);
    RUN(activation, (&(bt_activation_args){type, function, COUNT, x.data, y.data, SWIGLU_LIMIT}),
        0);
    RUN(activation_backward,
        (&(bt_activation_backward_args){type, function, COUNT, dy.data, x.data, dx.data,
                                        SWIGLU_LIMIT}),
        0);
    for (int64_t i = 0; i < COUNT; i++) {
        const double in = element(x, spread * i),
                     up = spread == 2 ? up_of(function, element(x, 2 * i + 1)) : 1;
        const double value = activation_of(function, in), tolerance = 5e-7 * (1 + fabs(value));
        expect_element(y, i, value * up, tolerance);
        expect_element(dx, spread * i, element(dy, i) * up * slope_of(function, in),
                       4e-6 + 1e-9 * (isnan(in) ? 0 : fabs(in)));
        if (spread == 2)
            expect_element(dx, 2 * i + 1,
                           element(dy, i) * value * up_slope_of(function, element(x, 2 * i + 1)),
                           tolerance);
    }
}

static void activations_hold_for_large_arguments_and_keep_nan(void **state)
{
    (void)state;
    EACH_TYPE(type)
        EACH_ACTIVATION(function)
            check_activation(type, function);
}

static void scaling_converts_between_any_types(void **state)
{
    (void)state;
    EACH_TYPE(from) {
        EACH_TYPE(to) {
            const array x = random_array(from, COUNT), y = random_array(to, COUNT),
                        before = copy_of(y);
            set_element(x, 5, NAN);
            RUN(scale,
                (&(bt_scale_args){from, to, COUNT, x.data, 3, &(float){.5f}, y.data, y.data}), 0);
            for (int64_t i = 0; i < COUNT; i++)
                expect_element(y, i, 1.5 * element(x, i) + element(before, i), 3e-7);
        }
    }
}

static void a_cast_rounds_ties_to_even(void **state)
{
    (void)state;
    const float x[] = {0x1.01p0f, 0x1.03p0f, -0x1.0102p0f};
    const array y = random_array(BT_REAL_BF16, 3);
    RUN(scale, (&(bt_scale_args){BT_REAL_F32, BT_REAL_BF16, 3, x, 1, NULL, NULL, y.data}), 0);
    assert_true(element(y, 0) == 1 && element(y, 1) == 0x1.04p0 && element(y, 2) == -0x1.02p0);
}

static void filling_follows_its_formula(void **state)
{
    (void)state;
    EACH_TYPE(type) {
        const array y = random_array(type, COUNT);
        RUN(fill, (&(bt_fill_args){type, COUNT, 77, 1, 2, 9, y.data}), 0);
        for (int64_t i = 0; i < COUNT; i++) {
            const uint64_t bits = bt_random_key(9, 77 + i);
            const double u = ldexp((bits >> 40) + 1, -24), v = ldexp(bits & 0xffffff, -24);
            expect_element(y, i, 1 + 2 * sqrt(-2 * log(u)) * cos(2 * M_PI * v), 2e-6);
        }
    }
}

static void dropout_follows_its_mask(void **state)
{
    (void)state;
    enum { LINES = 70, WIDTH = 67, ALL = 2 * LINES * WIDTH };
    const bt_dropout_mask mask = {0.25f, 3, (const uint64_t[]){5, 6}};
    EACH_TYPE(type) {
        const array x = random_array(type, ALL), y = random_array(type, ALL), before = copy_of(y);
        RUN(dropout, (&(bt_dropout_args){type, 2, LINES, WIDTH, mask, x.data, y.data, y.data}), 0);
        for (int64_t i = 0; i < ALL; i++) {
            const uint64_t key = bt_dropout_line_key(&mask, i / WIDTH / LINES, i / WIDTH % LINES);
            const bool kept = bt_random_bits(key, i % WIDTH) >= bt_dropout_threshold(mask.rate);
            expect_element(y, i, kept * element(x, i) / 0.75 + element(before, i), 4e-7);
        }
    }
}

static void rope_turns_only_the_rotated_members(void **state)
{
    (void)state;
    enum { TOKENS = 40, HALF = 19, MEMBERS = 3, TOKEN_SIZE = 2 * MEMBERS * 2 * HALF };
    int32_t positions[TOKENS];
    for (int i = 0; i < TOKENS; i++)
        positions[i] = i * i * i * 3;
    EACH_TYPE(type) {
        const array x = random_array(type, TOKENS * TOKEN_SIZE), y = random_array(type, x.count);
        bt_rope_args args = {
            type,      TOKENS, 2,      MEMBERS,       2, 2 * HALF, type == BT_REAL_BF16, {0},
            positions, x.data, y.data, .magnitude = 0};
        for (int i = 0; i < HALF; i++)
            args.frequencies[i] = powf(1e4f, -(float)i / HALF);
        RUN(rope, &args, 0);
        for (int64_t i = 0; i < x.count; i++) {
            const bool rotated = i / (2 * HALF) % MEMBERS < args.rotated,
                       low = i % (2 * HALF) < HALF;
            const int32_t position = rotated ? positions[i / TOKEN_SIZE] : 0;
            const double angle = (args.inverse ? -position : position) * args.frequencies[i % HALF];
            const double other = low ? -element(x, i + HALF) : element(x, i - HALF);
            expect_element(y, i, element(x, i) * cos(angle) + other * sin(angle), 8e-7);
        }
    }
}

static void adamw_updates_casts_and_clears(void **state)
{
    (void)state;
    const array master = random_array(BT_REAL_F32, COUNT), old_master = copy_of(master);
    const array gradient = random_array(BT_REAL_F32, COUNT), old_gradient = copy_of(gradient);
    const array mean = random_array(BT_REAL_F32, COUNT), old_mean = copy_of(mean);
    const array square = copy_of(mean), working = random_array(BT_REAL_BF16, COUNT);
    for (int64_t i = 0; i < COUNT; i++)
        set_element(square, i, 1);
    const bt_adamw_args args = {.count = COUNT,
                                .beta1 = .9,
                                .beta2 = .95,
                                .epsilon = 1e-2f,
                                .decay = .25f,
                                .rates = (const float[]){.125f, .5f, .75f},
                                .gradient_scale = &(float){.5f},
                                .master = master.data,
                                .gradient = gradient.data,
                                .exp_avg = mean.data,
                                .exp_avg_sq = square.data,
                                .compute_copy = working.data};
    RUN(adamw, &args, 0);
    for (int64_t i = 0; i < COUNT; i++) {
        const double g = element(old_gradient, i) / 2, m = .9 * element(old_mean, i) + .1 * g;
        const double v = .95 + .05 * g * g;
        const double w =
            element(old_master, i) * (1 - .125 * .25) - .25 * m / (sqrt(v / .75) + 1e-2);
        expect_element(mean, i, m, 2e-7);
        expect_element(square, i, v, 2e-7);
        expect_element(master, i, w, 4e-7);
        expect_element(working, i, w, 4e-7);
        expect_element(gradient, i, 0, 0);
    }
}

/* With no gradient the state only decays, by less than half of its last place in each step. */
static void decay_narrow_state(array mean, array square, int64_t first, int64_t count)
{
    float *master = zeroed(count * sizeof(float)), *gradient = zeroed(count * sizeof(float));
    for (uint64_t step = 1; step <= 100; step++) {
        const bt_adamw_args args = {.count = count,
                                    .beta1 = .9995,
                                    .beta2 = .999,
                                    .epsilon = 1,
                                    .rates = (const float[]){1, 1, 1},
                                    .gradient_scale = &(float){1},
                                    .master = master,
                                    .gradient = gradient,
                                    .exp_avg = (uint16_t *)mean.data + first,
                                    .exp_avg_sq = (uint16_t *)square.data + first,
                                    .state_type = BT_REAL_BF16,
                                    .key = 7,
                                    .first = first,
                                    .step = &step};
        assert_null(bt_cpu_adamw(&args, &(bt_launch){.workers = 1}));
    }
}

static void bf16_state_is_right_on_average_however_it_is_split(void **state)
{
    (void)state;
    const array mean = random_array(BT_REAL_BF16, COUNT), square = copy_of(mean);
    for (int64_t i = 0; i < COUNT; i++) {
        set_element(mean, i, -1.5f);
        set_element(square, i, 1.5f);
    }
    const array split_mean = copy_of(mean), split_square = copy_of(square);
    decay_narrow_state(mean, square, 0, COUNT);
    decay_narrow_state(split_mean, split_square, 0, 13);
    decay_narrow_state(split_mean, split_square, 13, COUNT - 13);
    assert_memory_equal(mean.data, split_mean.data, COUNT * sizeof(uint16_t));
    assert_memory_equal(square.data, split_square.data, COUNT * sizeof(uint16_t));
    double means = 0, squares = 0;
    for (int64_t i = 0; i < COUNT; i++) {
        means += element(mean, i) / COUNT;
        squares += element(square, i) / COUNT;
    }
    assert_true(fabs(means + 1.5 * pow(.9995, 100)) < 1e-3);
    assert_true(fabs(squares - 1.5 * pow(.999, 100)) < 1e-3);
}

/* Every finite bf16 number, with the low bits that lie at and beside a tie. */
static void a_split_master_is_exact_and_its_compute_copy_is_the_cast(void **state)
{
    (void)state;
    const uint32_t lows[] = {0, 1, 0x7fff, 0x8000, 0x8001, 0xffff, 0x1234};
    const int64_t count = COUNT_OF(lows) << 16;
    float *master = zeroed(count * sizeof *master), *joined = zeroed(count * sizeof *joined);
    uint16_t *compute_copy = zeroed(count * sizeof *compute_copy);
    bt_remainder *remainder = zeroed(count / BT_REMAINDER_BLOCK * sizeof *remainder);
    for (int64_t i = 0; i < count; i++)
        master[i] = bt_bits_float((uint32_t)(i / COUNT_OF(lows)) << 16 | lows[i % COUNT_OF(lows)]);
    RUN(split_master, (&(bt_split_master_args){count, master, compute_copy, remainder}), 0);
    RUN(join_master, (&(bt_join_master_args){count, joined, compute_copy, remainder}), 0);
    for (int64_t i = 0; i < count; i++) {
        if (isnan(master[i])) {
            assert_true(isnan(joined[i]));
            continue;
        }
        assert_int_equal(bt_float_bits(joined[i]), bt_float_bits(master[i]));
        assert_int_equal(compute_copy[i], bt_to_bf16(master[i]));
    }
}

static void clipping_only_shrinks(void **state)
{
    (void)state;
    const array results = random_array(BT_REAL_F32, 2);
    const float limits[] = {0, 2, 5}, factors[] = {1, .5f, 1};
    for (size_t i = 0; i < COUNT_OF(limits); i++) {
        RUN(clip,
            (&(bt_clip_args){limits[i], &(float){16}, results.data, (float *)results.data + 1}), 0);
        expect_element(results, 0, 4, 0);
        expect_element(results, 1, factors[i], 2e-7);
    }
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(activations_hold_for_large_arguments_and_keep_nan),
        KERNEL_TEST(scaling_converts_between_any_types),
        KERNEL_TEST(a_cast_rounds_ties_to_even),
        KERNEL_TEST(filling_follows_its_formula),
        KERNEL_TEST(dropout_follows_its_mask),
        KERNEL_TEST(rope_turns_only_the_rotated_members),
        KERNEL_TEST(adamw_updates_casts_and_clears),
        KERNEL_TEST(bf16_state_is_right_on_average_however_it_is_split),
        KERNEL_TEST(a_split_master_is_exact_and_its_compute_copy_is_the_cast),
        KERNEL_TEST(clipping_only_shrinks),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
