#include "coordinator/web/records.h"

#include <stdlib.h>

#include "base/clock.h"
#include "coordinator/job/progress.h"
#include "coordinator/web/files.h"
#include "coordinator/web/job_series.h"
#include "coordinator/web/shown_runs.h"
#include "proto/prometheus.h"

enum { STOPPED_JOBS_LISTED = 200, STOPPED_JOBS_LISTED_MAX = 1000000 };

static bt_status query(const bt_web_call *call, int64_t id, int64_t limit, bt_job_list *jobs,
                       bt_error *err)
{
    Bt__JobQuery question = BT__JOB_QUERY__INIT;
    question.id = id;
    question.limit = limit;
    return call->backend->ask(call->backend->context, &BT_REQUEST(QUERY, .query = &question), jobs,
                              err);
}

bt_status bt_web_find_run(bt_web_call *call, bt_error *err)
{
    char *end;
    int64_t id = strtoll(call->id, &end, 10);
    if (!*end && id > 0) {
        bt_job_list jobs = {0};
        if (query(call, id, 0, &jobs, err) == BT_OK)
            call->job = bt_message_copy(&jobs.items[0]->base);
        bt_job_list_clear(&jobs);
    } else if (call->is_owner) {
        call->job = bt_shown_run_read(call->backend->home, call->id);
    }
    return call->job ? BT_OK : BT_FAIL(err, BT_BAD_INPUT, "there is no run '%s'", call->id);
}

/* `folder_id` names a run folder that has no job. */
static json_t *describe(const bt_web_call *call, const Bt__Job *job, const char *folder_id)
{
    json_t *description = bt_job_to_json(job), *left = json_real(bt_seconds_left(job));
    if (!job->id)
        json_object_set_new(description, "id", json_string(folder_id));
    json_object_set_new(description, "seconds_left", left ? left : json_null());
    json_object_set_new(description, "is_yours", json_boolean(bt_web_may_open_files(call, job)));
    return description;
}

/* Runs are serialised one at a time, since a jansson tree of all of them would take many times the
 * memory. */
static void write_run(const bt_web_call *call, const Bt__Job *job, const char *folder_id,
                      size_t *written, FILE *out)
{
    json_t *description = describe(call, job, folder_id);
    fputs(description && (*written)++ ? "," : "", out);
    json_dumpf(description, out, JSON_COMPACT | JSON_REAL_PRECISION(13));
    json_decref(description);
}

static void write_list(const bt_web_call *call, const bt_job_list *jobs, FILE *out)
{
    size_t written = 0;
    fputc('[', out);
    BT_EACH(job, *jobs)
        write_run(call, *job, NULL, &written, out);
    bt_strings ids = {0};
    if (call->is_owner)
        bt_shown_run_list(call->backend->home, &ids);
    BT_EACH(id, ids.list) {
        Bt__Job *run = bt_shown_run_read(call->backend->home, *id);
        if (run)
            write_run(call, run, *id, &written, out);
        bt_message_free(run);
    }
    bt_strings_clear(&ids);
    fputc(']', out);
}

static void write_metrics(const bt_web_call *call, const bt_job_list *jobs, FILE *out)
{
    bt_prometheus_write_jobs(call->backend, jobs, out);
}

static bt_status send_jobs(bt_web_call *call, int64_t limit,
                           void (*write_jobs)(const bt_web_call *, const bt_job_list *, FILE *),
                           const char *type, bt_error *err)
{
    bt_job_list jobs = {0};
    bt_status status = query(call, 0, limit, &jobs, err);
    char *text;
    size_t size;
    FILE *out = status == BT_OK ? open_memstream(&text, &size) : NULL;
    if (out) {
        write_jobs(call, &jobs, out);
        fclose(out);
        bt_web_send_text(call, text, type);
    }
    bt_job_list_clear(&jobs);
    return status;
}

bt_status bt_route_metrics(bt_web_call *call, bt_error *err)
{
    return send_jobs(call, BT_STOPPED_JOBS_SCRAPED, write_metrics, BT_PROMETHEUS_CONTENT_TYPE, err);
}

bt_status bt_route_list(bt_web_call *call, bt_error *err)
{
    int64_t limit = STOPPED_JOBS_LISTED;
    BT_TRY(err, bt_web_number(call, "stopped", 1, STOPPED_JOBS_LISTED_MAX, &limit, err));
    return send_jobs(call, limit, write_list, "application/json", err);
}

bt_status bt_route_run(bt_web_call *call, bt_error *err)
{
    (void)err;
    json_t *description = describe(call, call->job, call->id);
    json_object_set_new(description, "now", json_real(bt_clock_date()));
    if (bt_web_may_open_files(call, call->job))
        bt_web_describe_files(call->job, description);
    return bt_web_send_json(call, description);
}

static bt_status act(bt_web_call *call, const Bt__Request *request, bt_error *err)
{
    if (!call->job->id)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "this run folder is not a job; `bt resume` with the folder makes it one");
    bt_job_list jobs = {0};
    bt_status status = call->backend->ask(call->backend->context, request, &jobs, err);
    if (status == BT_OK)
        bt_web_send_json(call, describe(call, jobs.items[0], NULL));
    bt_job_list_clear(&jobs);
    return status;
}

static bt_status stop(bt_web_call *call, bool for_good, bt_error *err)
{
    Bt__Stop request = BT__STOP__INIT;
    request.id = call->job->id;
    request.for_good = for_good;
    return act(call, &BT_REQUEST(STOP, .stop = &request), err);
}

bt_status bt_route_pause(bt_web_call *call, bt_error *err)
{
    return stop(call, false, err);
}

bt_status bt_route_cancel(bt_web_call *call, bt_error *err)
{
    return stop(call, true, err);
}

bt_status bt_route_resume(bt_web_call *call, bt_error *err)
{
    bt_key token;
    BT_TRY(err, bt_key_generate(&token, err));
    Bt__Submission again = BT__SUBMISSION__INIT;
    again.token = token.text;
    again.resumes = call->job->id;
    return act(call, &BT_REQUEST(SUBMIT, .submit = &again), err);
}

bt_status bt_route_hide(bt_web_call *call, bt_error *err)
{
    if (call->job->id)
        return BT_FAIL(err, BT_BAD_INPUT, "only a run folder that is no job can be hidden");
    bt_shown_run_remove(call->backend->home, call->id);
    return bt_web_send_json(call, json_object());
}
