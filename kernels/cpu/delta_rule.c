/* The chunked delta rule, with one thread as a team. */
#include "kernels/cpu/tile.h"
#include "kernels/delta_rule_plan.h"

#define TEAM_FUNCTION static inline
/* NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is a variable's name. */
#define EACH_ITEM(i, count) for (int i = 0; i < (count); i++)
#define EACH_ROW EACH_ITEM

enum { SEGMENT_ITEMS = BT_DELTA_TILE };

typedef struct {
    float items[SEGMENT_ITEMS];
} segment;

static int column_of(int item)
{
    return item;
}

static inline segment get_segment(const float *from)
{
    segment x;
    memcpy(&x, from, sizeof x);
    return x;
}

static inline void put_segment(float *to, segment x)
{
    memcpy(to, &x, sizeof x);
}

static segment read_reals(const void *data, bt_real type, int64_t at, int count)
{
    segment x = {{0}};
    for (int i = 0; i < SEGMENT_ITEMS && i < count; i += LANES)
        put(x.items + i, load(skip((reals){(char *)data, type}, at), i, count));
    return x;
}

static void write_reals(void *data, bt_real type, int64_t at, int count, segment x)
{
    for (int i = 0; i < SEGMENT_ITEMS && i < count; i += LANES)
        store(skip((reals){data, type}, at), i, count, get(x.items + i));
}

static void prefetch(const float *data, int count)
{
    (void)data;
    (void)count;
}

static float row_sum(float x)
{
    return x;
}

static bool leads_row(void)
{
    return true;
}

static void barrier(void)
{
}

/* A thread's scratch memory holds a packed operand, and then a task's temporaries. */
enum { PACKED_FLOATS = BT_MAX_HEAD_DIM * BT_MAX_HEAD_DIM, STRIP_ROWS = 4 };
static _Thread_local float *packed;

/* STRIP_ROWS rows by two vectors. `packed` holds b as [k, n]. */
static void multiply_strip(const bt_delta_matmul *m, int row, int column)
{
    const int64_t row_step = m->a.k_major ? m->a.stride : 1, step = m->a.k_major ? 1 : m->a.stride;
    const float *a = (const float *)m->a.data + row * row_step, *b = packed + column;
    vector sums[STRIP_ROWS][2] = {0};
    for (int p = 0; p < m->k; p++, a += step, b += m->n)
        for (int i = 0; i < STRIP_ROWS; i++)
            for (int j = 0; j < 2; j++)
                sums[i][j] += a[i * row_step] * get(b + j * LANES);
    for (int i = 0; i < STRIP_ROWS; i++) {
        for (int j = 0; j < 2; j++) {
            const int at = (row + i) * m->stride + column + j * LANES;
            vector x =
                sums[i][j] * (m->row_scales ? m->factor * m->row_scales[row + i] : m->factor);
            x = m->kept ? x + m->keep * get(m->kept + at) : x;
            put(m->out + at, m->accumulate ? x + get(m->out + at) : x);
        }
    }
}

static void multiply(const bt_delta_plan *plan, bt_delta_matmul m)
{
    (void)plan;
    if (m.b.k_major)
        ISA(copy_transposed)(&(matrix){floats(m.b.data), m.b.stride, m.n, m.k}, packed, m.n);
    else
        ISA(copy_rows)(&(matrix){floats(m.b.data), m.b.stride, m.k, m.n}, packed, m.n);
    for (int p = 0; m.depth_scales && p < m.k; p++)
        for (int j = 0; j < m.n; j++)
            packed[p * m.n + j] *= m.depth_scales[p];
    for (int row = 0; row < m.m; row += STRIP_ROWS)
        for (int column = 0; column < m.n; column += 2 * LANES)
            multiply_strip(&m, row, column);
}

/* Forward substitution. */
static void invert(const float *lower, float *inverse)
{
    enum { SIZE = BT_DELTA_CHUNK };
    for (int i = 0; i < SIZE; i++) {
        for (int j = 0; j < SIZE; j += LANES) {
            vector sum = only(lane_numbers() == i - j, splat(1));
            for (int p = j; p < i; p++)
                sum -= lower[i * SIZE + p] * get(inverse + p * SIZE + j);
            put(inverse + i * SIZE + j, sum);
        }
    }
}

#include "kernels/delta_rule/tasks.h"

static bt_fault run_phase(const bt_delta_plan *plan, bt_delta_phase phase, int64_t tasks,
                          const bt_launch *launch)
{
#pragma omp parallel for num_threads(launch->workers) schedule(dynamic)
    for (int64_t task = 0; task < tasks; task++) {
        packed = thread_scratch(launch);
        run_task(plan, phase, task, packed + PACKED_FLOATS);
    }
    return NULL;
}

bt_fault ISA(delta_rule)(const bt_delta_rule_args *args, const bt_launch *launch)
{
    return bt_delta_rule_run(&(bt_delta_rule_backward_args){.forward = *args}, false, BT_TARGET_CPU,
                             run_phase, launch);
}

bt_fault ISA(delta_rule_backward)(const bt_delta_rule_backward_args *args, const bt_launch *launch)
{
    return bt_delta_rule_run(args, true, BT_TARGET_CPU, run_phase, launch);
}
