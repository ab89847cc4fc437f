/* The commands that hand a spec to the coordinator: submit and resume. */
#include <inttypes.h>
#include <stdlib.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/log.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/follow.h"
#include "coordinator/cli/probe.h"
#include "coordinator/launcher.h"
#include "coordinator/progress.h"

/* A submission, and everything that it points to. */
typedef struct {
    Bt__Submission message;
    bt_spec *spec;
    char *spec_text;
    bt_strings gpus;
    bt_path token, working_folder;
    Bt__Job *job;
} draft;

static bt_status compose(draft *d, const bt_invocation *call, bt_error *err)
{
    BT_TRY(err, bt_spec_format(d->spec, &d->spec_text, err));
    if (d->spec->train.device != BT_SPEC_DEVICE_CPU)
        BT_TRY(err, bt_probe_gpus(&d->gpus, err));
    uint64_t random[2];
    if (getrandom(random, sizeof random, 0) != sizeof random)
        return BT_FAIL(err, BT_FAILED, "cannot get random numbers: %m");
    d->token = bt_path_format("%016" PRIx64 "%016" PRIx64, random[0], random[1]);
    if (!getcwd(d->working_folder.text, sizeof d->working_folder.text))
        return BT_FAIL(err, BT_BAD_INPUT, "cannot find the working folder: %m");

    Bt__Submission *message = &d->message;
    message->token = d->token.text;
    message->spec = d->spec_text;
    message->allow_change = call->allow_change;
    message->working_folder = d->working_folder.text;
    message->gpus = d->gpus.list.items;
    message->n_gpus = d->gpus.list.count;
    message->environment = environ;
    while (environ[message->n_environment])
        message->n_environment++;
    return BT_OK;
}

static bt_status print_plan(const draft *d, const Bt__Job *job, const bt_launcher *launcher,
                            const bt_strings *command, bool as_json, bt_error *err)
{
    if (as_json) {
        json_t *words = json_array();
        BT_EACH(word, command->list)
            json_array_append_new(words, json_string(*word));
        return bt_print_json(
            json_pack("{ss ss ss sI sI sI so ss}", "name", d->spec->name, "output", d->spec->output,
                      "launcher", launcher->name, "ranks", (json_int_t)d->spec->resources.ranks,
                      "cores", (json_int_t)job->cores, "gpu_count", (json_int_t)job->gpu_count,
                      "command", words, "spec", d->spec_text),
            err);
    }
    printf("# launcher: %s\n# cores: %" PRId64 "\n# GPUs: %" PRId64 "\n# command:", launcher->name,
           job->cores, job->gpu_count);
    BT_EACH(word, command->list)
        printf(" %s", bt_printable(*word).text);
    printf("\n%s", d->spec_text);
    return BT_OK;
}

static bt_status rehearse(const draft *d, const bt_invocation *call, bt_error *err)
{
    const bt_launcher *launcher = bt_launcher_named(d->spec->resources.launcher);
    Bt__Job job = BT__JOB__INIT;
    BT_TRY(err, launcher->admit(&job, d->spec, &d->message, err));
    bt_strings command = {0};
    bt_ranks_command(&command, d->spec->resources.ranks, "SPEC");
    bt_status status = print_plan(d, &job, launcher, &command, call->json, err);
    bt_strings_clear(&command);
    return status;
}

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

static bt_status send_spec(draft *d, const char *path, bt_invocation *call, bt_error *err)
{
    BT_TRY(err, bt_spec_load(path, call->overrides.items, call->overrides.count, &d->spec, err));
    BT_TRY(err, check_against_run(d->spec, call->allow_change, err));
    BT_TRY(err, compose(d, call, err));
    if (call->dry_run)
        return rehearse(d, call, err);

    bt_following following = {stderr, d->job ? bt_log_end(d->job) : 0, .shows_progress = true};
    BT_TRY(err, bt_client_call_for_job(&BT_REQUEST(SUBMIT, .submit = &d->message), &d->job, err));
    if (!call->json) {
        printf("%" PRId64 "\n", d->job->id);
        fflush(stdout);
    }
    if (!call->wait)
        return call->json ? bt_print_json(bt_job_to_json(d->job), err) : BT_OK;
    if (isatty(STDERR_FILENO))
        bt_log(BT_LOG_INFO, "Ctrl-C leaves the job running; `bt cancel %" PRId64 "` stops it",
               d->job->id);
    BT_TRY(err, bt_follow(&d->job, following, err));
    return bt_conclude(d->job, true, call, err);
}

static bt_status submit_file(draft *d, bt_invocation *call, bt_error *err)
{
    return send_spec(d, call->operand, call, err);
}

/* The folder may have been moved since its spec was stored, so it is named as the output. */
static bt_status resume_folder(draft *d, bt_invocation *call, bt_error *err)
{
    bt_path path = bt_path_format("%s/spec.yaml", call->operand), folder;
    if (!bt_file_exists(path.text) || !realpath(call->operand, folder.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "'%s' is neither a job's id nor a run folder, which holds a spec.yaml",
                       call->operand);
    bt_path output = bt_path_format("output=%s", folder.text);
    if (!BT_PUSH(call->overrides, output.text))
        return BT_OUT_OF_MEMORY(err);
    return send_spec(d, path.text, call, err);
}

static bt_status resume(draft *d, bt_invocation *call, bt_error *err)
{
    int64_t id;
    if (bt_parse_job_id(call->operand, &id, &(bt_error){0}) != BT_OK)
        return resume_folder(d, call, err);
    d->message.resumes = id;
    BT_TRY(err, bt_client_fetch_job(id, &d->job, err));
    return send_spec(d, bt_job_spec_path(d->job).text, call, err);
}

static bt_status with_draft(bt_status (*act)(draft *, bt_invocation *, bt_error *),
                            bt_invocation *call, bt_error *err)
{
    draft d = {.message = BT__SUBMISSION__INIT};
    bt_status status = act(&d, call, err);
    bt_spec_destroy(d.spec);
    free(d.spec_text);
    bt_strings_clear(&d.gpus);
    bt_message_free(d.job);
    return status;
}

bt_status bt_command_submit(bt_invocation *call, bt_error *err)
{
    return with_draft(submit_file, call, err);
}

bt_status bt_command_resume(bt_invocation *call, bt_error *err)
{
    return with_draft(resume, call, err);
}
