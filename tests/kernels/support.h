/* Arrays for testing the CPU kernels against references in double precision. */
#ifndef BT_TESTS_KERNELS_SUPPORT_H
#define BT_TESTS_KERNELS_SUPPORT_H

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "kernels/kernels.h"

#define COUNT_OF(items) (sizeof(items) / sizeof *(items))
#define EACH_TYPE(type) for (bt_real type = BT_REAL_F32; (type) <= BT_REAL_BF16; (type)++)

typedef struct {
    void *data;
    bt_real type;
    int64_t count;
} array;

/* All of these live until the test ends. Random elements lie between -2 and 2. */
void *zeroed(size_t bytes);
array random_array(bt_real type, int64_t count);
array copy_of(array x);

double element(array x, int64_t index);
void set_element(array x, int64_t index, float value);

/* Fails unless the element is within `tolerance` of `expected`, beyond its own rounding. */
#define expect_element(x, index, expected, tolerance)                                              \
    expect_element_at(x, index, expected, tolerance, __FILE__, __LINE__)
void expect_element_at(array x, int64_t index, double expected, double tolerance, const char *file,
                       int line);

/* Runs a kernel on one thread, then from the same start on three, and demands the same bits. */
#define RUN(name, args, workspace_bytes)                                                           \
    for (const bt_launch *launch = first_launch(workspace_bytes); launch; launch = next_launch())  \
    assert_null(bt_cpu_##name(args, launch))
const bt_launch *first_launch(size_t workspace_bytes);
const bt_launch *next_launch(void);

#define KERNEL_TEST(function) cmocka_unit_test_teardown(function, free_arrays)
int free_arrays(void **state);

/* Runs this program again for each lesser instruction set, and returns the number that failed. */
int run_lesser_instruction_sets(char **arguments);

/* The activations by their definitions. A gated one is activation_of(gate) * up_of(up). */
#define EACH_ACTIVATION(f) for (bt_activate f = 0; (f) <= BT_ACTIVATE_SILU; (f)++)
#define SWIGLU_LIMIT 1.3f /* low, so that random elements meet it */
double activation_of(bt_activate function, double x);
double slope_of(bt_activate function, double x);
double up_of(bt_activate function, double up);
double up_slope_of(bt_activate function, double up);

#endif
