/* The commands of bt, and what they are given. */
#ifndef BT_COORDINATOR_CLI_COMMAND_H
#define BT_COORDINATOR_CLI_COMMAND_H

#include "base/flags.h"
#include "base/json.h"

typedef struct {
    const char *operand, *stop_at, *after, *sort, *name, *output, *gpus; /* or NULL */
    int64_t steps;                                                       /* of `bt scaling` */
    bt_words operands, overrides, sweeps;
    char **tool; /* the words after `--` of a tool job, or NULL */
    bool wait, dry_run, allow_change, profile, follow, all, reference, slurm, json;
    int exit_status; /* of the process, if the command returns BT_OK */
} bt_invocation;

typedef bt_status bt_command_function(bt_invocation *call, bt_error *err);

bt_command_function bt_command_submit, bt_command_resume, bt_command_train, bt_command_batch;
bt_command_function bt_command_jobs, bt_command_status, bt_command_logs, bt_command_watch;
bt_command_function bt_command_pause, bt_command_cancel, bt_command_coordinator;
bt_command_function bt_command_dashboard, bt_command_doctor, bt_command_init, bt_command_scaling;

/* Runs the command `name` and returns the exit status. `arguments` ends with NULL. */
int bt_command_main(const char *name, char **arguments);

#endif
