#include "tests/kernels/support.h"

#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 3 };

typedef struct block {
    struct block *next;
    size_t bytes;
    char *data, *saved;
} block;

static block *blocks;
static bt_launch current;
static uint64_t draws;

void *zeroed(size_t bytes)
{
    block *added = malloc(sizeof *added);
    *added = (block){blocks, bytes, calloc(1, bytes), malloc(bytes)};
    blocks = added;
    return added->data;
}

int free_arrays(void **state)
{
    (void)state;
    for (block *next; blocks; blocks = next) {
        next = blocks->next;
        free(blocks->data);
        free(blocks->saved);
        free(blocks);
    }
    return 0;
}

array random_array(bt_real type, int64_t count)
{
    const array x = {zeroed(count * bt_real_bytes(type)), type, count};
    for (int64_t i = 0; i < count; i++)
        set_element(x, i, (float)(bt_random_key(1, draws++) >> 40) * 0x1p-22f - 2);
    return x;
}

array copy_of(array x)
{
    const size_t bytes = x.count * bt_real_bytes(x.type);
    return (array){memcpy(zeroed(bytes), x.data, bytes), x.type, x.count};
}

typedef union {
    float value;
    uint32_t bits;
} float_bits;

double element(array x, int64_t index)
{
    if (x.type == BT_REAL_F32)
        return ((float *)x.data)[index];
    return (float_bits){.bits = (uint32_t)((uint16_t *)x.data)[index] << 16}.value;
}

void set_element(array x, int64_t index, float value)
{
    if (x.type == BT_REAL_F32)
        ((float *)x.data)[index] = value;
    else
        ((uint16_t *)x.data)[index] = (float_bits){value}.bits >> 16;
}

void expect_element_at(array x, int64_t index, double expected, double tolerance, const char *file,
                       int line)
{
    const double found = element(x, index), rounding = x.type == BT_REAL_F32 ? 0x1p-24 : 0x1p-8;
    if (isnan(expected) ? isnan(found)
                        : fabs(found - expected) <= tolerance + rounding * fabs(expected))
        return;
    fail_msg("%s:%d: element %ld of %ld is %.9g, not %.9g", file, line, index, x.count, found,
             expected);
}

/* Bytes that read as NaN, so that a kernel cannot lean on what they held. */
static void *poisoned(size_t bytes)
{
    const size_t rounded = bytes / 256 * 256 + 256;
    return memset(aligned_alloc(256, rounded), 0xff, rounded);
}

const bt_launch *first_launch(size_t workspace_bytes)
{
    if (!current.scratch)
        current.scratch = poisoned(bt_scratch_bytes(BT_TARGET_CPU, THREADS));
    free(current.workspace);
    current.workspace = poisoned(workspace_bytes);
    current.workers = 1;
    for (block *each = blocks; each; each = each->next)
        memcpy(each->saved, each->data, each->bytes);
    return &current;
}

const bt_launch *next_launch(void)
{
    if (current.workers == THREADS) {
        for (block *each = blocks; each; each = each->next)
            assert_true(memcmp(each->data, each->saved, each->bytes) == 0);
        return NULL;
    }
    for (block *each = blocks; each; each = each->next) {
        char *result = memcpy(malloc(each->bytes), each->data, each->bytes);
        memcpy(each->data, each->saved, each->bytes);
        free(each->saved);
        each->saved = result;
    }
    current.workers = THREADS;
    return &current;
}

int run_lesser_instruction_sets(char **arguments)
{
    if (getenv("BT_CPU_ISA"))
        return 0;
    static const char *const SETS[] = {"portable", "avx2", "avx512"};
    int failures = 0;
    for (int i = 0; strcmp(SETS[i], bt_cpu_instruction_set()) != 0; i++) {
        pid_t child;
        int status;
        setenv("BT_CPU_ISA", SETS[i], 1);
        failures += posix_spawn(&child, arguments[0], NULL, NULL, arguments, environ) != 0 ||
                    waitpid(child, &status, 0) != child || status != 0;
    }
    return failures;
}

double activation_of(bt_activate function, double x)
{
    switch (function) {
    case BT_ACTIVATE_GELU_TANH:
    case BT_ACTIVATE_GEGLU_TANH:
        return x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
    case BT_ACTIVATE_GELU_ERF:
    case BT_ACTIVATE_GEGLU_ERF:
        return x / 2 * (1 + erf(x / sqrt(2)));
    case BT_ACTIVATE_RELU:
        return x < 0 ? 0 : x;
    case BT_ACTIVATE_CLAMPED_SWIGLU:
        x = x > SWIGLU_LIMIT ? SWIGLU_LIMIT : x;
        return x / (1 + exp(-1.702 * x));
    default:
        return x / (1 + exp(-x));
    }
}

double slope_of(bt_activate function, double x)
{
    const double step = 1e-6;
    if (function == BT_ACTIVATE_RELU)
        return x > 0;
    return (activation_of(function, x + step) - activation_of(function, x - step)) / (2 * step);
}

double up_of(bt_activate function, double up)
{
    return function == BT_ACTIVATE_CLAMPED_SWIGLU ? 1 + fmax(fmin(up, SWIGLU_LIMIT), -SWIGLU_LIMIT)
                                                  : up;
}

double up_slope_of(bt_activate function, double up)
{
    return function != BT_ACTIVATE_CLAMPED_SWIGLU || fabs(up) <= SWIGLU_LIMIT;
}
