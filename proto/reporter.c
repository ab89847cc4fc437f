#include "proto/reporter.h"

#include <stdlib.h>

enum { LINGER_MS = 200 };

struct bt_reporter {
    bt_wire wire;
    Bt__Report blank; /* the job, attempt and token that every report carries */
};

bt_reporter *bt_reporter_open(const bt_job_info *job_info, int64_t attempt)
{
    bt_reporter *reporter = job_info && job_info->job ? calloc(1, sizeof *reporter) : NULL;
    if (!reporter)
        return NULL;
    bt__report__init(&reporter->blank);
    reporter->blank.job = job_info->job;
    reporter->blank.token = job_info->token;
    reporter->blank.attempt = attempt;
    if (bt_wire_connect(&reporter->wire, job_info->address, LINGER_MS, &(bt_error){0}) == BT_OK)
        return reporter;
    bt_reporter_close(reporter);
    return NULL;
}

void bt_reporter_close(bt_reporter *reporter)
{
    if (reporter)
        bt_wire_close(&reporter->wire);
    free(reporter);
}

static void send_report(bt_reporter *reporter, Bt__Report *report)
{
    bt_wire_send(&reporter->wire, NULL, &BT_REQUEST(REPORT, .report = report).base);
}

void bt_reporter_step(bt_reporter *reporter, const bt_step_report *report)
{
    if (!reporter)
        return;
    size_t count = report->named.count;
    Bt__Metric **pointers =
        count ? malloc(count * (sizeof(Bt__Metric *) + sizeof(Bt__Metric))) : NULL;
    for (size_t i = 0; pointers && i < count; i++) {
        pointers[i] = (Bt__Metric *)(pointers + count) + i;
        *pointers[i] =
            (Bt__Metric){PROTOBUF_C_MESSAGE_INIT(&bt__metric__descriptor),
                         (char *)report->named.items[i].name, report->named.items[i].value};
    }
    Bt__Step step = {
        .base = PROTOBUF_C_MESSAGE_INIT(&bt__step__descriptor),
        .step = report->step,
        .steps = report->steps,
        .tokens = report->tokens,
        .memory_bytes = report->memory_bytes,
        .loss = report->loss,
        .grad_norm = report->grad_norm,
        .lr = report->lr,
        .step_ms = report->step_ms,
        .tokens_per_s = report->tokens_per_s,
        .validated = report->validated,
        .validation_loss = report->validation_loss,
        .utilisation = report->mfu,
        .straggling = report->straggling,
        .n_metrics = pointers ? count : 0,
        .metrics = pointers,
    };
    Bt__Report message = reporter->blank;
    message.kind_case = BT__REPORT__KIND_STEP;
    message.step = &step;
    send_report(reporter, &message);
    free(pointers);
}

void bt_reporter_checkpoint(bt_reporter *reporter, int64_t step)
{
    if (!reporter)
        return;
    Bt__Report message = reporter->blank;
    message.kind_case = BT__REPORT__KIND_CHECKPOINT;
    message.checkpoint = step;
    send_report(reporter, &message);
}

void bt_reporter_status(bt_reporter *reporter, const bt_job_status *job_status)
{
    if (!reporter)
        return;
    Bt__Report message = reporter->blank;
    message.kind_case = BT__REPORT__KIND_STANDING;
    message.attempt = job_status->attempts;
    message.standing = (bt_job_status *)job_status;
    send_report(reporter, &message);
}
