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

/* The worker checks this too, but by then the user may have gone home. */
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

/* The nearest folder of its path that exists must let us in. Compute nodes may mount it otherwise,
 * so a read-only file system is left for the job to judge. */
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

/* A probe takes up to seconds, so all the jobs of a sweep share one. */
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

bt_status bt_draft_load(bt_draft *draft, const char *path, const bt_words *overrides,
                        bool allow_change, bt_error *err)
{
    BT_TRY(err, bt_spec_load(path, overrides->items, overrides->count, &draft->spec, err));
    draft->resumes = bt_newest_checkpoint(draft->spec->output) > 0;
    BT_TRY(err, check_writable(draft->spec->output, err));
    BT_TRY(err, check_against_run(draft->spec, allow_change, err));
    BT_TRY(err, bt_secrets_restore(draft->spec, path, err));
    BT_TRY(err, bt_spec_format(draft->spec, &draft->spec_text, err));
    BT_TRY(err, bt_spec_format_with_secrets(draft->spec, &draft->private_spec_text, err));
    const bt_launcher *launcher = choose_launcher(draft->spec);
    if (launcher == &bt_slurm_launcher)
        BT_TRY(err, check_template(draft->spec, err));
    else if (draft->spec->train.device != BT_SPEC_DEVICE_CPU)
        BT_TRY(err, list_gpus(&draft->gpus, err));
    BT_TRY(err, bt_key_generate(&draft->token, err));
    if (!getcwd(draft->working_folder.text, sizeof draft->working_folder.text))
        return BT_FAIL(err, BT_BAD_INPUT, "cannot find the working folder: %m");

    Bt__Submission *message = &draft->message;
    bt__submission__init(message);
    message->token = draft->token.text;
    message->resumes = draft->job ? draft->job->id : 0;
    message->spec = draft->private_spec_text;
    message->launcher = (char *)launcher->name;
    message->allow_change = allow_change;
    message->working_folder = draft->working_folder.text;
    message->gpus = draft->gpus.list.items;
    message->n_gpus = draft->gpus.list.count;
    message->environment = environ;
    while (environ[message->n_environment])
        message->n_environment++;
    return BT_OK;
}

bt_status bt_draft_check_resources(const bt_draft *draft, bt_error *err)
{
    return bt_launcher_named(draft->message.launcher)
        ->admit(&(Bt__Job)BT__JOB__INIT, draft->spec, &draft->message, err);
}

void bt_draft_release(bt_draft *draft)
{
    bt_spec_destroy(draft->spec);
    free(draft->spec_text);
    free(draft->private_spec_text);
    bt_strings_clear(&draft->gpus);
    json_decref(draft->plan);
    json_decref(draft->plan_text);
    bt_message_free(draft->job);
}
