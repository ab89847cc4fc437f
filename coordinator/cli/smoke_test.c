#include "coordinator/cli/smoke_test.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "base/nfs.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/follow.h"
#include "coordinator/cli/send.h"
#include "coordinator/cli/submission.h"

/* The smoke test trains on the text of this spec. The site's defaults give the partition and the
 * GPUs. */
static const char spec_text[] = "name: doctor\n"
                                "output: run\n"
                                "model: {arch: gpt2, layers: 1, width: 64, heads: 2}\n"
                                "data: {train: text.txt, sequence: 16, tokenizer: bytes}\n"
                                "train: {steps: 200, batch: 32}\n"
                                "resources: {launcher: slurm, nodes: 2, time: 10m}\n"
                                "recovery: {retries: 0, stall: 1m}\n";

static bt_status run_job(const bt_invocation *call, const char *folder, bt_submission *submission,
                         bt_error *err)
{
    bt_path spec = bt_path_format("%s/job.yaml", folder),
            text = bt_path_format("%s/text.txt", folder);
    BT_TRY(err, bt_file_replace(spec.text, spec_text, strlen(spec_text), err));
    BT_TRY(err, bt_file_replace(text.text, spec_text, strlen(spec_text), err));
    BT_TRY(err, bt_submission_load(submission, spec.text, &call->overrides, false, err));
    submission->message.measures_hardware = true;
    BT_TRY(err, bt_submission_send(submission, err));
    bt_log(BT_LOG_INFO, "waiting for job %" PRId64 "; after Ctrl-C, `bt cancel` ends it",
           submission->job->id);
    return bt_follow(&submission->job, (bt_following){.shows_progress = true}, err);
}

static int64_t count_heartbeats(const Bt__Job *job)
{
    int64_t count = 0;
    bt_nfs_revalidate(bt_attempt_folder((bt_attempt){job->folder, job->attempts}).text);
    for (int rank = 0; rank < job->ranks; rank++)
        count +=
            bt_file_exists(bt_heartbeat_path((bt_attempt){job->folder, job->attempts}, rank).text);
    return count;
}

static bt_finding find_limits(const Bt__Job *job)
{
    bt_heartbeat *heartbeat =
        bt_record_read(bt_heartbeat_path((bt_attempt){job->folder, job->attempts}, 0).text,
                       &bt__pulse__descriptor);
    bt_finding limits = {false, {"no rank has started"}};
    if (heartbeat)
        limits =
            (bt_finding){true, bt_path_format("on %s: %s", heartbeat->host, heartbeat->limits)};
    bt_message_free(heartbeat);
    return limits;
}

/* A coordinator of an older release runs the job without the measurement. */
static bt_finding find_measurement(const Bt__Job *job, bt_hardware_entries *measured)
{
    const bt_path path = bt_path_format("%s/" BT_HARDWARE_FILE, job->output);
    bt_error err = {0};
    if (job->state != BT__STATE__SUCCEEDED)
        return (bt_finding){false, bt_path_format("%s", job->reason)};
    bt_path_refresh(path.text);
    if (bt_client_check_revision(&err) != BT_OK ||
        bt_hardware_file_read(path.text, measured, &err) != BT_OK || measured->count != 1) {
        measured->count = 0;
        return (bt_finding){false, bt_path_format("%s", err.message)};
    }
    const bt_hardware_entry *entry = measured->items;
    int within = 0;
    for (int i = 0; i < entry->table_count; i++)
        within += entry->tables[i].nodes == 1;
    return (bt_finding){
        true,
        bt_path_format("%s: GEMM %.4g TFLOP/s, memory %.4g GB/s, tables of collectives: %d "
                       "within a node, %d across nodes%s",
                       entry->name, entry->measured_tflops, entry->measured_bandwidth, within,
                       entry->table_count - within,
                       within ? "" : "; for the former, set resources.gpus_per_node or ranks")};
}

static void judge(const Bt__Job *job, bt_smoke_test_finding findings[BT_SMOKE_TEST_FINDINGS],
                  bt_hardware_entries *measured)
{
    int64_t heartbeats = count_heartbeats(job);
    bool started = heartbeats == job->ranks, trained = job->step > 0,
         reported = !isnan(job->reported_at);
    bool saved = job->state == BT__STATE__SUCCEEDED || job->checkpoint_step > 0;
    bt_path cause = bt_path_format("%s", job->reason);
    findings[0] = (bt_smoke_test_finding){
        "launch",
        "see the job's log; set resources.partition, account, setup or mpi, and put BT_HOME on "
        "shared storage",
        {started, started ? bt_path_format("%" PRId64 " ranks started in Slurm job %s", heartbeats,
                                           job->slurm_id)
                          : cause}};
    findings[1] = (bt_smoke_test_finding){
        "collectives",
        "try another resources.mpi, or name the network to MPI and NCCL in resources.env",
        {trained,
         trained ? bt_path_format("they took %" PRId64 " steps together", job->step) : cause}};
    findings[2] = (bt_smoke_test_finding){
        "storage",
        "work in a folder that every node can write",
        {saved, saved ? bt_path_format("each wrote its part of a checkpoint") : cause}};
    findings[3] = (bt_smoke_test_finding){
        "reports",
        "set coordinator.host, and coordinator.port for a firewall; until then progress shows late",
        {reported,
         bt_path_format("%s the coordinator", reported ? "they reached" : "none reached")}};
    findings[4] = (bt_smoke_test_finding){"job_limits", "mend the launch first", find_limits(job)};
    findings[5] = (bt_smoke_test_finding){"measurement",
                                          "see the job's log; until then, plans go by data sheets",
                                          find_measurement(job, measured)};
}

bt_status bt_smoke_test_run(const bt_invocation *call,
                            bt_smoke_test_finding findings[BT_SMOKE_TEST_FINDINGS],
                            bt_hardware_entries *measured, bt_error *err)
{
    char folder[] = "bt-doctor-XXXXXX";
    if (!mkdtemp(folder))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "cannot write here (%m); go to a folder that the nodes share");
    bt_submission submission = {0};
    bt_status status = run_job(call, folder, &submission, err);
    if (status == BT_OK)
        judge(submission.job, findings, measured);
    if (!submission.job || submission.job->state == BT__STATE__SUCCEEDED)
        bt_folder_remove(folder, &(bt_error){0});
    bt_submission_release(&submission);
    return status;
}
