#include "coordinator/cli/preflight.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/log.h"

/* A login node is shared, and a worker takes longer to start than a few small plans do. */
enum { WORKERS_MAX = 4, JOBS_PER_WORKER_MIN = 4 };

typedef struct {
    uint64_t plan_key, inputs_key;
    size_t leader; /* the first submission with the same plan key, whose result this one reuses */
} member;

typedef struct {
    FILE *jobs, *answers;
    int errors;
    pid_t pid;
} worker;

typedef struct {
    bt_submission *submissions;
    member *members;
    size_t count, leaders, worker_count;
    worker workers[WORKERS_MAX];
    bool has_warned;
} preflight;

static bt_status hash_spec(const bt_spec *spec, bool resumes, uint64_t *hash, bt_error *err)
{
    char *text;
    BT_TRY(err, bt_spec_format(spec, &text, err));
    *hash = XXH64(text, strlen(text), resumes);
    free(text);
    return BT_OK;
}

/* Hashes the spec without the keys that cannot change a plan. A key that is added later counts
 * until it is listed here. */
static bt_status find_keys(const bt_submission *submission, member *m, bt_error *err)
{
    bt_spec spec = *submission->spec;
    spec.name = NULL;
    /* A folder that exists may hold the user's own files, which the worker looks for. */
    if (submission->resumes || !bt_folder_exists(spec.output))
        spec.output = NULL;
    spec.seed = 0;
    bt_spec_optimizer *o = &spec.optimizer;
    o->lr = o->min_lr = o->eps = o->momentum = o->betas[0] = o->betas[1] = 0;
    o->weight_decay = o->weight_decay > 0;
    o->clip = o->clip > 0;
    o->warmup = o->decay_steps = (bt_spec_span){0};
    o->schedule = BT_SPEC_SCHEDULE_CONSTANT;
    BT_TRY(err, hash_spec(&spec, submission->resumes, &m->plan_key, err));

    /* The model's config matters to the check of inputs only if there are weights to load. */
    bt_spec inputs = {.data = spec.data, .train.from = spec.train.from};
    inputs.data.sequence = 0;
    if (spec.model.from || spec.train.from)
        inputs.model = spec.model;
    return hash_spec(&inputs, submission->resumes, &m->inputs_key, err);
}

static bt_status group(preflight *p, bt_error *err)
{
    for (size_t i = 0; i < p->count; i++) {
        member *m = &p->members[i];
        BT_TRY(err, find_keys(&p->submissions[i], m, err));
        while (p->members[m->leader].plan_key != m->plan_key)
            m->leader++;
        p->leaders += m->leader == i;
    }
    cpu_set_t cores;
    size_t usable = sched_getaffinity(0, sizeof cores, &cores) == 0 ? (size_t)CPU_COUNT(&cores) : 1;
    p->worker_count =
        BT_MAX(BT_MIN(BT_MIN(usable, WORKERS_MAX), p->leaders / JOBS_PER_WORKER_MIN), 1);
    return BT_OK;
}

static FILE *open_capture(void)
{
    int capture = bt_capture_open();
    FILE *file = capture >= 0 ? fdopen(capture, "r+") : NULL;
    if (!file && capture >= 0)
        close(capture);
    return file;
}

/* Distributes the distinct plans over the workers, round-robin. */
static bt_status write_jobs(preflight *p, bt_error *err)
{
    for (worker *w = p->workers; w < p->workers + p->worker_count; w++)
        if (!(w->jobs = open_capture()) || !(w->answers = open_capture()))
            return BT_FAIL(err, BT_FAILED, "cannot make a temporary file: %m");
    for (size_t i = 0, turn = 0; i < p->count; i++) {
        if (p->members[i].leader != i)
            continue;
        size_t first = 0;
        while (p->members[first].inputs_key != p->members[i].inputs_key)
            first++;
        json_t *job = json_pack("{ss sb sb}", "spec", p->submissions[i].spec_text, "resumes",
                                p->submissions[i].resumes, "checks_inputs", first == i);
        FILE *jobs = p->workers[turn++ % p->worker_count].jobs;
        bool written = json_dumpf(job, jobs, 0) == 0 && fflush(jobs) == 0;
        json_decref(job);
        if (!written)
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

static bt_status start_worker(worker *w, bt_error *err)
{
    bt_strings command = {0};
    bt_strings_append(&command, BT_WORDS(bt_installed_path("bin/bt-worker").text, "preflight"));
    bt_strings_add(&command, "/proc/self/fd/%d", fileno(w->jobs));
    w->errors = bt_capture_open();
    const bt_process process = {&command, .output = fileno(w->answers), .errors = w->errors,
                                .inherited = fileno(w->jobs), .parent_death_signal = SIGKILL};
    pid_t pid;
    bt_status status = bt_process_start(&process, &pid, err);
    w->pid = status == BT_OK ? pid : 0;
    bt_strings_clear(&command);
    return status;
}

static bt_status await_worker(worker *w, bt_error *err)
{
    int exit_status = bt_process_wait(w->pid);
    char error_output[BT_ERROR_MESSAGE_MAX / 2];
    bt_capture_read(w->errors, error_output, sizeof error_output);
    w->pid = w->errors = 0;
    rewind(w->answers);
    if (exit_status != 0)
        return BT_FAIL(err, BT_FAILED, "the planner ended with status %d%s%s", exit_status,
                       *error_output ? ": " : "", error_output);
    return BT_OK;
}

static bt_status take_answer(preflight *p, bt_submission *submission, json_t *answer, bt_error *err)
{
    const char *error = json_string_value(json_object_get(answer, "error"));
    if (!error) {
        submission->plan = json_incref(json_object_get(answer, "plan"));
        submission->plan_text = json_incref(json_object_get(answer, "text"));
        return submission->plan ? BT_OK : BT_FAIL(err, BT_FAILED, "the planner gave no answer");
    }
    bt_status status = json_integer_value(json_object_get(answer, "status")) == BT_FAILED
                           ? BT_FAILED
                           : BT_BAD_INPUT;
    if (status != BT_BAD_INPUT || !json_is_true(json_object_get(answer, "is_of_plan")) ||
        !strstr(error, "resources.gpu_type"))
        return BT_FAIL(err, status, "%s%s%s", p->count > 1 ? submission->spec->name : "",
                       p->count > 1 ? ": " : "", error);
    if (!p->has_warned)
        bt_log(BT_LOG_WARNING,
               "the planner does not know the GPU '%s', so the job may not fit; "
               "describe it with resources.gpu_memory",
               submission->spec->resources.gpu_type);
    p->has_warned = true;
    return BT_OK;
}

static bt_status run(preflight *p, bt_error *err)
{
    BT_TRY(err, group(p, err));
    BT_TRY(err, write_jobs(p, err));
    for (size_t i = 0; i < p->worker_count; i++)
        BT_TRY(err, start_worker(&p->workers[i], err));
    for (size_t i = 0; i < p->worker_count; i++)
        BT_TRY(err, await_worker(&p->workers[i], err));
    for (size_t i = 0, turn = 0; i < p->count; i++) {
        bt_submission *submission = &p->submissions[i],
                      *leader = &p->submissions[p->members[i].leader];
        if (leader != submission) {
            submission->plan = json_incref(leader->plan);
            submission->plan_text = json_incref(leader->plan_text);
            continue;
        }
        json_t *answer =
            json_loadf(p->workers[turn++ % p->worker_count].answers, JSON_DISABLE_EOF_CHECK, NULL);
        bt_status status = take_answer(p, submission, answer, err);
        json_decref(answer);
        BT_TRY(err, status);
    }
    return BT_OK;
}

bt_status bt_preflight(bt_submission *submissions, size_t count, bt_error *err)
{
    preflight p = {submissions, calloc(count, sizeof *p.members), .count = count};
    bt_status status = p.members ? run(&p, err) : BT_OUT_OF_MEMORY(err);
    for (worker *w = p.workers; w < p.workers + p.worker_count; w++) {
        if (w->pid && kill(w->pid, SIGKILL) == 0)
            bt_process_wait(w->pid);
        if (w->errors > 0)
            close(w->errors);
        if (w->jobs)
            fclose(w->jobs);
        if (w->answers)
            fclose(w->answers);
    }
    free(p.members);
    return status;
}
