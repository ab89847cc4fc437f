#include "worker/rank/attempt_log.h"

#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "planner/machine.h"
#include "proto/attempt.h"
#include "train/hardware.h"
#include "train/model.h"

/* Entries are made often at first, when someone is watching. */
enum { INTERVAL_SECONDS_MIN = 1, INTERVAL_SECONDS_MAX = 15, AGE_PER_INTERVAL = 20 };
enum { STEPS_APART_MAX = 1000 };

/* Not durably, since every rank would wait for the disk. */
static void write_entry(const bt_journal *journal, const char *name, const json_t *entry)
{
    bt_path file = bt_path_format("%s-%d.json", name, journal->attempt);
    bt_path draft = bt_path_format("%s.new", file.text);
    int out = openat(journal->logs, draft.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (out < 0)
        return;
    char *text = json_dumps(entry, JSON_REAL_PRECISION(14));
    bool written = text && bt_file_write_all(out, text, strlen(text), "", &(bt_error){0}) == BT_OK;
    free(text);
    if (close(out) != 0 || !written ||
        renameat(journal->logs, draft.text, journal->logs, file.text) != 0)
        unlinkat(journal->logs, draft.text, 0);
}

static void write_summary(const bt_journal *journal, int64_t step)
{
    json_object_set_new(journal->summary, "last_step", json_integer(step));
    json_object_set_new(journal->summary, "updated_at", json_real(bt_clock_date()));
    write_entry(journal, "attempt", journal->summary);
}

/* Two operations for each weight and four for each pair of positions in a head, and twice as many
 * again in the backward pass. Of the experts, a token meets only those that it is routed to. */
static double flops_per_token(const bt_spec *spec)
{
    if (bt_spec_classifies(&spec->model))
        return NAN; /* it uses a weight many times a row */
    bt_spec_model model = spec->model;
    model.experts = BT_MIN(model.experts, model.top_k);
    return 6 * (double)bt_parameter_count(&model) +
           12 * (double)(model.layers * model.heads * model.head_width * spec->data.sequence);
}

/* fp8 is measured against the bf16 peak, since much of its step stays in bf16. */
static double peak_flops(const bt_job *job)
{
    const bt_machine *gpu = bt_gpu_named(job->device->info.name);
    if (!gpu || bt_target_of(job->spec) != BT_TARGET_CUDA)
        return NAN;
    bt_precision precision = bt_precision_of(job->spec);
    bool is_wide = precision == BT_PRECISION_FP32 || precision == BT_PRECISION_TF32;
    return gpu->flops * job->world->size / (is_wide ? 2 : 1);
}

static void open_files(bt_journal *journal, const bt_job *job)
{
    const char *job_attempt = getenv(BT_ATTEMPT_VARIABLE);
    double per_token = flops_per_token(job->spec), peak = peak_flops(job);
    int64_t step = journal->gathered_step;
    journal->peak_tokens_per_s = peak / per_token;
    journal->board = bt_tensorboard_open(journal->run, journal->attempt, step);
    journal->summary = json_pack(
        "{si sf sI si so? so? so? so? si}", "version", 1, "started_at", journal->started_at,
        "first_step", (json_int_t)step, "ranks", job->world->size, "device",
        json_string(job->device->info.name), "flops_per_token", json_real(per_token), "peak_flops",
        json_real(peak), "job_folder", json_string(getenv(BT_JOB_FOLDER_VARIABLE)), "job_attempt",
        job_attempt ? (int)strtol(job_attempt, NULL, 10) : 0);
    if (!journal->summary)
        return;
    journal->logs =
        open(bt_path_format("%s/logs", journal->run).text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    write_summary(journal, step);
}

bt_status bt_journal_begin(bt_journal *journal, const bt_job *job, int attempt, bt_error *err)
{
    journal->world = job->world;
    journal->run = job->spec->output;
    journal->attempt = attempt;
    journal->gathered_step = job->trainer->position.step;
    journal->next_gathering = journal->gathered_step + 1;
    journal->all = calloc((size_t)job->world->size, sizeof *journal->all);
    snprintf(journal->own.host, sizeof journal->own.host, "%.255s", bt_node_name().text);
    if (job->world->rank == 0)
        open_files(journal, job);
    return bt_world_agree(job->world, journal->all ? BT_OK : BT_OUT_OF_MEMORY(err), err);
}

double bt_journal_utilisation(const bt_journal *journal, const bt_metrics *metrics)
{
    return metrics->tokens_per_s / journal->peak_tokens_per_s;
}

static void write_ranks(bt_journal *journal, int64_t step)
{
    double steps = (double)(step - journal->gathered_step);
    bt_waits waits = BT_NO_WAITS;
    json_t *ranks = json_array();
    for (int rank = 0; rank < journal->world->size; rank++) {
        const bt_rank_times *t = &journal->all[rank];
        bt_waits_add(&waits, rank, t->waiting_ms / t->step_ms);
        json_array_append_new(
            ranks, json_pack("{so? sf sf sf}", "host", json_string(t->host), "compute_ms",
                             fmax(t->step_ms - t->waiting_ms - t->data_ms, 0) / steps, "waiting_ms",
                             t->waiting_ms / steps, "data_ms", t->data_ms / steps));
    }
    journal->straggling = journal->world->size > 1 ? waits.second_least - waits.least : 0;
    json_t *entry = json_pack(
        "{si sI sI so? sf so}", "version", 1, "first_step", (json_int_t)journal->gathered_step + 1,
        "last_step", (json_int_t)step, "straggler",
        journal->straggling >= BT_STRAGGLER_MARGIN ? json_integer(waits.busiest) : NULL,
        "straggling", journal->straggling, "ranks", ranks);
    write_entry(journal, "ranks", entry);
    json_decref(entry);
}

/* The ranks must meet at the same step, so the first turns its interval into a number of them. */
static int64_t steps_to_next_gathering(const bt_journal *journal, int64_t step)
{
    double seconds = (bt_clock_date() - journal->started_at) / AGE_PER_INTERVAL;
    seconds = fmin(fmax(seconds, INTERVAL_SECONDS_MIN), INTERVAL_SECONDS_MAX);
    double step_seconds = 1e-3 * journal->own.step_ms / (double)(step - journal->gathered_step);
    int64_t steps = (int64_t)fmin(ceil(seconds / step_seconds), STEPS_APART_MAX);
    bt_world_broadcast(journal->world, 0, &steps, sizeof steps);
    return steps;
}

void bt_journal_step(bt_journal *journal, const bt_metrics *metrics)
{
    bt_rank_times *own = &journal->own;
    own->step_ms += metrics->step_ms;
    own->waiting_ms += metrics->waiting_ms;
    own->data_ms += metrics->data_ms;
    bt_tensorboard_record(&journal->board, metrics, bt_journal_utilisation(journal, metrics));
    if (metrics->step < journal->next_gathering)
        return;
    bt_world_gather(journal->world, own, journal->all, sizeof *own);
    journal->next_gathering = metrics->step + steps_to_next_gathering(journal, metrics->step);
    if (journal->summary) {
        write_ranks(journal, metrics->step);
        write_summary(journal, metrics->step);
    }
    journal->gathered_step = metrics->step;
    own->step_ms = own->waiting_ms = own->data_ms = 0;
}

void bt_journal_end(bt_journal *journal, int64_t step, int exit_status, const char *failure)
{
    if (journal->summary) {
        json_object_set_new(journal->summary, "exit_status", json_integer(exit_status));
        json_object_set_new(journal->summary, "cause", json_string(failure));
        json_object_set_new(journal->summary, "ended_at", json_real(bt_clock_date()));
        write_summary(journal, step);
        close(journal->logs);
    }
    json_decref(journal->summary);
    bt_tensorboard_close(&journal->board);
    free(journal->all);
}
