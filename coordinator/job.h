/* The record of a job, as it is stored, sent and shown. */
#ifndef BT_COORDINATOR_JOB_H
#define BT_COORDINATOR_JOB_H

#include <jansson.h>

#include "base/files.h"
#include "proto/wire.h"

/* Both are NULL if memory runs out. Free a job with bt_message_free(). */
Bt__Job *bt_job_create(void);
Bt__Job *bt_job_copy(const Bt__Job *job);

/* The time as records give it. */
double bt_job_clock(void);

/* Replaces a text field of a job. Out of memory, the field is left empty. */
void bt_job_set_text(char **field, const char *text);

/* Queued or running. */
bool bt_job_is_active(const Bt__Job *job);

const char *bt_state_name(Bt__State state);
Bt__State bt_state_named(const char *name); /* FAILED for an unknown name */

/* The reason of a job that was paused or cancelled on request. */
const char *bt_stop_reason(Bt__State wanted);

/* Files in the job's folder. In the log, each attempt's output follows a heading. */
#define BT_ATTEMPT_HEADING "--- attempt "
bt_path bt_job_spec_path(const Bt__Job *job);
bt_path bt_job_log_path(const Bt__Job *job);

/* The field of the record that a descriptor describes. */
void *bt_job_field(const Bt__Job *job, const ProtobufCFieldDescriptor *field);

json_t *bt_job_to_json(const Bt__Job *job);

/* One line of valid UTF-8 with no control characters, and so safe in a terminal. */
bt_path bt_printable(const char *text);

#endif
