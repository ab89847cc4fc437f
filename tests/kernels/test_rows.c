/* The kernels that sum along rows or down them. */
#include "tests/kernels/support.h"

enum { ROWS = 83, WIDTH = 531, ALL = ROWS * WIDTH };

static void check_norm(bt_real type, bool centred, float offset)
{
    const array x = random_array(type, ALL), y = copy_of(x), dy = random_array(type, ALL);
    const array dx = copy_of(dy), addend = random_array(type, ALL);
    const array weight = random_array(BT_REAL_F32, WIDTH), bias = random_array(BT_REAL_F32, WIDTH);
    const array d_weight = copy_of(bias), d_bias = copy_of(bias);
    float *moments = zeroed(2 * ROWS * sizeof(float));
    RUN(norm,
        (&(bt_norm_args){type, centred, ROWS, WIDTH, .01f, x.data, weight.data,
                         centred ? bias.data : NULL, y.data, moments, offset, NULL}),
        0);
    const array sum = copy_of(addend);
    RUN(norm,
        (&(bt_norm_args){type, centred, ROWS, WIDTH, .01f, x.data, weight.data,
                         centred ? bias.data : NULL, sum.data, moments, offset, sum.data}),
        0);
    RUN(norm_backward,
        (&(bt_norm_backward_args){type, centred, ROWS, WIDTH, dx.data, x.data, weight.data, moments,
                                  dx.data, d_weight.data, d_bias.data, addend.data, d_weight.data,
                                  NULL, offset, NULL}),
        0);

    double weight_sums[WIDTH] = {0}, bias_sums[WIDTH] = {0};
    for (int row = 0; row < ALL; row += WIDTH) {
        double mean = 0, variance = .01f, shift = 0, slope = 0, normal[WIDTH];
        for (int i = 0; centred && i < WIDTH; i++)
            mean += element(x, row + i) / WIDTH;
        for (int i = 0; i < WIDTH; i++)
            variance += pow(element(x, row + i) - mean, 2) / WIDTH;
        for (int i = 0; i < WIDTH; i++) {
            normal[i] = (element(x, row + i) - mean) / sqrt(variance);
            shift += centred * element(dy, row + i) * (element(weight, i) + offset) / WIDTH;
            slope += element(dy, row + i) * (element(weight, i) + offset) * normal[i] / WIDTH;
            weight_sums[i] += element(dy, row + i) * normal[i];
            bias_sums[i] += element(dy, row + i);
        }
        for (int i = 0; i < WIDTH; i++) {
            const double d =
                element(dy, row + i) * (element(weight, i) + offset) - shift - normal[i] * slope;
            expect_element(y, row + i,
                           normal[i] * (element(weight, i) + offset) + centred * element(bias, i),
                           2e-6);
            expect_element(sum, row + i, element(y, row + i) + element(addend, row + i), 2e-6);
            expect_element(dx, row + i, d / sqrt(variance) + element(addend, row + i), 2e-6);
        }
    }
    for (int i = 0; i < WIDTH; i++) {
        expect_element(d_weight, i, weight_sums[i] + element(bias, i), 2e-5);
        expect_element(d_bias, i, bias_sums[i], 2e-5);
    }
}

static void both_norms_match_with_their_gradients(void **state)
{
    (void)state;
    EACH_TYPE(type) {
        check_norm(type, true, 0);
        check_norm(type, false, 0);
        check_norm(type, false, .5f);
    }
}

static void cross_entropy_ignores_padding_and_negative_targets(void **state)
{
    (void)state;
    enum { CLASSES = WIDTH - 4 };
    int32_t targets[ROWS];
    for (int i = 0; i < ROWS; i++)
        targets[i] = i % 9 == 0 ? -1 : CLASSES - i;
    EACH_TYPE(type) {
        const array logits = random_array(type, ALL), losses = random_array(BT_REAL_F32, ROWS);
        for (int i = 0; i < ALL; i++)
            set_element(logits, i, i % WIDTH < CLASSES ? 4 * element(logits, i) - 100 : NAN);
        set_element(logits, WIDTH + 3, NAN);
        const array before = copy_of(logits);
        RUN(cross_entropy,
            (&(bt_cross_entropy_args){type, ROWS, CLASSES, WIDTH, true, targets, &(float){3},
                                      logits.data, losses.data}),
            0);
        for (int row = 0; row < ROWS; row++) {
            const int first = row * WIDTH, target = targets[row];
            double sum = 0;
            for (int i = 0; i < CLASSES; i++)
                sum += exp(element(before, first + i));
            expect_element(losses, row, target < 0 ? 0 : log(sum) - element(before, first + target),
                           2e-6);
            for (int i = 0; i < CLASSES; i++) {
                const double gradient = 3 * (exp(element(before, first + i)) / sum - (i == target));
                expect_element(logits, first + i, target < 0 ? 0 : gradient, 1e-7);
            }
        }
    }
}

static double capped(double logit, double cap)
{
    return cap > 0 ? cap * tanh(logit / cap) : logit;
}

/* The rows hold the classes from FIRST on, and some targets lie before or after those. */
static void check_log_probs(bt_real type, float cap)
{
    enum { CLASSES = WIDTH - 4, FIRST = 40 };
    int32_t targets[ROWS];
    for (int i = 0; i < ROWS; i++)
        targets[i] = 8 * i - 1;
    const array logits = random_array(type, ALL), before = copy_of(logits);
    const array logsumexp = random_array(BT_REAL_F32, ROWS), chosen = copy_of(logsumexp);
    const array d_logsumexp = copy_of(logsumexp), d_chosen = random_array(BT_REAL_F32, ROWS);
    const bt_log_probs_backward_args args = {{type, ROWS, CLASSES, WIDTH, FIRST, cap, logits.data,
                                              targets, logsumexp.data, chosen.data, NULL},
                                             d_logsumexp.data,
                                             d_chosen.data,
                                             logits.data};
    RUN(log_probs, &args.forward, 0);
    RUN(log_probs_backward, &args, 0);
    for (int row = 0; row < ROWS; row++) {
        double sum = 0, target = 0;
        for (int i = 0; i < CLASSES; i++)
            sum += exp(capped(element(before, row * WIDTH + i), cap));
        for (int i = 0; i < CLASSES; i++) {
            const double x = element(before, row * WIDTH + i), z = capped(x, cap);
            const bool hit = FIRST + i == targets[row];
            const double d_z =
                exp(z) / sum * element(d_logsumexp, row) + hit * element(d_chosen, row);
            expect_element(logits, row * WIDTH + i, cap > 0 ? d_z / pow(cosh(x / cap), 2) : d_z,
                           1e-6);
            target += hit * z;
        }
        expect_element(logsumexp, row, log(sum), 2e-6);
        expect_element(chosen, row, target, 4e-7);
    }
}

static void log_probs_match_with_and_without_a_soft_cap(void **state)
{
    (void)state;
    EACH_TYPE(type) {
        check_log_probs(type, 0);
        check_log_probs(type, 1.5f);
    }
}

static void embeddings_gather_and_scatter_repeated_ids(void **state)
{
    (void)state;
    enum { ENTRIES = 23 };
    int32_t ids[ROWS];
    for (int i = 0; i < ROWS; i++)
        ids[i] = i * i % ENTRIES;
    EACH_TYPE(type) {
        const array weight = random_array(type, ENTRIES * WIDTH), x = random_array(type, ALL),
                    y = copy_of(x);
        const array addend = random_array(BT_REAL_F32, weight.count);
        const array d_weight = random_array(BT_REAL_F32, weight.count);
        RUN(embedding,
            (&(bt_embedding_args){type, ROWS, 0, ENTRIES, WIDTH, ids, weight.data, x.data, y.data}),
            0);
        RUN(embedding_backward,
            (&(bt_embedding_backward_args){type, ROWS, 0, ENTRIES, WIDTH, ids, x.data, addend.data,
                                           d_weight.data}),
            0);
        for (int i = 0; i < ALL; i++)
            expect_element(y, i,
                           element(weight, ids[i / WIDTH] * WIDTH + i % WIDTH) + element(x, i), 0);
        for (int i = 0; i < weight.count; i++) {
            double sum = element(addend, i);
            for (int row = 0; row < ROWS; row++)
                sum += ids[row] == i / WIDTH ? element(x, row * WIDTH + i % WIDTH) : 0;
            expect_element(d_weight, i, sum, 4e-6);
        }
    }
}

static void sums_take_their_scale_and_addend(void **state)
{
    (void)state;
    const array x = random_array(BT_REAL_F32, ALL), total = random_array(BT_REAL_F32, 1);
    for (int power = 1; power <= 2; power++) {
        double sum = 0;
        for (int i = 0; i < ALL; i++)
            sum += pow(element(x, i), power);
        RUN(sum, (&(bt_sum_args){ALL, power == 2, x.data, &(float){.5f}, &(float){7}, total.data}),
            0);
        expect_element(total, 0, sum / 2 + 7, 5e-4);
    }
}

static void column_sums_keep_to_their_width(void **state)
{
    (void)state;
    EACH_TYPE(type) {
        const array x = random_array(type, ALL), sums = random_array(BT_REAL_F32, WIDTH - 2);
        RUN(column_sum,
            (&(bt_column_sum_args){type, ROWS, sums.count, WIDTH, x.data, NULL, sums.data}), 0);
        for (int column = 0; column < sums.count; column++) {
            double sum = 0;
            for (int i = column; i < ALL; i += WIDTH)
                sum += element(x, i);
            expect_element(sums, column, sum, 1e-5);
        }
    }
}

int main(int count, char **arguments)
{
    (void)count;
    const struct CMUnitTest tests[] = {
        KERNEL_TEST(both_norms_match_with_their_gradients),
        KERNEL_TEST(cross_entropy_ignores_padding_and_negative_targets),
        KERNEL_TEST(log_probs_match_with_and_without_a_soft_cap),
        KERNEL_TEST(embeddings_gather_and_scatter_repeated_ids),
        KERNEL_TEST(sums_take_their_scale_and_addend),
        KERNEL_TEST(column_sums_keep_to_their_width),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
