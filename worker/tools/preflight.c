/* bt-worker preflight FILE: checks and plans many jobs for bt-submit, in one process.
 *
 * FILE has a JSON object for each job: its `spec`, whether it `resumes`, and whether it
 * `checks_inputs`. Each gets one in reply, with the `plan` and its `text`, or with an `error`, its
 * `status` and whether it `is_of_plan`. */
#include <stdio.h>
#include <stdlib.h>

#include "base/printable.h"
#include "train/run_files.h"
#include "worker/commands.h"
#include "worker/tools/inputs.h"
#include "worker/tools/plan.h"

static json_t *examine(json_t *job)
{
    const json_t *text = json_object_get(job, "spec");
    json_t *result = json_object();
    bt_error err = {0};
    bt_spec *spec;
    bt_status status =
        bt_spec_parse_stored(json_string_value(text), json_string_length(text), &spec, &err);
    bool resumes = json_is_true(json_object_get(job, "resumes"));
    if (status == BT_OK && !resumes)
        status = bt_run_files_check(spec->output, false, &err);
    if (status == BT_OK && json_is_true(json_object_get(job, "checks_inputs")))
        status = bt_inputs_check(spec, resumes, &err);
    bool is_of_plan = status == BT_OK;
    if (is_of_plan)
        status = bt_plan_describe(spec, result, &err);
    bt_spec_destroy(spec);
    if (status != BT_OK)
        json_object_update_new(result,
                               json_pack("{ss si sb}", "error", bt_printable(err.message).text,
                                         "status", (int)status, "is_of_plan", is_of_plan));
    return result;
}

int bt_preflight_command(char **arguments)
{
    bt_error err = {0};
    FILE *jobs = *arguments ? fopen(*arguments, "re") : NULL;
    if (!jobs) {
        bt_error_set(&err, BT_BAD_INPUT, __FILE__, __LINE__,
                     "this command is for bt-submit; use `bt-submit --dry-run`");
        return bt_error_report(&err);
    }
    bt_status status = BT_OK;
    for (json_t *job; status == BT_OK && (job = json_loadf(jobs, JSON_DISABLE_EOF_CHECK, NULL));
         json_decref(job))
        status = bt_print_json(examine(job), &err);
    fclose(jobs);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
