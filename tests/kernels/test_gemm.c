#include "tests/kernels/support.h"

typedef struct {
    int64_t m, n, k;
} shape;

static const shape SHAPES[] = {{1, 1, 1},     {1, 70, 133},  {3, 300, 64},  {7, 18, 5},
                               {50, 34, 530}, {37, 290, 33}, {1600, 6, 260}};

typedef struct {
    bt_gemm_args args;
    array a, b, bias;
    double tolerance;
} matmul;

static array random_operand(bt_gemm_operand *operand, bt_real type, int64_t lines, int64_t depth,
                            bool k_major)
{
    const int64_t rows = k_major ? lines : depth, columns = k_major ? depth : lines;
    const array x = random_array(type, (rows - 1) * (columns + 3) + columns);
    *operand = (bt_gemm_operand){x.data, columns + 3, k_major};
    return x;
}

static matmul random_matmul(bt_real type, shape size, bool a_k_major, bool b_k_major)
{
    matmul p = {.args = {.type = type, .out_type = type, .m = size.m, .n = size.n, .k = size.k},
                .bias = random_array(BT_REAL_F32, size.n),
                .tolerance = 2e-6 + 3e-7 * size.k};
    p.a = random_operand(&p.args.a, type, size.m, size.k, a_k_major);
    p.b = random_operand(&p.args.b, type, size.n, size.k, b_k_major);
    p.args.bias = p.bias.data;
    p.args.out_stride = size.n;
    return p;
}

static double operand_at(array x, bt_gemm_operand layout, int64_t i, int64_t p)
{
    return element(x, layout.k_major ? i * layout.stride + p : p * layout.stride + i);
}

static double result_at(const matmul *p, int64_t i, int64_t j)
{
    double sum = p->args.bias ? element(p->bias, j) : 0;
    for (int64_t q = 0; q < p->args.k; q++)
        sum += operand_at(p->a, p->args.a, i, q) * operand_at(p->b, p->args.b, j, q);
    return sum;
}

static void check_store(matmul p)
{
    const int64_t stride = p.args.out_stride = p.args.n + 2;
    const array out = random_array(p.args.out_type, p.args.m * stride), before = copy_of(out);
    p.args.addend = p.args.out = out.data;
    RUN(gemm, &p.args, 0);
    for (int64_t i = 0; i < out.count; i++) {
        const double added = i % stride < p.args.n ? result_at(&p, i / stride, i % stride) : 0;
        expect_element(out, i, element(before, i) + added, p.tolerance);
    }
}

static void every_layout_adds_to_a_strided_output(void **state)
{
    EACH_TYPE(type) {
        for (size_t i = 0; i < COUNT_OF(SHAPES) * 4; i++) {
            check_store(random_matmul(type, SHAPES[i / 4], i & 1, i & 2));
            free_arrays(state);
        }
    }
}

static void a_weight_gradient_is_fp32_and_brings_its_bias_gradient(void **state)
{
    (void)state;
    matmul p = random_matmul(BT_REAL_BF16, (shape){101, 270, 301}, false, false);
    const array sums = random_array(BT_REAL_F32, p.args.m), before = copy_of(sums);
    p.args.out_type = BT_REAL_F32;
    p.args.bias = NULL;
    p.args.a_sums_addend = p.args.a_sums = sums.data;
    check_store(p);
    for (int64_t i = 0; i < p.args.m; i++) {
        double sum = element(before, i);
        for (int64_t q = 0; q < p.args.k; q++)
            sum += operand_at(p.a, p.args.a, i, q);
        expect_element(sums, i, sum, 2e-5);
    }
}

static void check_activate(matmul p, bt_activate function)
{
    const int64_t count = p.args.m * p.args.n, spread = bt_inputs_per_output(function);
    const array out = random_array(p.args.type, count);
    const array activated = random_array(p.args.type, count / spread);
    p.args.epilogue = BT_EPILOGUE_ACTIVATE;
    p.args.function = function;
    p.args.limit = SWIGLU_LIMIT;
    p.args.out = out.data;
    p.args.activated = activated.data;
    RUN(gemm, &p.args, 0);
    for (int64_t i = 0; i < count; i++)
        expect_element(out, i, result_at(&p, i / p.args.n, i % p.args.n), p.tolerance);
    for (int64_t i = 0; i < activated.count; i++) {
        const double up = spread == 2 ? up_of(function, element(out, 2 * i + 1)) : 1;
        const double y = activation_of(function, element(out, spread * i)) * up;
        expect_element(activated, i, y, 1e-6 * (1 + fabs(y)));
    }
}

static void check_gradient(matmul p, bt_activate function)
{
    const int64_t count = p.args.m * p.args.n, spread = bt_inputs_per_output(function);
    const array out = random_array(p.args.type, count * spread), saved = copy_of(out);
    p.args.epilogue = BT_EPILOGUE_GRADIENT;
    p.args.function = function;
    p.args.limit = SWIGLU_LIMIT;
    p.args.saved = p.args.out = out.data;
    RUN(gemm, &p.args, 0);
    for (int64_t i = 0; i < count; i++) {
        const double dy = result_at(&p, i / p.args.n, i % p.args.n), x = element(saved, spread * i);
        const double up = spread == 2 ? up_of(function, element(saved, 2 * i + 1)) : 1;
        expect_element(out, spread * i, dy * up * slope_of(function, x), 3 * p.tolerance);
        if (spread == 2)
            expect_element(out, 2 * i + 1,
                           dy * activation_of(function, x) *
                               up_slope_of(function, element(saved, 2 * i + 1)),
                           3 * p.tolerance);
    }
}

static void epilogues_apply_each_activation_and_its_gradient(void **state)
{
    EACH_TYPE(type) {
        EACH_ACTIVATION(function) {
            check_activate(random_matmul(type, (shape){1, 300, 40}, true, true), function);
            check_activate(random_matmul(type, (shape){29, 278, 40}, true, true), function);
            check_gradient(random_matmul(type, (shape){29, 277, 40}, true, false), function);
            free_arrays(state);
        }
    }
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(every_layout_adds_to_a_strided_output),
        KERNEL_TEST(a_weight_gradient_is_fp32_and_brings_its_bias_gradient),
        KERNEL_TEST(epilogues_apply_each_activation_and_its_gradient),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
