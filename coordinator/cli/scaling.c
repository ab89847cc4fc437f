/* bt scaling: weak scaling, by a short job for each number of GPUs with the batch in proportion. */
#include <ctype.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/follow.h"
#include "coordinator/cli/plan.h"
#include "coordinator/cli/preflight.h"
#include "coordinator/cli/scaling_report.h"
#include "coordinator/cli/send.h"
#include "coordinator/launchers/slurm/request.h"
#include "spec/hardware_file.h"

enum { JOBS_MAX = 32, GPUS_MAX = 65536, STEPS_MIN = 3, STEPS_MAX = 100000 };

/* A short limit lets Slurm backfill the jobs. */
enum { TIME_LIMIT_MINUTES = 30 };

typedef struct {
    bt_invocation *call;
    int64_t gpus[JOBS_MAX], steps;
    size_t count;
    bt_submission given; /* the spec as it was written, which is never sent */
    int64_t per_node;
    bt_path folder; /* of all the jobs' run folders */
    bt_submission *submissions;
} study;

static int compare_counts(const void *a, const void *b)
{
    return (int)(*(const int64_t *)a - *(const int64_t *)b);
}

static bt_status parse_options(study *s, bt_error *err)
{
    const char *list = s->call->gpus ? s->call->gpus : "";
    for (char *end = (char *)list; s->count == 0 || *end;) {
        const char *number = s->count ? end + 1 : end;
        number += strspn(number, " ");
        const int64_t gpus = strtoll(number, &end, 10);
        if (!isdigit((unsigned char)*number) || (*end && *end != ',') || gpus < 1 ||
            gpus > GPUS_MAX || s->count == JOBS_MAX)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "--gpus takes up to %d numbers from 1 to %d, as in --gpus 8,16,64",
                           JOBS_MAX, GPUS_MAX);
        s->gpus[s->count++] = gpus;
    }
    qsort(s->gpus, s->count, sizeof *s->gpus, compare_counts);
    for (size_t i = 1; i < s->count; i++)
        if (s->gpus[i] == s->gpus[i - 1])
            return BT_FAIL(err, BT_BAD_INPUT, "--gpus has %" PRId64 " twice", s->gpus[i]);
    s->steps = s->call->steps;
    if (s->steps < STEPS_MIN || s->steps > STEPS_MAX)
        return BT_FAIL(err, BT_BAD_INPUT, "--steps takes %d to %d", STEPS_MIN, STEPS_MAX);
    return BT_OK;
}

/* As the spec fills a node, unless it leaves a node of GPUs open and the site describes one. */
static bt_status find_node_size(study *s, bt_error *err)
{
    const bt_spec *spec = s->given.spec;
    const bt_spec_resources *resources = &spec->resources;
    s->per_node =
        resources->gpus_per_node ? resources->gpus_per_node : resources->ranks / resources->nodes;
    if (!bt_launcher_named(s->given.message.launcher)->leaves_machine) {
        s->per_node = GPUS_MAX;
        return BT_OK;
    }
    if (resources->gpus_per_node || resources->nodes > 1 || !bt_slurm_gpus_per_node(spec))
        return BT_OK;
    bt_hardware_entries entries = {0};
    const bt_status status = bt_hardware_files_read(&entries, err);
    const bt_hardware_entry *entry = bt_hardware_find(&entries, resources->gpu_type);
    if (entry && entry->gpus_per_node > 0)
        s->per_node = (int64_t)entry->gpus_per_node;
    free(entries.items);
    return status;
}

/* The jobs stop early within the spec's own schedule, since a warm-up of a few steps may diverge.
 */
static void assign_training(const study *s, int64_t gpus, bt_strings *keys)
{
    const bt_spec *spec = s->given.spec;
    const int64_t ranks = spec->resources.ranks;
    bt_strings_add(keys, "train.batch=%" PRId64,
                   (spec->train.first_batch * gpus + ranks - 1) / ranks);
    bt_strings_add(keys, "train.steps=%" PRId64, BT_MAX(spec->train.steps, s->steps + 1));
    bt_strings_append(keys, BT_WORDS("train.phases=null", "eval.every=0", "recovery.retries=0",
                                     "recovery.on_divergence=fail"));
    if (spec->train.from) {
        bt_strings_add(keys, "train.from=null");
        bt_strings_add(keys, "model.from=%s", spec->train.from);
    }
}

static void assign(const study *s, int64_t gpus, bt_strings *keys)
{
    const bt_spec *spec = s->given.spec;
    const int64_t per_node = BT_MIN(gpus, s->per_node);
    if (spec->resources.time == 0 || spec->resources.time > 60 * TIME_LIMIT_MINUTES)
        bt_strings_add(keys, "resources.time=%dm", TIME_LIMIT_MINUTES);
    BT_EACH(assignment, s->call->overrides)
        bt_strings_add(keys, "%s", *assignment);
    bt_strings_add(keys, "name=%.100s-on-%" PRId64, spec->name, gpus);
    bt_strings_add(keys, "output=%s/%" PRId64, s->folder.text, gpus);
    bt_strings_add(keys, "resources.ranks=%" PRId64, gpus);
    bt_strings_add(keys, "resources.nodes=%" PRId64, gpus / per_node);
    bt_strings_add(keys, "resources.min_nodes=all");
    if (spec->resources.gpus_per_node)
        bt_strings_add(keys, "resources.gpus_per_node=%" PRId64, per_node);
    if (spec->parallel.data)
        bt_strings_add(keys, "parallel.data=auto");
    assign_training(s, gpus, keys);
}

static bt_status load_job(const study *s, int64_t gpus, bt_submission *submission, bt_error *err)
{
    if (gpus > s->per_node && gpus % s->per_node)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "that does not fill nodes of %" PRId64 "; choose a multiple, or set "
                       "resources.gpus_per_node",
                       s->per_node);
    bt_strings keys = {0};
    assign(s, gpus, &keys);
    const bt_words overrides = {(const char **)keys.list.items, .count = keys.list.count};
    const bt_status status =
        keys.incomplete ? BT_OUT_OF_MEMORY(err)
                        : bt_submission_load(submission, s->call->operand, &overrides, false, err);
    bt_strings_clear(&keys);
    BT_TRY(err, status);
    submission->message.stop_at = s->steps;
    submission->message.saves_nothing = true;
    return bt_submission_check_resources(submission, err);
}

/* The folder lies beside the spec's run folder, which the nodes can write. Its name is random, and
 * the first job to start makes it. */
static bt_status load_jobs(study *s, bt_error *err)
{
    const bt_invocation *call = s->call;
    BT_TRY(err, bt_spec_load(call->operand, call->overrides.items, call->overrides.count,
                             &s->given.spec, err));
    BT_TRY(err, bt_submission_build(&s->given, false, err));
    BT_TRY(err, find_node_size(s, err));
    bt_key random;
    BT_TRY(err, bt_key_generate(&random, err));
    bt_path output = bt_path_format("%s", s->given.spec->output);
    s->folder = bt_path_format("%s/bt-scaling-%.12s", dirname(output.text), random.text);
    if (!(s->submissions = calloc(s->count, sizeof *s->submissions)))
        return BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < s->count; i++)
        if (load_job(s, s->gpus[i], &s->submissions[i], err) != BT_OK)
            return bt_error_prefix(err, "--gpus %" PRId64, s->gpus[i]);
    BT_TRY(err, bt_preflight(s->submissions, s->count, err));
    for (size_t i = 0; i < s->count; i++)
        BT_TRY(err, bt_plan_check(&s->submissions[i], err));
    return BT_OK;
}

static bt_status run_jobs(const study *s, bt_error *err)
{
    BT_TRY(err, bt_client_check_revision(err));
    BT_TRY(err, bt_sweep_send(s->submissions, s->count, err));
    for (size_t i = 0; i < s->count; i++)
        bt_log(BT_LOG_INFO, "queued job %" PRId64 ", %s", s->submissions[i].job->id,
               s->submissions[i].spec->name);
    bt_log(BT_LOG_INFO, "after Ctrl-C they go on in %s, and `bt cancel` ends them", s->folder.text);
    for (size_t i = 0; i < s->count; i++)
        BT_TRY(err, bt_follow(&s->submissions[i].job, (bt_following){.shows_progress = true}, err));
    return BT_OK;
}

static bt_status run_study(study *s, bt_error *err)
{
    BT_TRY(err, parse_options(s, err));
    BT_TRY(err, load_jobs(s, err));
    if (!s->call->dry_run)
        BT_TRY(err, run_jobs(s, err));
    json_t *rows = bt_scaling_report(s->submissions, s->count, s->steps / 3), *row;
    if (!rows)
        return BT_OUT_OF_MEMORY(err);
    if (bt_folder_remove(s->folder.text, err) != BT_OK)
        bt_log(BT_LOG_WARNING, "%s", err->message);
    size_t index;
    json_array_foreach(rows, index, row)
        if (json_is_string(json_object_get(row, "problem")))
            s->call->exit_status = BT_EXIT_FAILED;
    if (s->call->json)
        return bt_print_json(rows, err);
    bt_scaling_report_print(rows);
    json_decref(rows);
    return BT_OK;
}

bt_status bt_command_scaling(bt_invocation *call, bt_error *err)
{
    study s = {.call = call};
    const bt_status status = run_study(&s, err);
    for (size_t i = 0; s.submissions && i < s.count; i++)
        bt_submission_release(&s.submissions[i]);
    free(s.submissions);
    bt_submission_release(&s.given);
    return status;
}
