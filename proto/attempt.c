#include "proto/attempt.h"

#include <inttypes.h>

bt_path bt_charter_path(const char *job_folder)
{
    return bt_path_format("%s/charter", job_folder);
}

bt_path bt_attempt_folder(bt_attempt attempt)
{
    return bt_path_format("%s/attempt-%" PRId64, attempt.job_folder, attempt.number);
}

bt_path bt_pulse_path(bt_attempt attempt, int rank)
{
    return bt_path_format("%s/pulse-%d", bt_attempt_folder(attempt).text, rank);
}

bt_path bt_ending_path(bt_attempt attempt, int rank)
{
    return bt_path_format("%s/ending-%d", bt_attempt_folder(attempt).text, rank);
}

bool bt_attempt_is_superseded(bt_attempt attempt)
{
    attempt.number++;
    return bt_folder_exists(bt_attempt_folder(attempt).text);
}
