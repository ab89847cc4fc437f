#include "coordinator/job/job.h"

#include <inttypes.h>
#include <math.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"

static const char *const state_names[] = {
    [BT__STATE__QUEUED] = "queued", [BT__STATE__RUNNING] = "running",
    [BT__STATE__PAUSED] = "paused", [BT__STATE__SUCCEEDED] = "succeeded",
    [BT__STATE__FAILED] = "failed", [BT__STATE__CANCELLED] = "cancelled",
};

Bt__Job *bt_job_create(void)
{
    Bt__Job *job = malloc(sizeof *job);
    if (!job)
        return NULL;
    bt__job__init(job);
    job->loss = job->validation_loss = job->tokens_per_s = job->step_ms = NAN;
    job->submitted_at = job->started_at = job->ended_at = job->reported_at = NAN;
    job->grad_norm = job->lr = job->utilisation = job->straggling = NAN;
    job->advanced_at = job->checkpointed_at = NAN;
    return job;
}

void bt_job_list_clear(bt_job_list *jobs)
{
    BT_EACH(job, *jobs)
        bt_message_free(*job);
    free(jobs->items);
    *jobs = (bt_job_list){0};
}

bt_path bt_account_name(int64_t uid)
{
    struct passwd entry, *account = NULL;
    char texts[16 << 10];
    getpwuid_r((uid_t)uid, &entry, texts, sizeof texts, &account);
    return account ? bt_path_format("%s", account->pw_name) : bt_path_format("%" PRId64, uid);
}

void bt_job_set_text(char **field, const char *text)
{
    char *copy = text ? strdup(text) : NULL;
    if (*field != protobuf_c_empty_string)
        free(*field);
    *field = copy ? copy : (char *)protobuf_c_empty_string;
}

bool bt_state_is_active(Bt__State state)
{
    return state == BT__STATE__QUEUED || state == BT__STATE__RUNNING;
}

bool bt_job_is_active(const Bt__Job *job)
{
    return bt_state_is_active(job->state);
}

const char *bt_state_name(Bt__State state)
{
    return (size_t)state < BT_COUNT(state_names) ? state_names[state] : "unknown";
}

Bt__State bt_state_named(const char *name)
{
    for (size_t state = 0; name && state < BT_COUNT(state_names); state++)
        if (strcmp(name, state_names[state]) == 0)
            return (Bt__State)state;
    return BT__STATE__FAILED;
}

const char *bt_stop_reason(Bt__State wanted)
{
    return wanted == BT__STATE__CANCELLED ? "stopped by `bt cancel`" : "stopped by `bt pause`";
}

void *bt_job_field(const Bt__Job *job, const ProtobufCFieldDescriptor *field)
{
    return (char *)job + field->offset;
}

static json_t *field_to_json(const Bt__Job *job, const ProtobufCFieldDescriptor *field)
{
    const void *value = bt_job_field(job, field);
    switch (field->type) {
    case PROTOBUF_C_TYPE_INT64:
        return json_integer(*(const int64_t *)value);
    case PROTOBUF_C_TYPE_DOUBLE:
        return json_real(*(const double *)value);
    case PROTOBUF_C_TYPE_ENUM:
        return json_string(bt_state_name(*(const Bt__State *)value));
    default:
        return json_string(*(char *const *)value);
    }
}

json_t *bt_job_to_json(const Bt__Job *job)
{
    json_t *object = json_object();
    for (unsigned i = 0; i < bt__job__descriptor.n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &bt__job__descriptor.fields[i];
        json_t *value = field_to_json(job, field); /* none for NaN */
        json_object_set_new(object, field->name, value ? value : json_null());
    }
    json_object_set(object, "mfu",
                    json_object_get(object, "utilisation")); /* an alias of the released key */
    return object;
}

bt_status bt_job_check_owner(const Bt__Job *job, int64_t uid, bt_error *err)
{
    if (job->owner_uid != uid)
        return BT_FAIL(err, BT_BAD_INPUT, "job %" PRId64 " belongs to %s, who alone controls it",
                       job->id, job->owner);
    return BT_OK;
}

bt_status bt_job_check_apart(const Bt__Job *job, const char *output, bt_error *err)
{
    if (bt_job_is_active(job) && strcmp(job->output, output) == 0)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "job %" PRId64 " is %s with the run folder %s; wait for it, cancel it, or "
                       "choose another output",
                       job->id, bt_state_name(job->state), output);
    return BT_OK;
}
