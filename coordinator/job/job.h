/* The record of a job, as it is stored, sent and shown. */
#ifndef BT_COORDINATOR_JOB_JOB_H
#define BT_COORDINATOR_JOB_JOB_H

#include <jansson.h>

#include "base/printable.h"
#include "proto/wire.h"

/* NULL if memory runs out. Free it with bt_message_free(). */
Bt__Job *bt_job_create(void);

typedef BT_ARRAY(Bt__Job *) bt_job_list;
void bt_job_list_clear(bt_job_list *jobs);

/* An account's name, or its number if it has none. */
bt_path bt_account_name(int64_t uid);

/* Replaces a text field of a job, or of any unpacked message. Out of memory, it is left empty. */
void bt_job_set_text(char **field, const char *text);

/* Queued or running. */
bool bt_state_is_active(Bt__State state);
bool bt_job_is_active(const Bt__Job *job);

const char *bt_state_name(Bt__State state);
Bt__State bt_state_named(const char *name); /* FAILED for an unknown name */

/* The reason of a job that was paused or cancelled on request. */
const char *bt_stop_reason(Bt__State wanted);

/* The field of the record that a descriptor describes. */
void *bt_job_field(const Bt__Job *job, const ProtobufCFieldDescriptor *field);

json_t *bt_job_to_json(const Bt__Job *job);

bt_status bt_job_check_owner(const Bt__Job *job, int64_t uid, bt_error *err);

/* Refuses a run folder that this job is using. */
bt_status bt_job_check_apart(const Bt__Job *job, const char *output, bt_error *err);

#endif
