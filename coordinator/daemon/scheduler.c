#include "coordinator/daemon/scheduler.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/daemon/local_jobs.h"
#include "coordinator/daemon/reserve.h"
#include "coordinator/daemon/slurm_jobs.h"
#include "coordinator/launchers/launcher.h"

enum { RETRY_SECONDS = 5 };

static bt_status advance(bt_ledger *ledger, bt_active_job *job, bt_error *err)
{
    return bt_launcher_named(job->record->launcher) == &bt_slurm_launcher
               ? bt_slurm_job_advance(ledger, job, err)
               : bt_local_job_advance(ledger, job, err);
}

void bt_scheduler_advance(bt_ledger *ledger)
{
    double now = bt_clock_seconds();
    bt_error err = {0};
    BT_EACH(job, ledger->queue) {
        if (now < job->look_at || advance(ledger, job, &err) == BT_OK)
            continue;
        /* Its wish may lack room for its file. */
        if (job->record->wanted_state != BT__STATE__RUNNING)
            bt_reserve_spend(ledger->home);
        bt_log(BT_LOG_WARNING, "job %" PRId64 ": %s; trying again soon", job->record->id,
               err.message);
        bt_job_set_text(&job->record->reason, bt_printable(err.message).text);
        job->look_at = now + RETRY_SECONDS;
    }
    bt_ledger_drop_stopped(ledger);
    bt_survey_advance(&ledger->survey, &ledger->queue);
}
