/* Job-shop scheduling: orders each machine's tasks so that the last of all ends early. The results
 * depend on nothing but the tasks, so every rank that asks gets the same. */
#ifndef BT_PASSES_JOB_SHOP_H
#define BT_PASSES_JOB_SHOP_H

#include <stdbool.h>
#include <stdint.h>

enum { BT_NO_TASK = -1, BT_TASK_PREDECESSORS = 4 };

typedef struct {
    int32_t machine, duration; /* the duration is positive */
    int32_t predecessors[BT_TASK_PREDECESSORS];
    int64_t end;
} bt_task;

typedef struct {
    bt_task *tasks;
    int32_t count, machines;
    int32_t latency; /* from a task to a successor on another machine */
    int64_t makespan;
} bt_job_shop;

/* Fills `order` with the tasks' indices, the earliest end first. */
void bt_job_shop_sort(const bt_job_shop *shop, int32_t *order);

/* Takes the tasks' ends as priorities, each later than its predecessors', and makes them those of a
 * valid schedule. False if memory runs out. */
bool bt_job_shop_schedule(bt_job_shop *shop);

#endif
