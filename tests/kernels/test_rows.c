/* The kernels that sum along rows or down them. */
#include "tests/kernels/support.h"

enum { ROWS = 83, WIDTH = 531, ALL = ROWS * WIDTH };

static void check_norm(bt_real type, bool centred)
{
    const array x = random_array(type, ALL), y = copy_of(x), dy = random_array(type, ALL);
    const array dx = copy_of(dy), addend = random_array(type, ALL);
    const array gain = random_array(BT_REAL_F32, WIDTH), bias = random_array(BT_REAL_F32, WIDTH);
    const array d_gain = copy_of(bias), d_bias = copy_of(bias);
    float *moments = zeroed(2 * ROWS * sizeof(float));
    RUN(norm,
        (&(bt_norm_args){type, centred, ROWS, WIDTH, .01f, x.data, gain.data,
                         centred ? bias.data : NULL, y.data, moments}),
        0);
    RUN(norm_backward,
        (&(bt_norm_backward_args){type, centred, ROWS, WIDTH, dx.data, x.data, gain.data, moments,
                                  dx.data, d_gain.data, d_bias.data, addend.data, d_gain.data,
                                  NULL}),
        0);

    double gain_sums[WIDTH] = {0}, bias_sums[WIDTH] = {0};
    for (int row = 0; row < ALL; row += WIDTH) {
        double mean = 0, variance = .01f, shift = 0, slope = 0, normal[WIDTH];
        for (int i = 0; centred && i < WIDTH; i++)
            mean += element(x, row + i) / WIDTH;
        for (int i = 0; i < WIDTH; i++)
            variance += pow(element(x, row + i) - mean, 2) / WIDTH;
        for (int i = 0; i < WIDTH; i++) {
            normal[i] = (element(x, row + i) - mean) / sqrt(variance);
            shift += centred * element(dy, row + i) * element(gain, i) / WIDTH;
            slope += element(dy, row + i) * element(gain, i) * normal[i] / WIDTH;
            gain_sums[i] += element(dy, row + i) * normal[i];
            bias_sums[i] += element(dy, row + i);
        }
        for (int i = 0; i < WIDTH; i++) {
            const double d = element(dy, row + i) * element(gain, i) - shift - normal[i] * slope;
            expect_element(y, row + i, normal[i] * element(gain, i) + centred * element(bias, i),
                           2e-6);
            expect_element(dx, row + i, d / sqrt(variance) + element(addend, row + i), 2e-6);
        }
    }
    for (int i = 0; i < WIDTH; i++) {
        expect_element(d_gain, i, gain_sums[i] + element(bias, i), 2e-5);
        expect_element(d_bias, i, bias_sums[i], 2e-5);
    }
}

static void both_norms_match_with_their_gradients(void **state)
{
    (void)state;
    EACH_TYPE(type) {
        check_norm(type, true);
        check_norm(type, false);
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

static void embeddings_gather_and_scatter_repeated_ids(void **state)
{
    (void)state;
    enum { ENTRIES = 23 };
    int32_t ids[ROWS];
    for (int i = 0; i < ROWS; i++)
        ids[i] = i * i % ENTRIES;
    EACH_TYPE(type) {
        const array table = random_array(type, ENTRIES * WIDTH), x = random_array(type, ALL),
                    y = copy_of(x);
        const array addend = random_array(BT_REAL_F32, table.count);
        const array d_table = random_array(BT_REAL_F32, table.count);
        RUN(embedding,
            (&(bt_embedding_args){type, ROWS, 0, ENTRIES, WIDTH, ids, table.data, x.data, y.data}),
            0);
        RUN(embedding_backward,
            (&(bt_embedding_backward_args){type, ROWS, 0, ENTRIES, WIDTH, ids, x.data, addend.data,
                                           d_table.data}),
            0);
        for (int i = 0; i < ALL; i++)
            expect_element(y, i, element(table, ids[i / WIDTH] * WIDTH + i % WIDTH) + element(x, i),
                           0);
        for (int i = 0; i < table.count; i++) {
            double sum = element(addend, i);
            for (int row = 0; row < ROWS; row++)
                sum += ids[row] == i / WIDTH ? element(x, row * WIDTH + i % WIDTH) : 0;
            expect_element(d_table, i, sum, 4e-6);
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
        KERNEL_TEST(embeddings_gather_and_scatter_repeated_ids),
        KERNEL_TEST(sums_take_their_scale_and_addend),
        KERNEL_TEST(column_sums_keep_to_their_width),
    };
    const int failures = cmocka_run_group_tests_name(bt_cpu_instruction_set(), tests, NULL, NULL);
    return failures + run_lesser_instruction_sets(arguments);
}
