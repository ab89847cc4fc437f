/* The recovery policy. Each function that returns bool says whether this process makes another
 * attempt. */
#include "coordinator/supervisor/supervisor.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "coordinator/job/progress.h"
#include "coordinator/launchers/ranks.h"
#include "coordinator/launchers/slurm/excluded_nodes.h"
#include "coordinator/supervisor/attempt.h"
#include "coordinator/supervisor/tool.h"

enum { BACK_OFF_FACTOR = 4, BACK_OFF_SECONDS_MAX = 300 };
enum { NODE_TIMEOUT_SECONDS = 450, NODE_PROBE_SECONDS = 5 }; /* SlurmdTimeout is 300 by default */

static bool leave(bt_supervision *s, Bt__State state, int exit_status, const char *reason)
{
    s->job_status->state = state;
    s->job_status->exit_status = exit_status;
    bt_job_set_text(&s->job_status->reason, reason);
    bt_supervision_publish(s);
    return false;
}

static bool give_up(bt_supervision *s, const char *cause)
{
    int64_t fruitless = s->job_status->barren_attempts;
    bt_path reason = bt_path_format("%s; `bt resume` tries again", cause);
    if (fruitless > 1)
        reason = bt_path_format("%" PRId64 " attempts in a row saved nothing new: %s", fruitless,
                                reason.text);
    bt_log(BT_LOG_ERROR, "%s", reason.text);
    return leave(s, BT__STATE__FAILED, BT_EXIT_FAILED, reason.text);
}

static bool is_out_of_retries(const bt_supervision *s)
{
    return s->job_status->barren_attempts >= BT_MAX(s->spec->recovery.retries, 1);
}

static void credit_progress(const bt_supervision *s)
{
    bt_path_refresh(bt_path_format("%s/checkpoints", s->spec->output).text);
    int64_t newest = bt_newest_checkpoint(s->spec->output);
    if (newest > s->job_status->checkpoint_step)
        s->job_status->barren_attempts = 0;
    s->job_status->checkpoint_step = newest;
}

/* The status is written first, since a requeue kills this process. */
static bool go_to_next_allocation(bt_supervision *s)
{
    leave(s, BT__STATE__QUEUED, BT_EXIT_STOPPED, "waiting for its next allocation");
    bt_error err = {0};
    if (bt_allocation_requeue(s->allocation, s->job_status, &err) != BT_OK)
        return give_up(s, err.message);
    bt_reporter_status(s->reporter, s->job_status); /* which may now name a successor */
    return false;
}

static bool after_interruption(bt_supervision *s)
{
    if (!s->allocation)
        return leave(s, BT__STATE__PAUSED, BT_EXIT_STOPPED,
                     "stopped by a signal; `bt resume` goes on");
    /* Being pre-empted is no fault of the job, but a time limit that leaves no room for a step
     * would go on for ever. */
    bool ran_out = s->signal == SIGUSR1 || bt_allocation_is_running_out(s->allocation);
    if (ran_out && is_out_of_retries(s))
        return give_up(s, s->job_info->n_command
                              ? "its time ran out"
                              : "its time ran out before the first step; raise resources.time");
    if (!ran_out && s->job_status->barren_attempts > 0)
        s->job_status->barren_attempts--;
    return go_to_next_allocation(s);
}

/* Exponential back-off, since a fault that recurs at once, such as a full disk, may need time to
 * clear. */
static double seconds_to_back_off(const bt_supervision *s)
{
    int64_t fruitless = s->job_status->barren_attempts;
    return fruitless ? BT_MIN(pow(BACK_OFF_FACTOR, (double)fruitless - 1), BACK_OFF_SECONDS_MAX)
                     : 0;
}

/* Returns false if a signal, a pause or a cancel cut the wait short. */
static bool back_off(bt_supervision *s, double seconds)
{
    double end = bt_clock_seconds() + seconds;
    while (bt_clock_seconds() < end && !s->signal &&
           bt_requested_state_read(s->folder) == BT__STATE__RUNNING)
        s->signal = bt_ranks_await_signal();
    return !s->signal && bt_clock_seconds() >= end;
}

/* Slurm takes minutes to mark a dead node down, and until then neither requeues the job nor lets a
 * successor start. */
static void await_node(bt_supervision *s, const char *node)
{
    double end = bt_clock_seconds() + NODE_TIMEOUT_SECONDS;
    while (bt_clock_seconds() < end && bt_allocation_is_held_up_by(s->allocation, node) &&
           back_off(s, NODE_PROBE_SECONDS))
        continue;
}

static bool after_failure(bt_supervision *s, const bt_verdict *verdict)
{
    /* A launch that a node misses costs no retry, until that node has failed twice. */
    if (verdict->is_host_absent && s->job_status->barren_attempts > 0 &&
        !bt_nodes_count_in(bt_excluded_nodes(s->job_status).text, verdict->host.text))
        s->job_status->barren_attempts--;
    if (s->spec->recovery.retries == 0 || is_out_of_retries(s))
        return give_up(s, verdict->cause.text);
    if (s->allocation && *verdict->host.text)
        bt_excluded_nodes_count_failure(s->job_status, verdict->host.text);
    bt_supervision_note(s, verdict->cause.text);
    if (s->allocation && bt_allocation_should_move(s->allocation, s->job_status))
        return go_to_next_allocation(s);
    if (verdict->is_host_absent)
        await_node(s, verdict->host.text);
    back_off(s, seconds_to_back_off(s));
    return true;
}

static bool obey_requested_state(bt_supervision *s)
{
    Bt__State requested = bt_requested_state_read(s->folder);
    return requested == BT__STATE__RUNNING ||
           leave(s, requested, BT_EXIT_STOPPED, bt_stop_reason(requested));
}

static bool after_attempt(bt_supervision *s, const bt_verdict *verdict)
{
    credit_progress(s);
    if (bt_supervision_is_superseded(s))
        return false;
    if (verdict->exit_status == BT_EXIT_DONE)
        return leave(s, BT__STATE__SUCCEEDED, BT_EXIT_DONE, "");
    if (verdict->exit_status == BT_EXIT_BAD_INPUT)
        return leave(s, BT__STATE__FAILED, BT_EXIT_BAD_INPUT, verdict->cause.text);
    if (verdict->has_diverged)
        return leave(s, BT__STATE__FAILED, BT_EXIT_FAILED, verdict->cause.text);
    if (!obey_requested_state(s))
        return false;
    if (verdict->exit_status == BT_EXIT_STOPPED || s->signal ||
        (s->allocation && !bt_allocation_is_live(s->allocation)))
        return after_interruption(s);
    return after_failure(s, verdict);
}

/* An attempt is counted as making no progress from its start, so that the count survives if this
 * process dies with it. */
static bool make_attempt(bt_supervision *s)
{
    if (!obey_requested_state(s))
        return false;
    credit_progress(s);
    if (is_out_of_retries(s))
        return give_up(s, "its processes were killed, or their machine failed");
    s->job_status->barren_attempts++;
    if (s->signal)
        return after_interruption(s);
    s->job_status->state = BT__STATE__RUNNING;
    s->job_status->exit_status = BT_EXIT_STOPPED;
    bt_job_set_text(&s->job_status->reason, "");
    bt_verdict verdict =
        s->job_info->n_command ? bt_supervision_run_tool(s) : bt_supervision_attempt(s);
    return after_attempt(s, &verdict);
}

static bt_status open_job(bt_supervision *s, bt_error *err)
{
    bt_path_refresh(bt_job_spec_path(s->folder).text);
    s->job_status = bt_job_status_read(s->folder);
    /* Starting from an empty status would forget the job's retries and excluded nodes. */
    if (!s->job_status && errno != EINVAL && !bt_errno_is_lasting(errno))
        return BT_FAIL(err, BT_FAILED, "cannot read the status of the job in %s: %m", s->folder);
    if (!s->job_status)
        s->job_status = bt__standing__unpack(NULL, 0, NULL);
    if (!s->job_status)
        return BT_OUT_OF_MEMORY(err);
    s->job_status->attempts = bt_latest_attempt(s->folder, s->job_status->attempts);
    s->job_info = bt_record_read(bt_job_info_path(s->folder).text, &bt__charter__descriptor);
    if (!s->job_info)
        return BT_FAIL(
            err, BT_FAILED,
            "cannot read %s; under Slurm, BT_HOME must be on storage that the nodes share",
            bt_job_info_path(s->folder).text);
    s->reporter = bt_reporter_open(s->job_info, 0);
    BT_TRY(err, bt_spec_load_stored(bt_job_spec_path(s->folder).text, &s->spec, err));
    /* The spec's paths are absolute, so the job can do without a working folder that has gone. */
    if (chdir(s->job_info->working_folder) != 0 && chdir(s->folder) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot enter %s: %m", s->folder);
    return BT_OK;
}

static void export_variables(const bt_spec_texts *assignments)
{
    for (size_t i = 0; i < assignments->count; i++) {
        const char *name = assignments->items[i], *equals = strchr(name, '=');
        if (equals) /* a bare name has its value in the submitter's environment */
            setenv(bt_path_format("%.*s", (int)(equals - name), name).text, equals + 1, 1);
    }
}

static bt_status supervise(bt_supervision *s, bool in_slurm, int *exit_status, bt_error *err)
{
    BT_TRY(err, open_job(s, err));
    if (in_slurm) {
        BT_TRY(err, bt_allocation_open(s->folder, s->spec, &s->allocation, err));
        if (!s->allocation) {
            bt_log(BT_LOG_INFO, "another Slurm job looks after %s", s->folder);
            return BT_OK;
        }
        bt_job_set_text(&s->job_status->slurm_id, bt_slurm_id_read(s->folder).text);
    }
    export_variables(&s->spec->resources.env);
    if (s->job_status->state == BT__STATE__RUNNING)
        bt_supervision_note(s, "it was lost with its supervisor or its node");
    if (bt_state_is_active(s->job_status->state))
        while (make_attempt(s))
            continue;
    *exit_status = (int)s->job_status->exit_status;
    return BT_OK;
}

int bt_supervise(const char *folder, bool in_slurm)
{
    bt_ranks_hold_signals();
    signal(SIGXFSZ, SIG_IGN);
    bt_supervision s = {.folder = folder};
    bt_error err = {0};
    int exit_status = BT_EXIT_STOPPED;
    if (supervise(&s, in_slurm, &exit_status, &err) != BT_OK) {
        exit_status = bt_error_report(&err);
        if (s.job_status)
            leave(&s, BT__STATE__FAILED, exit_status, err.message);
    }
    bt_reporter_close(s.reporter);
    bt_allocation_close(s.allocation);
    bt_message_free(s.job_status);
    bt_message_free(s.job_info);
    bt_spec_destroy(s.spec);
    return exit_status;
}
