/* Sends a job's reports to the coordinator. Sending never blocks and never fails: training goes on
 * whether or not anyone listens. Every call accepts a NULL reporter. */
#ifndef BT_PROTO_REPORTER_H
#define BT_PROTO_REPORTER_H

#include <stdbool.h>
#include <stdint.h>

#include "base/metrics.h"
#include "proto/wire.h"

typedef struct bt_reporter bt_reporter;

typedef struct {
    int64_t step, steps, tokens, memory_bytes;
    double loss, grad_norm, lr, step_ms, tokens_per_s;
    bool validated;
    double validation_loss;
    double mfu, straggling;
    bt_metric_list named; /* borrowed */
} bt_step_report;

/* Borrows the job info. NULL if there is none, or if no coordinator knows the job. */
bt_reporter *bt_reporter_open(const bt_job_info *job_info, int64_t attempt);
void bt_reporter_close(bt_reporter *reporter); /* gives unsent reports a short while */

void bt_reporter_step(bt_reporter *reporter, const bt_step_report *report);
void bt_reporter_checkpoint(bt_reporter *reporter, int64_t step);
void bt_reporter_status(bt_reporter *reporter, const bt_job_status *job_status);

#endif
