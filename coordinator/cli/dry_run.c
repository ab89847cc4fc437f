#include "coordinator/cli/dry_run.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "coordinator/cli/plan.h"
#include "coordinator/launchers/ranks.h"
#include "coordinator/launchers/slurm/request.h"
#include "coordinator/launchers/slurm/script.h"

typedef struct {
    Bt__Job job;
    bt_strings command;
    char *script; /* under Slurm */
} preview;

static bt_status make_preview(const bt_submission *submission, preview *r, bt_error *err)
{
    const bt_spec *spec = submission->spec;
    const bt_launcher *launcher = bt_launcher_named(submission->message.launcher);
    BT_TRY(err, launcher->admit(&r->job, spec, &submission->message, err));
    if (launcher != &bt_slurm_launcher) {
        bt_ranks_command(&r->command, spec->resources.ranks, "SPEC");
        if (submission->message.stop_at)
            bt_strings_add(&r->command, "--stop-at=%" PRId64, submission->message.stop_at);
        return BT_OK;
    }
    bt_strings_add(&r->command, "sbatch");
    for (size_t i = 0; i < spec->resources.sbatch_args.count; i++)
        bt_strings_add(&r->command, "%s", spec->resources.sbatch_args.items[i]);
    bt_strings_add(&r->command, "SCRIPT");
    bt_slurm_request request;
    bt_slurm_request_make(&request, spec, submission->plan);
    return bt_slurm_script(&request.spec, "JOB_FOLDER", &r->script, err);
}

static json_t *preview_to_json(const bt_submission *submission, const preview *r)
{
    json_t *words = json_array();
    BT_EACH(word, r->command.list)
        json_array_append_new(words, json_string(*word));
    return json_pack("{ss ss ss sI sI sI so ss? ss sO?}", "name", submission->spec->name, "output",
                     submission->spec->output, "launcher", submission->message.launcher, "ranks",
                     (json_int_t)r->job.ranks, "cores", (json_int_t)r->job.cores, "gpu_count",
                     (json_int_t)r->job.gpu_count, "command", words, "script", r->script, "spec",
                     submission->spec_text, "plan", submission->plan);
}

static void print_preview(const bt_submission *submission, const preview *r)
{
    bt_plan_print(submission);
    printf("# launcher: %s\n", submission->message.launcher);
    if (!r->script)
        printf("# cores: %" PRId64 "\n# GPUs: %" PRId64 "\n", r->job.cores, r->job.gpu_count);
    printf("# command:");
    BT_EACH(word, r->command.list)
        printf(" %s", bt_printable(*word).text);
    printf("\n%s%s", submission->spec_text, r->script ? "\n--- the batch script ---\n" : "");
    for (char *rest, *line = r->script ? strtok_r(r->script, "\n", &rest) : NULL; line;
         line = strtok_r(NULL, "\n", &rest))
        puts(bt_printable(line).text);
}

bt_status bt_dry_run(const bt_submission *submission, json_t *json, bt_error *err)
{
    preview r = {.job = BT__JOB__INIT};
    bt_status status = make_preview(submission, &r, err);
    if (status == BT_OK && json)
        json_array_append_new(json, preview_to_json(submission, &r));
    else if (status == BT_OK)
        print_preview(submission, &r);
    bt_strings_clear(&r.command);
    free(r.script);
    return status;
}
