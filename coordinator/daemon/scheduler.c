#include "coordinator/daemon/scheduler.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/daemon/local_jobs.h"
#include "coordinator/daemon/reserve.h"
#include "coordinator/daemon/slurm_jobs.h"
#include "coordinator/daemon/waiting_jobs.h"
#include "coordinator/launchers/launcher.h"

enum { RETRY_SECONDS = 5 };

static bt_status advance(bt_job_table *table, bt_active_job *job, bt_error *err)
{
    if (job->submission->after)
        return bt_waiting_job_advance(table, job, err);
    return bt_launcher_named(job->record->launcher) == &bt_slurm_launcher
               ? bt_slurm_job_advance(table, job, err)
               : bt_local_job_advance(table, job, err);
}

void bt_scheduler_advance(bt_job_table *table)
{
    double now = bt_clock_seconds();
    bt_error err = {0};
    BT_EACH(job, table->queue) {
        if (now < job->check_at || advance(table, job, &err) == BT_OK)
            continue;
        /* The disk may be too full for the file that records a pause or a cancel. */
        if (job->record->wanted_state != BT__STATE__RUNNING)
            bt_reserve_spend(table->home);
        bt_log(BT_LOG_WARNING, "job %" PRId64 ": %s; trying again soon", job->record->id,
               err.message);
        bt_job_set_text(&job->record->reason, bt_printable(err.message).text);
        job->check_at = now + RETRY_SECONDS;
    }
    bt_job_table_drop_stopped(table);
    bt_slurm_poll_advance(&table->poll, &table->queue);
}
