/* The commands that hand specs to the coordinator: submit and resume. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "base/output.h"
#include "coordinator/cli/chain.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/dry_run.h"
#include "coordinator/cli/follow.h"
#include "coordinator/cli/plan.h"
#include "coordinator/cli/preflight.h"
#include "coordinator/cli/send.h"
#include "coordinator/cli/sweep.h"

typedef struct {
    bt_invocation *call;
    bt_submission *submissions; /* several in a sweep */
    size_t count;
    json_t *json;           /* a list, for --json */
    int64_t after, stop_at; /* or 0 */
} submitting;

static bt_status send_submissions(const submitting *s, bt_error *err)
{
    for (size_t i = 0; i < s->count && s->call->dry_run; i++)
        BT_TRY(err, bt_dry_run(&s->submissions[i], s->json, err));
    if (s->call->dry_run)
        return BT_OK;
    BT_TRY(err, s->count > 1 ? bt_sweep_send(s->submissions, s->count, err)
                             : bt_submission_send(s->submissions, err));
    for (size_t i = 0; i < s->count && !s->json; i++)
        printf("%" PRId64 "\n", s->submissions[i].job->id);
    if (bt_stdout_flush(err) != BT_OK)
        return BT_FAIL(err, BT_FAILED, "%s; `bt jobs` lists what was queued, from job %" PRId64,
                       err->message, s->submissions->job->id);
    return BT_OK;
}

static bt_status await_job(const submitting *s, Bt__Job **job, off_t log_offset, bt_error *err)
{
    if (isatty(STDERR_FILENO))
        bt_log(BT_LOG_INFO, "Ctrl-C leaves the job running; `bt cancel %" PRId64 "` stops it",
               (*job)->id);
    BT_TRY(err, bt_follow(job, (bt_following){stderr, log_offset, .shows_progress = true}, err));
    bt_invocation quiet = {0};
    BT_TRY(err, bt_conclude(*job, true, &quiet, err));
    if (s->call->exit_status == BT_EXIT_DONE)
        s->call->exit_status = quiet.exit_status;
    return BT_OK;
}

static bt_status parse_options(submitting *s, bt_error *err)
{
    const bt_invocation *call = s->call;
    char *end = "";
    s->stop_at = call->stop_at ? strtoll(call->stop_at, &end, 10) : 0;
    if (*end || (call->stop_at && s->stop_at < 1))
        return BT_FAIL(err, BT_BAD_INPUT, "--stop-at takes a step, from 1, not '%s'",
                       call->stop_at);
    if (call->after && call->dry_run)
        return BT_FAIL(err, BT_BAD_INPUT, "--dry-run needs the job's inputs, so leave out --after");
    return call->after ? bt_parse_job_id(call->after, &s->after, err) : BT_OK;
}

/* An older coordinator would ignore the newer fields, and start the job at once or not stop it. */
static bt_status check_coordinator(const submitting *s, bt_error *err)
{
    bool is_chained = s->after || s->call->tool;
    if (s->call->dry_run || (!is_chained && !s->stop_at))
        return BT_OK;
    bool is_remote;
    BT_TRY(err, bt_client_is_remote(&is_remote, err));
    if (is_remote && is_chained)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "another account's coordinator cannot start a job for you later, or run a "
                       "tool; unset BT_COORDINATOR to use your own");
    return bt_client_check_revision(err);
}

/* Every spec is checked before the first is sent, so that a mistake does not queue half of a sweep.
 */
static bt_status load_submissions(submitting *s, const char *path, bt_error *err)
{
    const bt_invocation *call = s->call;
    for (size_t i = 0; i < s->count; i++) {
        bt_submission *submission = &s->submissions[i];
        BT_TRY(err, call->tool ? bt_chain_tool(submission, call->tool, &call->overrides, err)
                               : bt_sweep_load(call, path, i, submission, err));
        submission->message.after = s->after;
        submission->message.stop_at = s->stop_at;
    }
    BT_TRY(err, bt_sweep_check_outputs(s->submissions, s->count, err));
    if (!call->tool && !s->after)
        BT_TRY(err, bt_preflight(s->submissions, s->count, err));
    for (size_t i = 0; i < s->count; i++) {
        BT_TRY(err, bt_plan_check(&s->submissions[i], err));
        BT_TRY(err, bt_submission_check_resources(&s->submissions[i], err));
    }
    return check_coordinator(s, err);
}

/* With NULL for the path, a tool job; or the job that is resumed, as it was last submitted. */
static bt_status send_specs(submitting *s, const char *path, bt_error *err)
{
    const bt_invocation *call = s->call;
    off_t log_offset = s->submissions->job ? bt_log_end(s->submissions->job) : 0;
    if (path || call->tool)
        BT_TRY(err, load_submissions(s, path, err));
    BT_TRY(err, send_submissions(s, err));
    for (size_t i = 0; i < s->count && !call->dry_run; i++) {
        if (call->wait)
            BT_TRY(err, await_job(s, &s->submissions[i].job, log_offset, err));
        if (s->json)
            json_array_append_new(s->json, bt_job_to_json(s->submissions[i].job));
    }
    if (!s->json)
        return BT_OK;
    return bt_print_json(json_incref(call->sweeps.count ? s->json : json_array_get(s->json, 0)),
                         err);
}

static const char *override_of(const bt_words *overrides, const char *start)
{
    const char *value = NULL;
    BT_EACH(assignment, *overrides)
        if (strncmp(*assignment, start, strlen(start)) == 0)
            value = *assignment + strlen(start);
    return value;
}

/* A stored spec has its ranks filled in, and those should follow a change of nodes or GPUs. */
static bt_status send_stored_spec(submitting *s, const char *path, bt_error *err)
{
    bt_words *overrides = &s->call->overrides;
    const char *nodes = override_of(overrides, "resources.nodes=");
    const char *gpus = override_of(overrides, "resources.gpus_per_node=");
    if ((!nodes && !gpus) || override_of(overrides, "resources.ranks="))
        return send_specs(s, path, err);
    bt_spec *spec;
    BT_TRY(err, bt_spec_load_stored(path, &spec, err));
    int64_t per_node = gpus ? strtoll(gpus, NULL, 10) : 0;
    if (per_node <= 0)
        per_node = spec->resources.ranks / spec->resources.nodes;
    int64_t count = nodes ? strtoll(nodes, NULL, 10) : spec->resources.nodes;
    bt_spec_destroy(spec);
    bt_path ranks = bt_path_format("resources.ranks=%.0f", (double)per_node * (double)count);
    return BT_PUSH(*overrides, ranks.text) ? send_specs(s, path, err) : BT_OUT_OF_MEMORY(err);
}

static bt_status submit_file(submitting *s, bt_error *err)
{
    return send_specs(s, s->call->operand, err);
}

/* The folder may have been moved since its spec was stored, so it is named as the output. */
static bt_status resume_folder(submitting *s, bt_error *err)
{
    bt_invocation *call = s->call;
    bt_path path = bt_path_format("%s/spec.yaml", call->operand), folder;
    if (!bt_file_exists(path.text) || !realpath(call->operand, folder.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "'%s' is neither a job's id nor a run folder, which holds a spec.yaml",
                       call->operand);
    bt_path output = bt_path_format("output=%s", folder.text);
    if (!BT_PUSH(call->overrides, output.text))
        return BT_OUT_OF_MEMORY(err);
    return send_stored_spec(s, path.text, err);
}

/* A tool job, and one that never got past waiting, have no spec of their own to change. */
static bt_status resume_unchanged(submitting *s, bt_error *err)
{
    const bt_invocation *call = s->call;
    bt_submission *again = s->submissions;
    if (call->overrides.count || call->stop_at || call->dry_run || call->allow_change)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "job %" PRId64 " is a tool job or has not started, so it resumes only "
                       "unchanged; to change it, submit it again",
                       again->job->id);
    BT_TRY(err, bt_key_generate(&again->token, err));
    bt__submission__init(&again->message);
    again->message.token = again->token.text;
    again->message.resumes = again->job->id;
    return send_specs(s, NULL, err);
}

/* --stop-at holds until the job has succeeded at that step. */
static int64_t pending_stop(const Bt__Job *job)
{
    bt_job_info *info =
        bt_record_read(bt_job_info_path(job->folder).text, &bt__charter__descriptor);
    int64_t step = info && job->state != BT__STATE__SUCCEEDED ? info->stop_at : 0;
    bt_message_free(info);
    return step;
}

static bt_status resume(submitting *s, bt_error *err)
{
    int64_t id;
    if (bt_parse_job_id(s->call->operand, &id, &(bt_error){0}) != BT_OK)
        return resume_folder(s, err);
    BT_TRY(err, bt_client_fetch_job(id, &s->submissions->job, err));
    const Bt__Job *job = s->submissions->job;
    if (bt_job_folder_has_tool(job->folder) ||
        bt_file_exists(bt_job_deferred_path(job->folder).text))
        return resume_unchanged(s, err);
    s->stop_at = s->stop_at ? s->stop_at : pending_stop(job);
    return send_stored_spec(s, bt_job_spec_path(job->folder).text, err);
}

static bt_status with_submissions(bt_status (*act)(submitting *, bt_error *), bt_invocation *call,
                                  bt_error *err)
{
    submitting s = {.call = call};
    BT_TRY(err, parse_options(&s, err));
    BT_TRY(err, bt_sweep_count(&call->sweeps, &s.count, err));
    if (!(s.submissions = calloc(s.count, sizeof *s.submissions)))
        return BT_OUT_OF_MEMORY(err);
    s.json = call->json ? json_array() : NULL;
    bt_status status = act(&s, err);
    for (size_t i = 0; i < s.count; i++)
        bt_submission_release(&s.submissions[i]);
    free(s.submissions);
    json_decref(s.json);
    return status;
}

bt_status bt_command_submit(bt_invocation *call, bt_error *err)
{
    return with_submissions(submit_file, call, err);
}

bt_status bt_command_resume(bt_invocation *call, bt_error *err)
{
    return with_submissions(resume, call, err);
}
