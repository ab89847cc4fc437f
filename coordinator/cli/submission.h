/* A submission in the making, and everything that it points to. */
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
    Bt__Job *job; /* the one that it resumes, and once it is sent the one that it became */
} bt_draft;

/* Reads a spec, and refuses what the job would refuse much later. */
bt_status bt_draft_load(bt_draft *draft, const char *path, const bt_words *overrides,
                        bool allow_change, bt_error *err);

/* Refuses what the launcher would, without asking the coordinator. */
bt_status bt_draft_check_resources(const bt_draft *draft, bt_error *err);

void bt_draft_release(bt_draft *draft);

#endif
