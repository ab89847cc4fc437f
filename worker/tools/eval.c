#include <inttypes.h>
#include <libgen.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/log.h"
#include "io/checkpoint/history.h"
#include "io/checkpoint/manifest.h"
#include "state/library.h"
#include "train/job.h"
#include "train/run_files.h"
#include "train/run_folder.h"
#include "worker/commands.h"
#include "worker/json_memory.h"
#include "worker/tools/scores.h"

typedef struct {
    const char *spec_path;
    bt_words overrides;
    bool json;
    bt_path spec_folder;
    bt_world world;
    bt_job job;
} command;

static bt_status parse(command *c, char **arguments, bool *helped, bt_error *err)
{
    const bt_flag flags[] = {
        {"SPEC", NULL, "the job spec", .text = &c->spec_path},
        {"--set", "KEY=VALUE", "overrides a key of the spec", .words = &c->overrides},
        {"--checkpoint", "PATH", "a checkpoint, run folder or Hugging Face model to evaluate",
         .text = &c->job.chosen},
        {"--json", NULL, "prints the result as JSON", .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {
        "bt eval",
        "Measures the loss over all of data.validation, on one device, with the run's newest\n"
        "checkpoint or else model.from. The spec.yaml of a checkpoint or run folder stands for "
        "that\n"
        "folder. A classifier also gets its macro-F1 and confusion matrix.",
        "bt eval job.yaml --set data.validation=held-out.txt", flags};
    return bt_flags_parse(&usage, arguments, helped, err);
}

static bool has_checkpoints(const char *run)
{
    bt_step_list steps = {0};
    bool listed = bt_history_list(run, &steps, &(bt_error){0}) == BT_OK;
    free(steps.items);
    return listed && steps.count > 0;
}

/* A stored spec's `output` names where its run was, which may now hold other checkpoints. */
static const char *folder_of_stored_spec(command *c)
{
    BT_EACH(assignment, c->overrides)
        if (strncmp(*assignment, "output=", strlen("output=")) == 0)
            return NULL;
    if (!realpath(c->spec_path, c->spec_folder.text) ||
        strcmp(strrchr(c->spec_folder.text, '/'), "/spec.yaml") != 0)
        return NULL;
    const char *folder = dirname(c->spec_folder.text);
    bt_mapping spec = {0};
    bool is_stored = bt_file_exists(bt_path_format("%s/" BT_MANIFEST_FILE, folder).text) &&
                     bt_file_exists(bt_path_format("%s/" BT_MANIFEST_CHECKSUM_FILE, folder).text);
    if (!is_stored && has_checkpoints(folder) &&
        bt_file_map(c->spec_path, &spec, &(bt_error){0}) == BT_OK)
        is_stored = bt_is_stored_spec(&spec);
    bt_file_unmap(&spec);
    return is_stored ? folder : NULL;
}

static bt_status measure(bt_job *job, bt_outcome *outcome, bt_error *err)
{
    BT_TRY(err, bt_job_open_model(job, err));
    if (!job->start.manifest)
        return BT_FAIL(err, BT_BAD_INPUT, "%s has no checkpoint: train first, or set model.from",
                       job->spec->output);
    bt_log(BT_LOG_INFO, "evaluating %s", job->start.folder.text);
    BT_TRY(err, bt_job_open_data(job, true, err));
    if (bt_dataset_validation_samples(job->dataset) == 0)
        return BT_FAIL(err, BT_BAD_INPUT, "there is nothing to evaluate on: set data.validation");
    BT_TRY(err, bt_job_open_trainer(job, false, err));
    return bt_trainer_validate(job->trainer, job->dataset, 0, outcome, err);
}

/* Only a cross-entropy has one. */
static bool has_perplexity(const bt_job *job)
{
    return bt_objective_reads(job->spec) == BT_READS_TEXT && !job->frozen.role;
}

static bt_status print_json(const bt_job *job, const bt_outcome *outcome, bt_error *err)
{
    json_t *result = json_pack(
        "{s:o?, s:o?, s:I, s:I, s:o?}", "loss", json_real(outcome->loss), "perplexity",
        has_perplexity(job) ? json_real(exp(outcome->loss)) : NULL, "tokens",
        (json_int_t)outcome->unmasked_labels, "step", (json_int_t)job->start.position.step,
        "checkpoint", json_string(job->start.folder.text));
    for (size_t i = 0; i < job->spec->data.set_count; i++) {
        const bt_named_metric *set = &job->trainer->set_losses[i];
        json_object_set_new(result, bt_path_format(BT_SET_LOSS_PREFIX "%s", set->name).text,
                            isfinite(set->value) ? json_real(set->value) : json_null());
    }
    for (const bt_named_metric *each = outcome->named; each < outcome->named + outcome->named_count;
         each++)
        if (!json_object_get(result, each->name))
            json_object_set_new(result, each->name,
                                isfinite(each->value) ? json_real(each->value) : json_null());
    return bt_print_json(result, err);
}

static bt_status evaluate(command *c, char **arguments, bt_error *err)
{
    bool helped;
    BT_TRY(err, parse(c, arguments, &helped, err));
    if (helped)
        return BT_OK;
    BT_TRY(err,
           bt_spec_load(c->spec_path, c->overrides.items, c->overrides.count, &c->job.spec, err));
    if (!c->job.chosen)
        c->job.chosen = folder_of_stored_spec(c);
    bt_outcome outcome;
    BT_TRY(err, measure(&c->job, &outcome, err));

    if (c->job.encoding)
        return bt_scores_report(&c->job, outcome.loss, c->json, err);
    int64_t step = c->job.start.position.step;
    if (c->json)
        return print_json(&c->job, &outcome, err);
    if (!has_perplexity(&c->job))
        printf("step %" PRId64 ": %s loss %.4f\n", step, c->job.spec->objective.name, outcome.loss);
    else
        printf("step %" PRId64 ": loss %.4f, perplexity %.4g over %" PRId64 " tokens\n", step,
               outcome.loss, exp(outcome.loss), outcome.unmasked_labels);
    for (size_t i = 0; i < outcome.named_count; i++)
        if (!strchr(outcome.named[i].name, '/'))
            printf("  %s: %.4f\n", outcome.named[i].name, outcome.named[i].value);
    const bt_named_metric *sets = c->job.trainer->set_losses;
    for (size_t i = 0; i < c->job.spec->data.set_count; i++) {
        printf("  %s: loss %.4f", sets[i].name, sets[i].value);
        if (has_perplexity(&c->job))
            printf(", perplexity %.4g", exp(sets[i].value));
        putchar('\n');
    }
    return BT_OK;
}

int bt_eval_command(char **arguments)
{
    command c = {.world = BT_WORLD_OF_ONE, .job.world = &c.world};
    bt_error err = {0};
    bt_json_exit_without_memory();
    bt_status status = evaluate(&c, arguments, &err);
    bt_job_close(&c.job);
    bt_spec_destroy(c.job.spec);
    free(c.overrides.items);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
