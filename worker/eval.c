#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "train/job.h"
#include "worker/commands.h"
#include "worker/scores.h"

typedef struct {
    const char *spec_path;
    bt_words overrides;
    bool json;
    bt_world world;
    bt_job job;
} command;

static bt_status parse(command *c, char **arguments, bool *helped, bt_error *err)
{
    const bt_flag flags[] = {
        {"SPEC", NULL, "the job spec", .text = &c->spec_path},
        {"--set", "KEY=VALUE", "overrides a key of the spec", .words = &c->overrides},
        {"--json", NULL, "prints the result as JSON", .present = &c->json},
        {0},
    };
    const bt_usage_text usage = {
        "bt eval",
        "Measures the loss over all of data.validation, on one device, with the run's newest\n"
        "checkpoint or else model.from. A classifier also gets its macro-F1 and confusion matrix.",
        "bt eval job.yaml --set data.validation=held-out.txt", flags};
    return bt_flags_parse(&usage, arguments, helped, err);
}

static bt_status measure(bt_job *job, bt_outcome *outcome, bt_error *err)
{
    BT_TRY(err, bt_job_open_model(job, err));
    if (!job->start.manifest)
        return BT_FAIL(err, BT_BAD_INPUT, "%s has no checkpoint: train first, or set model.from",
                       job->spec->output);
    BT_TRY(err, bt_job_open_data(job, true, err));
    if (bt_dataset_validation_samples(job->dataset) == 0)
        return BT_FAIL(err, BT_BAD_INPUT, "there is nothing to evaluate on: set data.validation");
    BT_TRY(err, bt_job_open_trainer(job, false, err));
    return bt_trainer_validate(job->trainer, job->dataset, 0, outcome, err);
}

static bt_status evaluate(command *c, char **arguments, bt_error *err)
{
    bool helped;
    BT_TRY(err, parse(c, arguments, &helped, err));
    if (helped)
        return BT_OK;
    BT_TRY(err,
           bt_spec_load(c->spec_path, c->overrides.items, c->overrides.count, &c->job.spec, err));
    bt_outcome outcome;
    BT_TRY(err, measure(&c->job, &outcome, err));

    if (c->job.encoding)
        return bt_scores_report(&c->job, outcome.loss, c->json, err);
    int64_t step = c->job.start.position.step;
    if (c->json)
        return bt_print_json(json_pack("{s:o?, s:o?, s:I, s:I}", "loss", json_real(outcome.loss),
                                       "perplexity", json_real(exp(outcome.loss)), "tokens",
                                       (json_int_t)outcome.targets, "step", (json_int_t)step),
                             err);
    printf("step %" PRId64 ": loss %.4f, perplexity %.4g over %" PRId64 " tokens\n", step,
           outcome.loss, exp(outcome.loss), outcome.targets);
    return BT_OK;
}

int bt_eval_command(char **arguments)
{
    command c = {.world = BT_WORLD_OF_ONE, .job.world = &c.world};
    bt_error err = {0};
    bt_status status = evaluate(&c, arguments, &err);
    bt_job_close(&c.job);
    bt_spec_destroy(c.job.spec);
    free(c.overrides.items);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
