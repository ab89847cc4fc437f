#include "tests/kernels/support.h"

static double number_by_definition(int code, int exponent)
{
    static const double magnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
    return exponent == 255 ? NAN
                           : ldexp(magnitudes[code % 8], exponent - 127) * (code < 8 ? 1 : -1);
}

static void every_code_unpacks_exactly_and_packs_again(void **state)
{
    (void)state;
    uint8_t codes[BT_MXFP4_BLOCK_BYTES], again[BT_MXFP4_BLOCK_BYTES];
    for (int i = 0; i < BT_MXFP4_BLOCK_BYTES; i++)
        codes[i] = (uint8_t)(i | (i + 5) % 16 << 4);
    for (int e = 0; e < 256; e++) {
        float numbers[BT_MXFP4_BLOCK];
        uint8_t exponent = (uint8_t)e;
        bt_mxfp4_unpack(codes, &exponent, 1, numbers);
        for (int i = 0; i < BT_MXFP4_BLOCK; i++) {
            float expected = (float)number_by_definition((i / 2 + i % 2 * 5) % 16, e);
            assert_true(e == 255 ? isnan(numbers[i])
                                 : bt_float_bits(numbers[i]) == bt_float_bits(expected));
        }
        bt_mxfp4_pack(numbers, 1, again, &exponent);
        assert_int_equal(exponent, e > 252 ? 255 : e); /* beyond that, fp32 overflows */
        if (e <= 252)
            assert_memory_equal(again, codes, sizeof codes);
    }
}

static void ties_go_to_even_and_a_coarser_scale_avoids_saturation(void **state)
{
    (void)state;
    float numbers[2][BT_MXFP4_BLOCK] = {{0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, -5}, {7.9f, 1}};
    const float expected[2][BT_MXFP4_BLOCK] = {{0, 1, 1, 2, 2, 4, -4}, {8, 1}};
    uint8_t codes[2 * BT_MXFP4_BLOCK_BYTES], exponents[2];
    bt_mxfp4_pack((float *)numbers, 2, codes, exponents);
    bt_mxfp4_unpack(codes, exponents, 2, (float *)numbers);
    assert_memory_equal(numbers, expected, sizeof expected);
}

static void check_matmul(bt_real type, int64_t m, int64_t n, int64_t k)
{
    uint8_t *codes = zeroed(n * k / 2), *exponents = zeroed(n * k / 32);
    for (int64_t i = 0; i < n * k / 2; i++) {
        codes[i] = (uint8_t)bt_random_key(1, i);
        exponents[i / 16] = (uint8_t)(120 + bt_random_key(2, i / 16) % 5);
    }
    const array x = random_array(type, m * k), bias = random_array(BT_REAL_F32, n);
    const array out = random_array(type, m * n), activated = random_array(type, m * n / 2);
    bt_skinny_gemm_args args = {{type, type, .m = m, .n = n, .k = k, .a = {x.data, k, true},
                                 .b = {codes, k, true}, .bias = bias.data, .out = out.data,
                                 .out_stride = n, .epilogue = BT_EPILOGUE_ACTIVATE,
                                 .function = BT_ACTIVATE_SWIGLU, .activated = activated.data},
                                exponents};
    RUN(skinny_gemm, &args, bt_skinny_gemm_workspace(&args, BT_TARGET_CPU));
    for (int64_t i = 0; i < m * n; i++) {
        double sum = element(bias, i % n);
        for (int64_t p = 0, at = i % n * k; p < k; p++, at++)
            sum += element(x, i / n * k + p) *
                   number_by_definition(codes[at / 2] >> at % 2 * 4 & 15, exponents[at / 32]);
        expect_element(out, i, sum, 1e-5);
        if (i % 2)
            expect_element(activated, i / 2,
                           activation_of(BT_ACTIVATE_SWIGLU, element(out, i - 1)) * element(out, i),
                           1e-4);
    }
}

static void packed_matmuls_match_the_definition(void **state)
{
    (void)state;
    EACH_TYPE(type) {
        check_matmul(type, 1, 2, 32);
        check_matmul(type, 4, 134, 96);
        check_matmul(type, 9, 70, 160);
    }
}

enum { TOKENS = 4, STRIDE = TOKENS + 1, SAMPLES = 20000 };

/* The logit after the last is the greatest, and must take no part. */
static const bt_sample_result *sample_many(bt_sample_options how)
{
    const float logits[STRIDE] = {logf(0.15f), logf(0.5f), logf(0.05f), logf(0.3f), 9};
    float(*rows)[STRIDE] = zeroed(SAMPLES * sizeof logits);
    bt_sample_options *options = zeroed(SAMPLES * sizeof *options);
    for (int row = 0; row < SAMPLES; row++) {
        memcpy(rows[row], logits, sizeof logits);
        options[row] = how;
        options[row].key = bt_random_key(1, row);
    }
    bt_sample_args args = {BT_REAL_F32,
                           SAMPLES,
                           TOKENS,
                           STRIDE,
                           rows,
                           options,
                           zeroed(SAMPLES * sizeof(bt_sample_result))};
    assert_null(bt_cpu_sample(&args, &(bt_launch){.workers = 1}));
    return args.choices;
}

static void expect_shares(float temperature, int top_k, float top_p, const double *expected)
{
    const bt_sample_result *results =
        sample_many((bt_sample_options){0, temperature, top_p, top_k, .given = -1});
    double shares[STRIDE] = {0};
    for (int row = 0; row < SAMPLES; row++)
        shares[results[row].chosen.token] += 1.0 / SAMPLES;
    for (int token = 0; token < TOKENS; token++)
        assert_float_equal(shares[token], expected[token], expected[token] > 0 ? 0.012 : 0);
}

static void tokens_are_sampled_in_proportion_from_those_that_are_kept(void **state)
{
    (void)state;
    expect_shares(1, 0, 1, (double[]){0.15, 0.5, 0.05, 0.3});
    expect_shares(0.5f, 99, 1, (double[]){0.0616, 0.6849, 0.0068, 0.2466});
    expect_shares(1, 0, 0.79f, (double[]){0, 0.625, 0, 0.375});
    expect_shares(1, 0, 0.81f, (double[]){0.1579, 0.5263, 0, 0.3158});
    /* Top-p counts among those that top-k leaves. */
    expect_shares(1, 2, 0.6f, (double[]){0, 1, 0, 0});
}

static void scores_are_those_before_the_temperature(void **state)
{
    (void)state;
    const bt_sample_result *results =
        sample_many((bt_sample_options){0, 3, 1, .given = 2, .alternatives = 3, .scored = 1});
    assert_float_equal(results->chosen.log_probability, log(0.05), 1e-6);
    for (int i = 0; i < 3; i++)
        assert_int_equal(results->alternatives[i].token, ((int[]){1, 3, 0})[i]);
    assert_float_equal(results->alternatives[1].log_probability, log(0.3), 1e-6);
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(every_code_unpacks_exactly_and_packs_again),
        KERNEL_TEST(ties_go_to_even_and_a_coarser_scale_avoids_saturation),
        KERNEL_TEST(packed_matmuls_match_the_definition),
        KERNEL_TEST(tokens_are_sampled_in_proportion_from_those_that_are_kept),
        KERNEL_TEST(scores_are_those_before_the_temperature),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
