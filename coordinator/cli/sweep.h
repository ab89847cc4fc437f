/* --sweep KEY=A,B: a job for each combination of values, with the last key changing fastest. */
#ifndef BT_COORDINATOR_CLI_SWEEP_H
#define BT_COORDINATOR_CLI_SWEEP_H

#include "coordinator/cli/command.h"
#include "coordinator/cli/submission.h"

/* 1 if nothing is swept. */
bt_status bt_sweep_count(const bt_words *sweeps, size_t *count, bt_error *err);

/* Loads one combination. Its values are added to the spec's name and output. */
bt_status bt_sweep_load(const bt_invocation *call, const char *path, size_t index,
                        bt_submission *submission, bt_error *err);

/* Refuses two jobs with the same run folder. */
bt_status bt_sweep_check_outputs(const bt_submission *submissions, size_t count, bt_error *err);

#endif
