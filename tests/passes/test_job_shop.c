/* Job-shop scheduling, on random tasks. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "base/array.h"
#include "passes/job_shop.h"

enum { TASKS_MAX = 60, MACHINES_MAX = 5 };

static int64_t ready_at(const bt_job_shop *shop, const bt_task *task)
{
    int64_t ready = 0;
    for (int i = 0; i < BT_TASK_PREDECESSORS; i++)
        if (task->predecessors[i] != BT_NO_TASK) {
            const bt_task *earlier = &shop->tasks[task->predecessors[i]];
            ready = BT_MAX(ready,
                           earlier->end + (earlier->machine == task->machine ? 0 : shop->latency));
        }
    return ready;
}

/* Each machine takes its tasks in the order of their indices, which is a valid schedule. */
static void add_random_tasks(bt_job_shop *shop, unsigned *seed)
{
    int64_t free_from[MACHINES_MAX] = {0};
    for (int32_t index = 0; index < shop->count; index++) {
        bt_task *task = &shop->tasks[index];
        task->machine = rand_r(seed) % shop->machines;
        task->duration = 1 + rand_r(seed) % 9;
        for (int i = 0; i < BT_TASK_PREDECESSORS; i++)
            task->predecessors[i] =
                index && rand_r(seed) % 3 == 0 ? rand_r(seed) % index : BT_NO_TASK;
        task->end = BT_MAX(ready_at(shop, task), free_from[task->machine]) + task->duration;
        free_from[task->machine] = task->end;
        shop->makespan = BT_MAX(shop->makespan, task->end);
    }
}

static void assert_valid(const bt_job_shop *shop)
{
    int64_t last = 0;
    for (const bt_task *task = shop->tasks; task < shop->tasks + shop->count; task++) {
        assert_true(task->end - task->duration >= ready_at(shop, task));
        for (const bt_task *other = shop->tasks; other < task; other++)
            assert_true(other->machine != task->machine ||
                        other->end <= task->end - task->duration ||
                        task->end <= other->end - other->duration);
        last = BT_MAX(last, task->end);
    }
    assert_int_equal(shop->makespan, last);
}

static void a_schedule_stays_valid_and_gets_no_longer(void **state)
{
    (void)state;
    enum { ROUNDS = 500 };
    int shortened = 0;
    for (unsigned round = 0, seed = 1; round < ROUNDS; round++) {
        bt_task tasks[TASKS_MAX];
        bt_job_shop shop = {tasks, .count = 1 + rand_r(&seed) % TASKS_MAX};
        shop.machines = 1 + rand_r(&seed) % MACHINES_MAX;
        shop.latency = rand_r(&seed) % 4;
        add_random_tasks(&shop, &seed);
        const int64_t before = shop.makespan;
        assert_true(bt_job_shop_schedule(&shop));
        assert_valid(&shop);
        assert_true(shop.makespan <= before);
        shortened += shop.makespan < before;
    }
    assert_true(shortened > ROUNDS / 2);
}

/* No gap opens for the short task, so only the backward pass finds that it is the urgent one. */
static void a_task_that_others_wait_for_moves_ahead(void **state)
{
    (void)state;
    enum { NONE = BT_NO_TASK };
    bt_task tasks[] = {{0, 5, {NONE, NONE, NONE, NONE}, .end = 5},
                       {0, 1, {NONE, NONE, NONE, NONE}, .end = 6},
                       {1, 5, {1, NONE, NONE, NONE}, .end = 11}};
    bt_job_shop shop = {tasks, BT_COUNT(tasks), .machines = 2};
    assert_true(bt_job_shop_schedule(&shop));
    assert_valid(&shop);
    assert_int_equal(shop.makespan, 6);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_schedule_stays_valid_and_gets_no_longer),
        cmocka_unit_test(a_task_that_others_wait_for_moves_ahead),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
