/* The commands of bt, and what they are given. */
#ifndef BT_CLI_COMMAND_H
#define BT_CLI_COMMAND_H

#include <jansson.h>

#include "base/array.h"
#include "base/error.h"

typedef enum {
    BT_FLAG_SET,
    BT_FLAG_WAIT,
    BT_FLAG_DRY_RUN,
    BT_FLAG_ALLOW_CHANGE,
    BT_FLAG_STOP_AT,
    BT_FLAG_PROFILE,
    BT_FLAG_FOLLOW,
    BT_FLAG_ALL,
    BT_FLAG_REFERENCE,
    BT_FLAG_JSON,
    BT_FLAG_HELP,
    BT_FLAG_COUNT,
} bt_flag;

typedef struct {
    const char *operand;              /* or NULL */
    const char *flags[BT_FLAG_COUNT]; /* NULL if absent; else its value, or "" if it takes none */
    BT_ARRAY(const char *) overrides; /* every --set */
    int exit_status;                  /* what the command leaves, if it does not fail */
} bt_invocation;

typedef bt_status bt_command_function(bt_invocation *call, bt_error *err);

bt_command_function bt_command_submit, bt_command_resume, bt_command_train;
bt_command_function bt_command_jobs, bt_command_status, bt_command_logs, bt_command_watch;
bt_command_function bt_command_pause, bt_command_cancel, bt_command_coordinator;
bt_command_function bt_command_doctor, bt_command_init;

/* Runs the command `name` and returns the exit status. Its arguments start at argv[1]. */
int bt_command_main(const char *name, int argc, char **argv);

/* Prints a value as the whole of standard output, and releases it. */
bt_status bt_print_json(json_t *value, bt_error *err);

#endif
