/* One attempt of a job, as its supervisor and its ranks both know it. They meet in files, since
 * shared storage is the one thing that every node of a job is sure to reach:
 *
 *   JOB_FOLDER/charter              where to report, and as whom
 *   JOB_FOLDER/attempt-N/           making it claims the number, and ends attempt N - 1
 *   JOB_FOLDER/attempt-N/pulse-R    rank R's last sign of life
 *   JOB_FOLDER/attempt-N/ending-R   how it ended
 *   JOB_FOLDER/attempt-N/stop       asks the ranks to save and end, where no signal reaches them
 */
#ifndef BT_PROTO_ATTEMPT_H
#define BT_PROTO_ATTEMPT_H

#include "proto/record.h"

/* With BT_JOB_FOLDER_VARIABLE, these tell a rank that it is supervised. */
#define BT_ATTEMPT_VARIABLE "BT_JOB_ATTEMPT"
#define BT_PULSE_SECONDS_VARIABLE "BT_PULSE_SECONDS"

typedef struct {
    const char *job_folder; /* borrowed */
    int64_t number;
} bt_attempt;

bt_path bt_charter_path(const char *job_folder);
bt_path bt_attempt_folder(bt_attempt attempt);
bt_path bt_pulse_path(bt_attempt attempt, int rank);
bt_path bt_ending_path(bt_attempt attempt, int rank);
bt_path bt_stop_path(bt_attempt attempt);

/* Whoever finds this true must leave at once, and write nothing more. */
bool bt_attempt_is_superseded(bt_attempt attempt);

/* This machine, by Slurm's name for it if it has one. */
bt_path bt_node_name(void);

/* The shares of their time that ranks spent waiting for each other. The one that waited least is a
 * straggler if every other outwaited it by the margin. */
typedef struct {
    int busiest;
    double least, second_least;
} bt_waits;

#define BT_NO_WAITS ((bt_waits){0, 1, 1})
#define BT_STRAGGLER_MARGIN 0.25

void bt_waits_add(bt_waits *waits, int rank, double share);

#endif
