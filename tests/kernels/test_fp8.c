#include "tests/kernels/support.h"

enum { GREATEST_CODE = 0x7e, SIGN = 0x80 };

/* By the format's definition: four bits of exponent with a bias of 7, and three of fraction. */
static double value_of(int code)
{
    const int exponent = code >> 3 & 15, fraction = code & 7;
    const double size = exponent ? ldexp(8 + fraction, exponent - 10) : ldexp(fraction, -9);
    return code & SIGN ? -size : size;
}

static int nearest_code(double x)
{
    int code = 0;
    for (; code < GREATEST_CODE; code++) {
        const double middle = (value_of(code) + value_of(code + 1)) / 2;
        if (fabs(x) < middle || (fabs(x) == middle && code % 2 == 0))
            break;
    }
    return signbit(x) ? code | SIGN : code;
}

static double greatest_magnitude(array x)
{
    double greatest = 0;
    for (int64_t i = 0; i < x.count; i++)
        greatest = fmax(greatest, fabs(element(x, i)));
    return greatest;
}

static bt_quantize_args quantized(array x, int64_t rows, const float *maximum)
{
    const bt_quantize_args args = {x.type,          rows,
                                   x.count / rows,  x.data,
                                   maximum,         zeroed(x.count),
                                   zeroed(x.count), zeroed(sizeof(float))};
    RUN(quantize, &args, 0);
    return args;
}

static void check_copies(array x, bt_quantize_args q)
{
    for (int64_t i = 0; i < x.count; i++) {
        assert_int_equal(q.plain[i], nearest_code(element(x, i) / *q.scale));
        assert_int_equal(q.transposed[i % q.columns * q.rows + i / q.columns], q.plain[i]);
    }
}

static void copies_hold_the_nearest_numbers(void **state)
{
    static const int64_t SIZES[][2] = {{1, 1}, {3, 70}, {131, 67}};
    EACH_TYPE(type) {
        for (size_t s = 0; s < COUNT_OF(SIZES); s++) {
            const array x = random_array(type, SIZES[s][0] * SIZES[s][1]);
            for (int64_t i = 0; i < x.count; i++)
                set_element(x, i, ldexp(element(x, i), -(int)(i % 23)));
            const bt_quantize_args q = quantized(x, SIZES[s][0], NULL);
            const double greatest = greatest_magnitude(x) / *q.scale;
            assert_true(greatest > 224 && greatest <= 448);
            check_copies(x, q);
            check_copies(x, quantized(x, SIZES[s][0], &(float){.1f}));
            free_arrays(state);
        }
    }
}

static void the_scale_is_safe_at_the_extremes(void **state)
{
    (void)state;
    static const float SCALES[][2] = {{0, 0x1p-60f},     {1e-30f, 0x1p-60f}, {-448, 1}, {450, 2},
                                      {3e38f, 0x1p120f}, {INFINITY, NAN},    {NAN, NAN}};
    const array x = {zeroed(40 * sizeof(float)), BT_REAL_F32, 40};
    for (size_t i = 0; i < COUNT_OF(SCALES); i++) {
        set_element(x, 21, SCALES[i][0]);
        expect_element(((array){quantized(x, 4, NULL).scale, BT_REAL_F32, 1}), 0, SCALES[i][1], 0);
    }
}

static void a_matmul_scales_its_operands_and_takes_a_maximum(void **state)
{
    (void)state;
    enum { M = 21, N = 38, K = 45 };
    const bt_quantize_args a = quantized(random_array(BT_REAL_BF16, M * K), M, NULL);
    const bt_quantize_args b = quantized(random_array(BT_REAL_F32, K * N), K, &(float){9});
    const array out = random_array(BT_REAL_BF16, M * N), maximum = random_array(BT_REAL_F32, 1);
    const array activated = random_array(BT_REAL_BF16, M * N / 2);
    const bt_gemm_args args = {.type = BT_REAL_BF16,
                               .out_type = BT_REAL_BF16,
                               .m = M,
                               .n = N,
                               .k = K,
                               .a = {a.plain, K, true},
                               .b = {b.transposed, K, true},
                               .out = out.data,
                               .out_stride = N,
                               .epilogue = BT_EPILOGUE_ACTIVATE,
                               .function = BT_ACTIVATE_SWIGLU,
                               .activated = activated.data,
                               .a_scale = a.scale,
                               .b_scale = b.scale,
                               .maximum = maximum.data};
    RUN(gemm, &args, bt_gemm_workspace(&args, BT_TARGET_CPU));
    for (int64_t i = 0; i < out.count; i++) {
        double sum = 0;
        for (int64_t p = 0; p < K; p++)
            sum += value_of(a.plain[i / N * K + p]) * value_of(b.plain[p * N + i % N]);
        expect_element(out, i, sum * *a.scale * *b.scale, 1e-5);
    }
    expect_element(maximum, 0, greatest_magnitude(activated), 0);
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(copies_hold_the_nearest_numbers),
        KERNEL_TEST(the_scale_is_safe_at_the_extremes),
        KERNEL_TEST(a_matmul_scales_its_operands_and_takes_a_maximum),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
