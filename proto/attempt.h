/* The files through which an attempt's supervisor and ranks communicate. Shared storage is the one
 * thing that every node of a job is sure to reach.
 *
 *   JOB_FOLDER/charter              the job info: where to report, and with which token
 *   JOB_FOLDER/attempt-N/           creating it claims the number, and fences off attempt N - 1
 *   JOB_FOLDER/attempt-N/pulse-R    rank R's last heartbeat
 *   JOB_FOLDER/attempt-N/ending-R   rank R's exit record
 *   JOB_FOLDER/attempt-N/stop       a request to checkpoint and exit, for ranks that get no signal
 *
 * The files' names, and BT_PULSE_SECONDS, are those of the first release.
 */
#ifndef BT_PROTO_ATTEMPT_H
#define BT_PROTO_ATTEMPT_H

#include "proto/record.h"

/* With BT_JOB_FOLDER_VARIABLE, these tell a rank that it is supervised. */
#define BT_ATTEMPT_VARIABLE "BT_JOB_ATTEMPT"
#define BT_HEARTBEAT_SECONDS_VARIABLE "BT_PULSE_SECONDS"

typedef struct {
    const char *job_folder; /* borrowed */
    int64_t number;
} bt_attempt;

bt_path bt_job_info_path(const char *job_folder);
bt_path bt_attempt_folder(bt_attempt attempt);
bt_path bt_heartbeat_path(bt_attempt attempt, int rank);
bt_path bt_exit_record_path(bt_attempt attempt, int rank);
bt_path bt_stop_path(bt_attempt attempt);

/* True once a later attempt has begun. The caller must then exit at once, and write nothing more.
 */
bool bt_attempt_is_superseded(bt_attempt attempt);

/* This machine, by Slurm's name for it if it has one. */
bt_path bt_node_name(void);

/* Straggler detection, from the fraction of its time that each rank waits for the others. The rank
 * that waits least is a straggler if every other waits longer by the margin. */
typedef struct {
    int slowest;
    double least, second_least;
} bt_waits;

#define BT_NO_WAITS ((bt_waits){0, 1, 1})
#define BT_STRAGGLER_MARGIN 0.25

void bt_waits_add(bt_waits *waits, int rank, double fraction);

#endif
