#include "coordinator/supervisor/attempt.h"

#include <inttypes.h>
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/launch.h"
#include "base/log.h"
#include "coordinator/job/attempts.h"
#include "coordinator/launchers/ranks.h"
#include "coordinator/launchers/slurm/excluded_nodes.h"

enum {
    CANCEL_GRACE_SECONDS = 30, /* until the ranks are killed; a pause has no such limit */
    REPORT_SECONDS =
        10, /* the status is resent, for a restarted coordinator that cannot read the job's files */
    PROBED_NODES_MAX = 64,
};

typedef struct {
    bt_supervision *supervision;
    bt_heartbeats *heartbeats;
    double read_at, report_at, kill_at;
    json_t *summary; /* once the attempt has its number */
    bt_ranks_control control;
    bool has_verdict, has_asked_to_stop;
    bt_verdict verdict;
} watch;

bool bt_supervision_is_superseded(const bt_supervision *s)
{
    return bt_attempt_is_superseded((bt_attempt){s->folder, s->job_status->attempts});
}

void bt_supervision_publish(const bt_supervision *s)
{
    bt_error err = {0};
    if (bt_supervision_is_superseded(s))
        return;
    if (bt_job_status_write(s->folder, s->job_status, &err) != BT_OK)
        bt_log(BT_LOG_WARNING, "%s", err.message);
    bt_reporter_status(s->reporter, s->job_status);
}

void bt_supervision_note(bt_supervision *s, const char *incident)
{
    bt_path line = bt_path_format("attempt %" PRId64 ": %s", s->job_status->attempts, incident);
    bt_log(BT_LOG_WARNING, "%s", line.text);
    bt_job_set_text(&s->job_status->incident, line.text);
    bt_supervision_publish(s);
}

static void check_ranks(watch *w)
{
    bt_supervision *s = w->supervision;
    bt_heartbeats_read(w->heartbeats);
    /* The first verdict stands: ranks that die later were killed because of it. */
    w->has_verdict = w->has_verdict || bt_heartbeats_find_fault(w->heartbeats, &w->verdict);
    if (w->has_verdict || bt_supervision_is_superseded(s))
        w->kill_at = 0;
    bt_path straggler;
    if (bt_heartbeats_find_straggler(w->heartbeats, &straggler))
        bt_supervision_note(s, straggler.text);
}

static bt_order decide(void *context)
{
    watch *w = context;
    const bt_supervision *s = w->supervision;
    double now = bt_clock_seconds();
    if (now >= w->read_at) {
        w->read_at = now + bt_heartbeat_seconds(s->spec->recovery.stall);
        check_ranks(w);
    }
    if (now >= w->report_at) {
        w->report_at = now + REPORT_SECONDS;
        bt_reporter_status(s->reporter, s->job_status);
    }
    Bt__State requested = bt_requested_state_read(s->folder);
    if (requested == BT__STATE__CANCELLED)
        w->kill_at = BT_MIN(w->kill_at, now + CANCEL_GRACE_SECONDS);
    if (now >= w->kill_at)
        return BT_ORDER_KILL;
    bool stops = requested != BT__STATE__RUNNING || bt_allocation_is_running_out(s->allocation);
    /* mpirun may have no rank on this machine, and need not pass a signal on. */
    if ((stops || w->control.signal) && !w->has_asked_to_stop)
        w->has_asked_to_stop =
            bt_file_claim(bt_stop_path((bt_attempt){s->folder, s->job_status->attempts}).text);
    return stops ? BT_ORDER_STOP : BT_ORDER_RUN;
}

static bt_status compose_command(const bt_supervision *s, bt_strings *command, bt_error *err)
{
    bt_path spec_path = bt_job_spec_path(s->folder);
    s->job_status->ranks = s->spec->resources.ranks;
    if (s->allocation)
        BT_TRY(err,
               bt_allocation_command(s->allocation, s->job_status, spec_path.text, command, err));
    else
        bt_ranks_command(command, s->job_status->ranks, spec_path.text);
    bt_launch_announce((int)s->job_status->ranks);
    if (s->job_info->stop_at)
        bt_strings_add(command, "--stop-at=%" PRId64, s->job_info->stop_at);
    if (s->job_info->allow_change)
        bt_strings_add(command, "--allow-change");
    if (s->job_info->saves_nothing)
        bt_strings_add(command, "--no-checkpoints");
    if (s->job_info->measures_hardware)
        bt_strings_add(command, "--measure");
    return BT_OK;
}

bt_status bt_supervision_claim_attempt(const bt_supervision *s, bt_attempt *attempt, bt_error *err)
{
    *attempt = (bt_attempt){s->folder, s->job_status->attempts + 1};
    if (mkdir(bt_attempt_folder(*attempt).text, 0777) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot create %s: %m", bt_attempt_folder(*attempt).text);
    s->job_status->attempts = attempt->number;
    setenv(BT_JOB_FOLDER_VARIABLE, s->folder, 1);
    setenv(BT_ATTEMPT_VARIABLE, bt_path_format("%" PRId64, attempt->number).text, 1);
    setenv(BT_HEARTBEAT_SECONDS_VARIABLE,
           bt_path_format("%g", bt_heartbeat_seconds(s->spec->recovery.stall)).text, 1);
    bt_log(BT_LOG_INFO, "--- attempt %" PRId64 "%s%s ---", attempt->number,
           s->allocation ? " in Slurm job " : "", s->job_status->slurm_id);
    return BT_OK;
}

/* Finds a node that started no ranks, and so wrote no heartbeat. An excluded node may not have been
 * asked to start any, so it is blamed last. After a failed launch Slurm kills the other nodes'
 * ranks, which may then seem to be at fault, or be gone before their first heartbeat; in those
 * cases the nodes are probed. */
static void blame_absent_node(watch *w)
{
    const bt_supervision *s = w->supervision;
    int started = bt_heartbeats_count_on(w->heartbeats, NULL), probes = 0;
    bool is_plain = started > 0 && !(w->has_verdict && *w->verdict.host.text);
    bool is_ending = s->signal || bt_requested_state_read(s->folder) != BT__STATE__RUNNING;
    if (!s->allocation || started == s->job_status->ranks || (!is_plain && is_ending) ||
        (w->has_verdict && (w->verdict.exit_status != BT_EXIT_FAILED || w->verdict.has_diverged)))
        return;
    bt_strings nodes = {0};
    bt_allocation_list_nodes(s->allocation, &nodes);
    bt_path avoided = bt_excluded_nodes(s->job_status);
    const char *absent = NULL;
    BT_EACH(node, nodes.list)
        if (!bt_heartbeats_count_on(w->heartbeats, *node) &&
            (!absent || bt_nodes_count_in(avoided.text, absent)) &&
            (is_plain || (probes++ < PROBED_NODES_MAX && !bt_node_answers(*node))))
            absent = *node;
    if (absent) {
        w->has_verdict = true;
        w->verdict = (bt_verdict){
            BT_EXIT_FAILED,
            bt_path_format("%s started none of its ranks: it is down, or cannot run %s", absent,
                           bt_installed_path("bin/bt-worker").text),
            bt_path_format("%s", absent), .is_host_absent = true};
    }
    bt_strings_clear(&nodes);
}

static bt_status run_ranks(watch *w, bt_strings *command, int *exit_status, bt_error *err)
{
    bt_supervision *s = w->supervision;
    bt_attempt attempt;
    BT_TRY(err, bt_supervision_claim_attempt(s, &attempt, err));
    w->summary =
        json_pack("{sf ss}", "started_at", bt_clock_date(), "slurm_id", s->job_status->slurm_id);
    bt_attempt_summary_write(attempt, w->summary);
    BT_TRY(err, compose_command(s, command, err));
    bt_supervision_publish(s);
    w->heartbeats =
        bt_heartbeats_create(attempt, (int)s->job_status->ranks, s->spec->recovery.stall);
    if (!w->heartbeats)
        return BT_OUT_OF_MEMORY(err);
    w->control = (bt_ranks_control){decide, w, .signal = s->signal};
    bt_status status = bt_ranks_run(command, &w->control, exit_status, err);
    s->signal = w->control.signal;
    /* The exit status of srun or mpirun mixes those of all ranks, even the ones that it killed. */
    bt_heartbeats_read(w->heartbeats);
    w->has_verdict = w->has_verdict || bt_heartbeats_find_exit(w->heartbeats, &w->verdict);
    blame_absent_node(w);
    return status;
}

static const char *cause_of_stop(const bt_supervision *s)
{
    Bt__State requested = bt_requested_state_read(s->folder);
    if (requested != BT__STATE__RUNNING)
        return bt_stop_reason(requested);
    if (s->allocation && (s->signal == SIGUSR1 || bt_allocation_is_running_out(s->allocation)))
        return "stopped before the time limit";
    return s->allocation ? "stopped by a pre-emption, a requeue or a signal"
                         : "stopped by a signal";
}

static void sum_up(const watch *w)
{
    const bt_supervision *s = w->supervision;
    int exit_status = w->verdict.exit_status;
    const char *cause = exit_status == BT_EXIT_STOPPED ? cause_of_stop(s) : w->verdict.cause.text;
    json_object_set_new(w->summary, "ended_at", json_real(bt_clock_date()));
    json_object_set_new(w->summary, "exit_status", json_integer(exit_status));
    json_object_set_new(w->summary, "cause", json_string(bt_printable(cause).text));
    bt_attempt_summary_write((bt_attempt){s->folder, s->job_status->attempts}, w->summary);
    json_decref(w->summary);
}

bt_verdict bt_supervision_attempt(bt_supervision *s)
{
    watch w = {.supervision = s, .kill_at = INFINITY};
    bt_strings command = {0};
    bt_error err = {0};
    int exit_status = BT_EXIT_FAILED;
    bt_status status = run_ranks(&w, &command, &exit_status, &err);
    bt_strings_clear(&command);
    bt_heartbeats_destroy(w.heartbeats);
    /* Only a rank's exit record can report success or bad input: srun may exit with 0 having run no
     * rank. */
    if (!w.has_verdict && status != BT_OK)
        w.verdict = (bt_verdict){BT_EXIT_FAILED, .cause = bt_path_format("%s", err.message)};
    else if (!w.has_verdict)
        w.verdict = (bt_verdict){exit_status == BT_EXIT_STOPPED ? BT_EXIT_STOPPED : BT_EXIT_FAILED,
                                 .cause = {"the ranks did not start, or left no exit record"}};
    sum_up(&w);
    return w.verdict;
}
