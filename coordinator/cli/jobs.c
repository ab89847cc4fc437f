/* The commands that show jobs: jobs, status, logs and watch. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <utf8proc.h>

#include "base/log.h"
#include "base/units.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/follow.h"

enum { RECENT_JOBS = 30, NAME_COLUMNS_MAX = 40 };

static bt_quantity loss_text(double loss)
{
    bt_quantity quantity = {"-"};
    if (!isnan(loss))
        snprintf(quantity.text, sizeof quantity.text, "%.4f", loss);
    return quantity;
}

static bt_quantity time_text(double seconds)
{
    bt_quantity quantity = {"-"};
    struct tm parts;
    if (!isnan(seconds) && localtime_r(&(time_t){(time_t)seconds}, &parts))
        strftime(quantity.text, sizeof quantity.text, "%F %R", &parts);
    return quantity;
}

static int columns_of(const char *text)
{
    int columns = 0;
    int32_t character;
    for (ssize_t length;
         *text && (length = utf8proc_iterate((const uint8_t *)text, -1, &character)) > 0;
         text += length)
        columns += utf8proc_charwidth(character);
    return columns;
}

static void print_row(const char *id, const char *name, int name_columns, const char *state,
                      const char *step, const char *loss, const char *validation_loss,
                      const char *submitted, const char *reason)
{
    printf("%5s  %s%*s  %-9s  %13s  %7s  %8s  %s%s%s\n", id, name,
           BT_MAX(name_columns - columns_of(name), 0), "", state, step, loss, validation_loss,
           submitted, *reason ? "  " : "", reason);
}

static void print_table(const Bt__Reply *reply)
{
    int name_columns = (int)strlen("NAME");
    for (size_t i = 0; i < reply->n_jobs; i++)
        name_columns =
            BT_MAX(name_columns, BT_MIN(columns_of(reply->jobs[i]->name), NAME_COLUMNS_MAX));
    print_row("ID", "NAME", name_columns, "STATE", "STEP", "LOSS", "VAL_LOSS", "SUBMITTED       ",
              "REASON");
    for (size_t i = 0; i < reply->n_jobs; i++) {
        const Bt__Job *job = reply->jobs[i];
        /* What follows a semicolon is the remedy, which `bt status` shows. */
        bt_path cause = bt_path_format("%.*s", (int)strcspn(job->reason, ";"), job->reason);
        print_row(bt_path_format("%" PRId64, job->id).text, bt_printable(job->name).text,
                  name_columns, bt_state_name(job->state),
                  bt_path_format("%" PRId64 "/%" PRId64, job->step, job->steps).text,
                  loss_text(job->loss).text, loss_text(job->validation_loss).text,
                  time_text(job->submitted_at).text, bt_printable(cause.text).text);
    }
}

static json_t *jobs_to_json(const Bt__Reply *reply)
{
    json_t *list = json_array();
    for (size_t i = 0; i < reply->n_jobs; i++)
        json_array_append_new(list, bt_job_to_json(reply->jobs[i]));
    return list;
}

typedef struct {
    const ProtobufCFieldDescriptor *field;
    int direction;
} order;

static bt_status parse_order(const char *key, order *out, bt_error *err)
{
    const char *name = key + (*key == '-');
    name = !strcmp(name, "mfu")            ? "utilisation"
           : !strcasecmp(name, "val_loss") ? "validation_loss"
                                           : name;
    *out = (order){protobuf_c_message_descriptor_get_field_by_name(&bt__job__descriptor, name),
                   *key == '-' ? -1 : 1};
    if (!out->field)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "--sort %s: a job has no such key; give validation_loss, loss, name, or "
                       "another key of `bt status --json`",
                       key);
    return BT_OK;
}

static double number_of(const Bt__Job *job, const ProtobufCFieldDescriptor *field)
{
    const void *value = bt_job_field(job, field);
    return field->type == PROTOBUF_C_TYPE_DOUBLE  ? *(const double *)value
           : field->type == PROTOBUF_C_TYPE_INT64 ? (double)*(const int64_t *)value
                                                  : *(const Bt__State *)value;
}

/* Unknown values come last in either direction, and ties go by id. */
static int compare_jobs(const void *first, const void *second, void *opaque)
{
    const order *by = opaque;
    const Bt__Job *a = *(Bt__Job *const *)first, *b = *(Bt__Job *const *)second;
    int result;
    if (by->field->type == PROTOBUF_C_TYPE_STRING) {
        result = by->direction * strverscmp(*(char **)bt_job_field(a, by->field),
                                            *(char **)bt_job_field(b, by->field));
    } else {
        double x = number_of(a, by->field), y = number_of(b, by->field);
        result = isnan(x) || isnan(y) ? !isnan(y) - !isnan(x) : by->direction * ((x > y) - (x < y));
    }
    return result ? result : (a->id > b->id) - (a->id < b->id);
}

static void keep_named(Bt__Reply *reply, const char *text)
{
    size_t kept = 0;
    for (size_t i = 0; i < reply->n_jobs; i++) {
        if (strstr(reply->jobs[i]->name, text))
            reply->jobs[kept++] = reply->jobs[i];
        else
            bt_message_free(reply->jobs[i]);
    }
    reply->n_jobs = kept;
}

bt_status bt_command_jobs(bt_invocation *call, bt_error *err)
{
    order by = {0};
    if (call->sort)
        BT_TRY(err, parse_order(call->sort, &by, err));
    Bt__JobQuery query = BT__JOB_QUERY__INIT;
    query.limit = call->all || call->json || call->sort || call->name ? 0 : RECENT_JOBS;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(&BT_REQUEST(QUERY, .query = &query), &reply, err));
    if (call->name)
        keep_named(reply, call->name);
    if (by.field && reply->n_jobs)
        qsort_r(reply->jobs, reply->n_jobs, sizeof(Bt__Job *), compare_jobs, &by);
    bt_status status = BT_OK;
    if (call->json)
        status = bt_print_json(jobs_to_json(reply), err);
    else if (reply->n_jobs)
        print_table(reply);
    else if (call->name)
        bt_log(BT_LOG_INFO, "no job's name contains '%s'", call->name);
    else
        bt_log(BT_LOG_INFO, "there are no jobs yet; `bt-submit SPEC` adds one");
    bt_message_free(reply);
    return status;
}

static bt_status show_status(Bt__Job **shown, bt_invocation *call, bt_error *err)
{
    const Bt__Job *job = *shown;
    if (call->json)
        return bt_print_json(bt_job_to_json(job), err);
    printf("id          %" PRId64 "\n", job->id);
    printf("name        %s\n", bt_printable(job->name).text);
    printf("state       %s\n", bt_state_name(job->state));
    if (*job->reason)
        printf("reason      %s\n", bt_printable(job->reason).text);
    if (*job->incident)
        printf("incident    %s\n", bt_printable(job->incident).text);
    if (*job->slurm_id)
        printf("slurm       job %s%s%s\n", bt_printable(job->slurm_id).text,
               *job->nodes ? " on " : "", bt_printable(job->nodes).text);
    printf("owner       %s\n", bt_printable(job->owner).text);
    printf("step        %" PRId64 " of %" PRId64 "\n", job->step, job->steps);
    if (job->checkpoint_step)
        printf("checkpoint  step %" PRId64 "\n", job->checkpoint_step);
    printf("loss        %s\n", loss_text(job->loss).text);
    printf("validation  %s\n", loss_text(job->validation_loss).text);
    if (!isnan(job->tokens_per_s))
        printf("speed       %s tokens/s\n", bt_count_text(job->tokens_per_s).text);
    printf("ranks       %" PRId64 "%s%s\n", job->ranks, *job->gpus ? " on GPU " : "",
           bt_printable(job->gpus).text);
    printf("attempts    %" PRId64 "\n", job->attempts);
    printf("submitted   %s\n", time_text(job->submitted_at).text);
    printf("started     %s\n", time_text(job->started_at).text);
    printf("ended       %s\n", time_text(job->ended_at).text);
    printf("output      %s\n", bt_printable(job->output).text);
    return BT_OK;
}

static bt_status show_log(Bt__Job **job, bt_invocation *call, bt_error *err)
{
    if (call->follow)
        return bt_follow(job, (bt_following){.log_to = stdout}, err);
    bt_copy_log(*job, &(bt_following){.log_to = stdout});
    return BT_OK;
}

static bt_status watch(Bt__Job **job, bt_invocation *call, bt_error *err)
{
    bt_watch shown = {0};
    BT_TRY(err, bt_follow(job, (bt_following){.shows_progress = true, .watch = &shown}, err));
    return bt_conclude(*job, false, call, err);
}

static bt_status with_job(bt_status (*show)(Bt__Job **, bt_invocation *, bt_error *),
                          bt_invocation *call, bt_error *err)
{
    int64_t id;
    Bt__Job *job = NULL;
    BT_TRY(err, bt_parse_job_id(call->operand, &id, err));
    BT_TRY(err, bt_client_fetch_job(id, &job, err));
    bt_status status = show(&job, call, err);
    bt_message_free(job);
    return status;
}

bt_status bt_command_status(bt_invocation *call, bt_error *err)
{
    return with_job(show_status, call, err);
}

bt_status bt_command_logs(bt_invocation *call, bt_error *err)
{
    return with_job(show_log, call, err);
}

bt_status bt_command_watch(bt_invocation *call, bt_error *err)
{
    return with_job(watch, call, err);
}
