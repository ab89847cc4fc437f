#include "worker/rank/attempt_log.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "planner/machine.h"
#include "proto/attempt.h"
#include "state/hardware.h"
#include "state/model.h"

/* Entries are made often at first, when someone is watching. */
enum { INTERVAL_SECONDS_MIN = 1, INTERVAL_SECONDS_MAX = 15, AGE_PER_INTERVAL = 20 };

/* Not durably, since only dashboards read it. */
static void write_entry(const bt_attempt_log *attempt_log, const char *name, const json_t *entry)
{
    bt_path file = bt_path_format("%s-%d.json", name, attempt_log->attempt);
    bt_path temporary = bt_path_format("%s.new", file.text);
    int out =
        openat(attempt_log->logs, temporary.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (out < 0)
        return;
    char *text = json_dumps(entry, JSON_REAL_PRECISION(14));
    bool written = text && bt_file_write_all(out, text, strlen(text), "", &(bt_error){0}) == BT_OK;
    free(text);
    if (close(out) != 0 || !written ||
        renameat(attempt_log->logs, temporary.text, attempt_log->logs, file.text) != 0)
        unlinkat(attempt_log->logs, temporary.text, 0);
}

static void write_summary(const bt_attempt_log *attempt_log, int64_t step)
{
    json_object_set_new(attempt_log->summary, "last_step", json_integer(step));
    json_object_set_new(attempt_log->summary, "updated_at", json_real(bt_clock_date()));
    write_entry(attempt_log, "attempt", attempt_log->summary);
}

/* fp8 is measured against the bf16 peak, since much of its step stays in bf16. */
static double peak_flops(const bt_job *job)
{
    const bool on_gpu = bt_target_of(job->spec) == BT_TARGET_CUDA;
    const double peak = on_gpu ? bt_machine_peak_flops(job->device->info.name) : 0;
    if (peak == 0)
        return NAN;
    bt_precision precision = bt_precision_of(job->spec);
    bool is_wide = precision == BT_PRECISION_FP32 || precision == BT_PRECISION_TF32;
    return peak * job->world->size / (is_wide ? 2 : 1);
}

static void open_files(bt_attempt_log *attempt_log, const bt_job *job)
{
    const char *job_attempt = getenv(BT_ATTEMPT_VARIABLE);
    double per_token = bt_flops_per_token(&job->spec->model, job->spec->data.sequence);
    double peak = peak_flops(job);
    int64_t step = attempt_log->last_entry_step;
    attempt_log->peak_tokens_per_s = peak / per_token;
    attempt_log->board = bt_tensorboard_open(attempt_log->run, attempt_log->attempt, step);
    attempt_log->summary = json_pack(
        "{si sf sI si so? so? so? so? si}", "version", 1, "started_at", attempt_log->started_at,
        "first_step", (json_int_t)step, "ranks", job->world->size, "device",
        json_string(job->device->info.name), "flops_per_token", json_real(per_token), "peak_flops",
        json_real(peak), "job_folder", json_string(getenv(BT_JOB_FOLDER_VARIABLE)), "job_attempt",
        job_attempt ? (int)strtol(job_attempt, NULL, 10) : 0);
    if (!attempt_log->summary)
        return;
    attempt_log->logs =
        open(bt_path_format("%s/logs", attempt_log->run).text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    write_summary(attempt_log, step);
}

bt_status bt_attempt_log_begin(bt_attempt_log *attempt_log, const bt_job *job, int attempt,
                               bt_error *err)
{
    attempt_log->world = job->world;
    attempt_log->run = job->spec->output;
    attempt_log->attempt = attempt;
    attempt_log->last_entry_step = job->trainer->position.step;
    attempt_log->hosts = calloc((size_t)job->world->size, sizeof *attempt_log->hosts);
    attempt_log->times = calloc((size_t)job->world->size, sizeof *attempt_log->times);
    if (job->world->rank == 0)
        open_files(attempt_log, job);
    const bool allocated = attempt_log->hosts && attempt_log->times;
    BT_TRY(err, bt_world_agree(job->world, allocated ? BT_OK : BT_OUT_OF_MEMORY(err), err));
    bt_host_name own = {""};
    snprintf(own.text, sizeof own.text, "%.255s", bt_node_name().text);
    bt_world_gather(job->world, &own, attempt_log->hosts, sizeof own);
    return BT_OK;
}

double bt_attempt_log_mfu(const bt_attempt_log *attempt_log, const bt_metrics *metrics)
{
    return metrics->tokens_per_s / attempt_log->peak_tokens_per_s;
}

static void write_ranks(bt_attempt_log *attempt_log, int64_t step)
{
    double steps = (double)(step - attempt_log->last_entry_step);
    bt_waits waits = BT_NO_WAITS;
    json_t *ranks = json_array();
    for (int rank = 0; rank < attempt_log->world->size; rank++) {
        const bt_rank_times *t = &attempt_log->times[rank];
        bt_waits_add(&waits, rank, t->waiting_ms / t->step_ms);
        json_array_append_new(
            ranks, json_pack("{so? sf sf sf}", "host", json_string(attempt_log->hosts[rank].text),
                             "compute_ms", fmax(t->step_ms - t->waiting_ms - t->data_ms, 0) / steps,
                             "waiting_ms", t->waiting_ms / steps, "data_ms", t->data_ms / steps));
    }
    attempt_log->straggling = attempt_log->world->size > 1 ? waits.second_least - waits.least : 0;
    json_t *entry = json_pack(
        "{si sI sI so? sf so}", "version", 1, "first_step",
        (json_int_t)attempt_log->last_entry_step + 1, "last_step", (json_int_t)step, "straggler",
        attempt_log->straggling >= BT_STRAGGLER_MARGIN ? json_integer(waits.slowest) : NULL,
        "straggling", attempt_log->straggling, "ranks", ranks);
    write_entry(attempt_log, "ranks", entry);
    json_decref(entry);
}

void bt_attempt_log_step(bt_attempt_log *attempt_log, const bt_metrics *metrics)
{
    const int ranks = attempt_log->world->size;
    for (int rank = 0; rank < ranks; rank++) {
        attempt_log->times[rank].step_ms += metrics->ranks[rank].step_ms;
        attempt_log->times[rank].waiting_ms += metrics->ranks[rank].waiting_ms;
        attempt_log->times[rank].data_ms += metrics->ranks[rank].data_ms;
    }
    bt_tensorboard_record(&attempt_log->board, metrics, bt_attempt_log_mfu(attempt_log, metrics));
    if (bt_clock_seconds() < attempt_log->next_entry_at)
        return;
    const double interval = (bt_clock_date() - attempt_log->started_at) / AGE_PER_INTERVAL;
    attempt_log->next_entry_at =
        bt_clock_seconds() + fmin(fmax(interval, INTERVAL_SECONDS_MIN), INTERVAL_SECONDS_MAX);
    if (attempt_log->summary) {
        write_ranks(attempt_log, metrics->step);
        write_summary(attempt_log, metrics->step);
    }
    attempt_log->last_entry_step = metrics->step;
    memset(attempt_log->times, 0, (size_t)ranks * sizeof *attempt_log->times);
}

void bt_attempt_log_end(bt_attempt_log *attempt_log, int64_t step, int exit_status,
                        const char *failure)
{
    if (attempt_log->summary) {
        json_object_set_new(attempt_log->summary, "exit_status", json_integer(exit_status));
        json_object_set_new(attempt_log->summary, "cause", json_string(failure));
        json_object_set_new(attempt_log->summary, "ended_at", json_real(bt_clock_date()));
        write_summary(attempt_log, step);
        close(attempt_log->logs);
    }
    json_decref(attempt_log->summary);
    bt_tensorboard_close(&attempt_log->board);
    free(attempt_log->hosts);
    free(attempt_log->times);
}
