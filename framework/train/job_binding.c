#include "train/job_binding.h"

#include <stdlib.h>
#include <string.h>

#include "io/checkpoint/manifest.h"
#include "train/run_files.h"

static const char file_name[] = "run-id";

void bt_job_binding_write(uint64_t run_id)
{
    const char *folder = getenv(BT_JOB_FOLDER_VARIABLE);
    bt_hex id = bt_hex_of(run_id);
    if (folder)
        (void)bt_file_replace(bt_path_format("%s/%s", folder, file_name).text, id.text,
                              strlen(id.text), &(bt_error){0});
}

bt_status bt_job_binding_check(const bt_job *job, bt_error *err)
{
    const char *folder = getenv(BT_JOB_FOLDER_VARIABLE);
    bt_mapping noted = {0};
    if (folder)
        BT_TRY(err, bt_run_file_map(folder, file_name, &noted, err));
    bt_hex id = bt_hex_of(job->start.run_id);
    bool holds =
        !noted.size || (job->resuming && !job->branching && noted.size == strlen(id.text) &&
                        memcmp(noted.bytes, id.text, noted.size) == 0);
    bt_file_unmap(&noted);
    if (holds)
        return BT_OK;
    return BT_FAIL(
        err, BT_BAD_INPUT,
        "%s no longer holds the checkpoints that this job saved: put its run folder back "
        "and resume the job, or submit a new one",
        job->spec->output);
}
