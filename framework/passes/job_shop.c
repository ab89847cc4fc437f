/* List scheduling with double justification. Each task in turn takes the first gap on its machine
 * that it fits. The same is then done backwards from the end, and forwards again, each time in the
 * order of the schedule before. That never lengthens the schedule, and closes many gaps. */
#include "passes/job_shop.h"

#include <stdlib.h>
#include <string.h>

#include "base/array.h"

typedef struct {
    bt_job_shop *shop;
    int32_t *order;
    int32_t *previous, *latest; /* a list for each machine, from its last task back */
    int64_t *ready;
} listing;

static int by_end(const void *left, const void *right, void *tasks)
{
    const int32_t a = *(const int32_t *)left, b = *(const int32_t *)right;
    const int64_t later = ((const bt_task *)tasks)[a].end - ((const bt_task *)tasks)[b].end;
    return later ? (later > 0) - (later < 0) : a - b;
}

void bt_job_shop_sort(const bt_job_shop *shop, int32_t *order)
{
    for (int32_t task = 0; task < shop->count; task++)
        order[task] = task;
    qsort_r(order, (size_t)shop->count, sizeof *order, by_end, shop->tasks);
}

static void insert(const listing *l, int32_t task, int64_t ready)
{
    bt_task *tasks = l->shop->tasks, *own = &tasks[task];
    int32_t *link = &l->latest[own->machine], *chosen = link;
    for (int64_t gap_end = INT64_MAX; gap_end >= ready + own->duration;) {
        const int64_t start = *link == BT_NO_TASK ? ready : BT_MAX(ready, tasks[*link].end);
        if (start + own->duration <= gap_end)
            chosen = link, own->end = start + own->duration;
        if (*link == BT_NO_TASK)
            break;
        gap_end = tasks[*link].end - tasks[*link].duration;
        link = &l->previous[*link];
    }
    l->previous[task] = *chosen;
    *chosen = task;
    l->shop->makespan = BT_MAX(l->shop->makespan, own->end);
}

static int32_t latency(const bt_job_shop *shop, int32_t earlier, int32_t later)
{
    return shop->tasks[earlier].machine == shop->tasks[later].machine ? 0 : shop->latency;
}

static void start_pass(const listing *l)
{
    bt_job_shop_sort(l->shop, l->order);
    for (int32_t machine = 0; machine < l->shop->machines; machine++)
        l->latest[machine] = BT_NO_TASK;
    l->shop->makespan = 0;
}

static void list_forwards(const listing *l)
{
    const bt_task *tasks = l->shop->tasks;
    start_pass(l);
    for (const int32_t *task = l->order; task < l->order + l->shop->count; task++) {
        int64_t ready = 0;
        for (int i = 0; i < BT_TASK_PREDECESSORS; i++) {
            const int32_t earlier = tasks[*task].predecessors[i];
            if (earlier != BT_NO_TASK)
                ready = BT_MAX(ready, tasks[earlier].end + latency(l->shop, earlier, *task));
        }
        insert(l, *task, ready);
    }
}

/* Time runs from the end here. It leaves the tasks' starts, as the next pass's priorities. */
static void list_backwards(const listing *l)
{
    bt_task *tasks = l->shop->tasks;
    start_pass(l);
    memset(l->ready, 0, (size_t)l->shop->count * sizeof *l->ready);
    for (const int32_t *task = l->order + l->shop->count; task-- > l->order;) {
        insert(l, *task, l->ready[*task]);
        for (int i = 0; i < BT_TASK_PREDECESSORS; i++) {
            const int32_t earlier = tasks[*task].predecessors[i];
            if (earlier != BT_NO_TASK)
                l->ready[earlier] =
                    BT_MAX(l->ready[earlier], tasks[*task].end + latency(l->shop, earlier, *task));
        }
    }
    for (bt_task *task = tasks; task < tasks + l->shop->count; task++)
        task->end = l->shop->makespan - task->end;
}

bool bt_job_shop_schedule(bt_job_shop *shop)
{
    enum { ROUNDS = 2 };
    const size_t count = (size_t)shop->count;
    int32_t *indices = calloc(2 * count + (size_t)shop->machines, sizeof *indices);
    int64_t *ready = calloc(count, sizeof *ready);
    const bool allocated = indices && ready;
    if (allocated) {
        const listing l = {shop, indices, indices + count, indices + 2 * count, ready};
        list_forwards(&l);
        for (int round = 0; round < ROUNDS; round++) {
            list_backwards(&l);
            list_forwards(&l);
        }
    }
    free(indices);
    free(ready);
    return allocated;
}
