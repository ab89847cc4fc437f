#include "proto/attempt.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/nfs.h"

bt_path bt_job_info_path(const char *job_folder)
{
    return bt_path_format("%s/charter", job_folder);
}

bt_path bt_attempt_folder(bt_attempt attempt)
{
    return bt_path_format("%s/attempt-%" PRId64, attempt.job_folder, attempt.number);
}

bt_path bt_heartbeat_path(bt_attempt attempt, int rank)
{
    return bt_path_format("%s/pulse-%d", bt_attempt_folder(attempt).text, rank);
}

bt_path bt_exit_record_path(bt_attempt attempt, int rank)
{
    return bt_path_format("%s/ending-%d", bt_attempt_folder(attempt).text, rank);
}

bt_path bt_stop_path(bt_attempt attempt)
{
    return bt_path_format("%s/stop", bt_attempt_folder(attempt).text);
}

bool bt_attempt_is_superseded(bt_attempt attempt)
{
    attempt.number++;
    bt_nfs_revalidate_parent(bt_attempt_folder(attempt).text);
    return bt_folder_exists(bt_attempt_folder(attempt).text);
}

bt_path bt_node_name(void)
{
    bt_path host = {""};
    gethostname(host.text, sizeof host.text - 1);
    const char *node = getenv("SLURMD_NODENAME");
    return node ? bt_path_format("%s", node) : host;
}

void bt_waits_add(bt_waits *waits, int rank, double fraction)
{
    waits->second_least = fmin(waits->second_least, fmax(waits->least, fraction));
    waits->slowest = fraction < waits->least ? rank : waits->slowest;
    waits->least = fmin(waits->least, fraction);
}
