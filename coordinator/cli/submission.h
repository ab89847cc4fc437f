/* A submission on the client's side: the message, and everything that it points to. */
#ifndef BT_COORDINATOR_CLI_SUBMISSION_H
#define BT_COORDINATOR_CLI_SUBMISSION_H

#include "base/flags.h"
#include "coordinator/job/job_folder.h"
#include "coordinator/launchers/launcher.h"

/* Start it as {0}. It must not move once it is loaded. */
typedef struct {
    Bt__Submission message;
    bt_spec *spec;
    char *spec_text, *private_spec_text; /* only the second has the values of resources.env */
    bt_strings gpus;
    json_t *plan, *plan_text; /* or NULL */
    bool resumes;             /* its run folder has a checkpoint */
    bt_key token;
    bt_path working_folder;
    Bt__DeferredSpec *deferred; /* or NULL */
    Bt__Job *job; /* the job that it resumes; once it is sent, the job that was queued */
} bt_submission;

/* Reads a spec, and fails early on what would fail the job when it starts. */
bt_status bt_submission_load(bt_submission *submission, const char *path, const bt_words *overrides,
                             bool allow_change, bt_error *err);

/* The second half of that, for a submission whose `spec` has been read from `path`. */
bt_status bt_submission_check_run(bt_submission *submission, const char *path, bool allow_change,
                                  bt_error *err);

/* Only builds the message from the `spec`. */
bt_status bt_submission_build(bt_submission *submission, bool allow_change, bt_error *err);

/* Applies the launcher's admission check, without asking the coordinator. */
bt_status bt_submission_check_resources(const bt_submission *submission, bt_error *err);

void bt_submission_release(bt_submission *submission);

#endif
