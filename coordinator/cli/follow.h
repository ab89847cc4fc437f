/* Follows a job's log and progress until it stops. */
#ifndef BT_COORDINATOR_CLI_FOLLOW_H
#define BT_COORDINATOR_CLI_FOLLOW_H

#include <stdio.h>

#include "coordinator/cli/command.h"
#include "coordinator/cli/watch.h"

typedef struct {
    FILE *log_to;     /* where the job's log is copied, or NULL */
    off_t log_offset; /* of the first byte to copy */
    bool shows_progress;
    bt_watch *watch; /* for `bt watch`, or NULL */
} bt_following;

/* Copies the log's new lines. An unfinished last line waits while the job is active. */
void bt_copy_log(const Bt__Job *job, bt_following *following);

/* Keeps *job up to date until it is no longer active. */
bt_status bt_follow(Bt__Job **job, bt_following following, bt_error *err);

/* Reports how a job ended, prints it if --json was given, and sets the exit status to match. */
bt_status bt_conclude(const Bt__Job *job, bool log_was_shown, bt_invocation *call, bt_error *err);

/* The present size of the job's log. */
off_t bt_log_end(const Bt__Job *job);

#endif
