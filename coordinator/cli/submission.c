#include "coordinator/cli/submission.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/output.h"
#include "coordinator/cli/probe.h"
#include "coordinator/cli/secrets.h"
#include "coordinator/job/progress.h"
#include "coordinator/launchers/slurm/commands.h"
#include "coordinator/launchers/slurm/script.h"
#include "spec/secrets.h"

/* Checks that the spec can resume its run folder. The worker checks this too, but perhaps hours
 * later. */
static bt_status check_against_run(const bt_spec *spec, bool allow_change, bt_error *err)
{
    bt_spec *before;
    if (!bt_newest_checkpoint(spec->output) ||
        bt_spec_load_stored(bt_path_format("%s/spec.yaml", spec->output).text, &before,
                            &(bt_error){0}) != BT_OK)
        return BT_OK;
    bt_status status = bt_spec_check_resume(before, spec, allow_change, err);
    bt_spec_destroy(before);
    return status;
}

/* The output's nearest existing ancestor must be writable. Compute nodes may mount it differently,
 * so a read-only file system is left for the job to report. */
static bt_status check_writable(const char *output, bt_error *err)
{
    bt_path folder;
    BT_TRY(err, bt_output_resolve(output, &folder, err));
    struct stat info;
    while (stat(folder.text, &info) != 0 && errno == ENOENT &&
           strrchr(folder.text, '/') > folder.text)
        *strrchr(folder.text, '/') = '\0';
    if (faccessat(AT_FDCWD, bt_path_format("%s/.", folder.text).text, W_OK | X_OK, AT_EACCESS) !=
            0 &&
        (errno == EACCES || errno == ENOTDIR))
        return BT_FAIL(err, BT_BAD_INPUT, "cannot write in %s: %m; choose another output",
                       folder.text);
    return BT_OK;
}

/* Probing the GPUs can take seconds, so all the jobs of a sweep share one probe. */
static bt_status list_gpus(bt_strings *gpus, bt_error *err)
{
    static bt_strings probed;
    static bool has_probed;
    if (!has_probed)
        BT_TRY(err, bt_probe_gpus(&probed, err));
    has_probed = true;
    BT_EACH(gpu, probed.list)
        bt_strings_add(gpus, "%s", *gpu);
    return gpus->incomplete ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

static const bt_launcher *choose_launcher(const bt_spec *spec)
{
    if (strcmp(spec->resources.launcher, "auto") == 0 && bt_slurm_is_set_up())
        return &bt_slurm_launcher;
    return bt_launcher_named(spec->resources.launcher);
}

static bt_status check_template(const bt_spec *spec, bt_error *err)
{
    char *script;
    bt_status status = bt_slurm_script(spec, "", &script, err);
    free(script);
    return status;
}

bt_status bt_submission_load(bt_submission *submission, const char *path, const bt_words *overrides,
                             bool allow_change, bt_error *err)
{
    BT_TRY(err, bt_spec_load(path, overrides->items, overrides->count, &submission->spec, err));
    return bt_submission_check_run(submission, path, allow_change, err);
}

bt_status bt_submission_check_run(bt_submission *submission, const char *path, bool allow_change,
                                  bt_error *err)
{
    submission->resumes = bt_newest_checkpoint(submission->spec->output) > 0;
    BT_TRY(err, check_writable(submission->spec->output, err));
    BT_TRY(err, check_against_run(submission->spec, allow_change, err));
    BT_TRY(err, bt_secrets_restore(submission->spec, path, err));
    return bt_submission_build(submission, allow_change, err);
}

bt_status bt_submission_build(bt_submission *submission, bool allow_change, bt_error *err)
{
    BT_TRY(err, bt_spec_format(submission->spec, &submission->spec_text, err));
    BT_TRY(err, bt_spec_format_with_secrets(submission->spec, &submission->private_spec_text, err));
    const bt_launcher *launcher = choose_launcher(submission->spec);
    if (launcher == &bt_slurm_launcher)
        BT_TRY(err, check_template(submission->spec, err));
    else if (submission->spec->train.device != BT_SPEC_DEVICE_CPU)
        BT_TRY(err, list_gpus(&submission->gpus, err));
    BT_TRY(err, bt_key_generate(&submission->token, err));
    if (!getcwd(submission->working_folder.text, sizeof submission->working_folder.text))
        return BT_FAIL(err, BT_BAD_INPUT, "cannot find the working folder: %m");

    Bt__Submission *message = &submission->message;
    bt__submission__init(message);
    message->token = submission->token.text;
    message->resumes = submission->job ? submission->job->id : 0;
    message->spec = submission->private_spec_text;
    message->launcher = (char *)launcher->name;
    message->allow_change = allow_change;
    message->working_folder = submission->working_folder.text;
    message->gpus = submission->gpus.list.items;
    message->n_gpus = submission->gpus.list.count;
    message->environment = environ;
    while (environ[message->n_environment])
        message->n_environment++;
    return BT_OK;
}

bt_status bt_submission_check_resources(const bt_submission *submission, bt_error *err)
{
    return bt_launcher_named(submission->message.launcher)
        ->admit(&(Bt__Job)BT__JOB__INIT, submission->spec, &submission->message, err);
}

void bt_submission_release(bt_submission *submission)
{
    bt_spec_destroy(submission->spec);
    free(submission->spec_text);
    free(submission->private_spec_text);
    bt_strings_clear(&submission->gpus);
    json_decref(submission->plan);
    json_decref(submission->plan_text);
    bt_message_free(submission->deferred);
    bt_message_free(submission->job);
}
