#include "coordinator/cli/chain.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/private.h"
#include "coordinator/cli/plan.h"
#include "coordinator/cli/preflight.h"
#include "coordinator/cli/secrets.h"
#include "spec/keys.h"

/* Unsets whatever a config.yaml says of training, which might not suit the placeholder's model. */
static void unset_training_keys(json_t *spec)
{
    for (size_t i = 0; i < bt_spec_key_count; i++) {
        const char *name = bt_spec_keys[i].name, *dot = strchr(name, '.');
        bt_path section = bt_path_format("%.*s", dot ? (int)(dot - name) : 0, name);
        if (!dot || strcmp(section.text, "resources") == 0)
            continue;
        if (!json_object_get(spec, section.text))
            json_object_set_new(spec, section.text, json_object());
        if (!json_object_get(json_object_get(spec, section.text), dot + 1))
            json_object_set_new(json_object_get(spec, section.text), dot + 1, json_null());
    }
}

/* The site's default resources apply, but for those that would ask for more than one process. */
static bt_status load_placeholder(bt_submission *submission, const char *name, const char *output,
                                  int64_t steps, bool may_use_gpu, const bt_words *overrides,
                                  bt_error *err)
{
    json_t *resources =
        json_pack("{si si sn si}", "nodes", 1, "ranks", 1, "min_nodes", "gpus_per_node", 0);
    if (!may_use_gpu)
        json_object_set_new(resources, "gpu_type", json_null());
    json_t *spec =
        json_pack("{ss ss s{ss} s{ss ss} s{sI ss} so s{si}}", "name", name, "output", output,
                  "model", "preset", "gpt2-tiny", "data", "train", "/dev/null", "tokenizer",
                  "bytes", "train", "steps", (json_int_t)steps, "device",
                  may_use_gpu ? "auto" : "cpu", "resources", resources, "recovery", "retries", 0);
    unset_training_keys(spec);
    int file = bt_capture_open();
    bt_status status =
        file >= 0 && spec && json_dumpfd(spec, file, 0) == 0
            ? bt_spec_load_without_data(bt_path_format("/proc/self/fd/%d", file).text,
                                        overrides->items, overrides->count, &submission->spec, err)
            : BT_FAIL(err, BT_FAILED,
                      "cannot describe the job: its name is not UTF-8, or memory ran out");
    json_decref(spec);
    if (file >= 0)
        close(file);
    return status;
}

static bt_status copy_spec(bt_submission *submission, const char *path, const bt_words *overrides,
                           bt_error *err)
{
    bt_path given = bt_path_format("%s", path), folder;
    if (!realpath(dirname(given.text), folder.text))
        return BT_FAIL_ERRNO(err, "cannot find the folder of %s: %m", path);
    const char *slash = strrchr(path, '/');
    bt_path absolute = bt_path_format("%s/%s", folder.text, slash ? slash + 1 : path);
    bt_mapping file;
    BT_TRY(err, bt_file_map(path, &file, err));
    const Bt__DeferredSpec deferred = {PROTOBUF_C_MESSAGE_INIT(&bt__deferred_spec__descriptor),
                                       absolute.text,
                                       {file.size, (uint8_t *)file.bytes},
                                       overrides->count,
                                       (char **)overrides->items};
    submission->message.deferred = submission->deferred = bt_message_copy(&deferred.base);
    bt_file_unmap(&file);
    return submission->deferred ? BT_OK : BT_OUT_OF_MEMORY(err);
}

bt_status bt_chain_defer(bt_submission *submission, const char *path, const bt_words *overrides,
                         bool allow_change, bt_error *err)
{
    bt_spec *outline;
    BT_TRY(err, bt_spec_load_outline(path, overrides->items, overrides->count, &outline, err));

    bt_status status =
        load_placeholder(submission, outline->name, outline->output,
                         BT_MAX(outline->train.steps, 1), false, &(bt_words){0}, err);
    bt_spec_destroy(outline);
    BT_TRY(err, status);
    BT_TRY(err, bt_submission_build(submission, allow_change, err));
    return copy_spec(submission, path, overrides, err);
}

/* The tool parses its flags in order, so with --help last it refuses a wrong one and does nothing.
 */
static bt_status check_flags(char **words, bt_error *err)
{
    bt_strings command = {0};
    bt_strings_add(&command, "%s", bt_installed_path("bin/bt-worker").text);
    for (; *words && strcmp(*words, "--") != 0; words++)
        bt_strings_add(&command, "%s", *words);
    /* Twice, since a last flag that lacks its value would take the first. */
    bt_strings_append(&command, BT_WORDS("--help", "--help"));
    char ignored[1];
    bt_status status = command.incomplete ? BT_OUT_OF_MEMORY(err)
                                          : bt_process_read((const char *const *)command.list.items,
                                                            NULL, ignored, sizeof ignored, err);
    bt_strings_clear(&command);
    return status;
}

bt_status bt_chain_tool(bt_submission *submission, char **words, const bt_words *overrides,
                        bt_error *err)
{
    bool is_eval = strcmp(words[0], "eval") == 0, is_data = strcmp(words[0], "data") == 0;
    if (!is_eval && !is_data && strcmp(words[0], "export") != 0)
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "'%s' cannot be queued; after -- give data, eval or export, with its arguments",
            words[0]);
    BT_EACH(assignment, *overrides)
        if (strncmp(*assignment, "name=", strlen("name=")) != 0 &&
            strncmp(*assignment, "resources.", strlen("resources.")) != 0)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "--set %.*s: before -- it sets only name and resources.*; give the "
                           "tool's own flags after its name",
                           (int)strcspn(*assignment, "="), *assignment);
    BT_TRY(err, check_flags(words, err));
    BT_TRY(err, load_placeholder(submission, is_data ? words[1] : words[0], "/dev/null/none", 1,
                                 is_eval, overrides, err));
    if (submission->spec->resources.ranks > 1)
        return BT_FAIL(err, BT_BAD_INPUT, "a tool runs as one process; leave out resources.ranks");
    BT_TRY(err, bt_secrets_restore(submission->spec, "the job", err));
    BT_TRY(err, bt_submission_build(submission, false, err));
    submission->message.command = words;
    while (words[submission->message.n_command])
        submission->message.n_command++;
    return BT_OK;
}

static bt_status resolve(const char *folder, const bt_job_info *info, bt_submission *submission,
                         bt_error *err)
{
    const Bt__DeferredSpec *deferred = submission->deferred;
    if (!info || !deferred)
        return BT_FAIL(err, BT_FAILED, "cannot read the job's files in %s: %m", folder);
    if (chdir(info->working_folder) != 0)
        return BT_FAIL_ERRNO(err, "cannot enter %s, where the job was submitted: %m",
                             info->working_folder);
    bt_path copy = bt_path_format("%s/submitted.yaml", folder);
    BT_TRY(err,
           bt_private_file_replace(copy.text, deferred->text.data, deferred->text.len, false, err));
    BT_TRY(err,
           bt_spec_load_copy(copy.text, deferred->path, (const char *const *)deferred->overrides,
                             deferred->n_overrides, &submission->spec, err));
    BT_TRY(err, bt_submission_check_run(submission, deferred->path, info->allow_change, err));
    BT_TRY(err, bt_preflight(submission, 1, err));
    BT_TRY(err, bt_plan_check(submission, err));
    bt_secrets_save(submission->spec);
    Bt__Submission resolved = submission->message;
    resolved.n_environment = 0;
    return bt_record_write(bt_job_resolved_path(folder).text, &resolved.base, BT_RECORD_DURABLE,
                           err);
}

bt_status bt_chain_resolve(const char *folder, bt_error *err)
{
    bt_job_info *info = bt_record_read(bt_job_info_path(folder).text, &bt__charter__descriptor);
    bt_submission submission = {.deferred = bt_record_read(bt_job_deferred_path(folder).text,
                                                           &bt__deferred_spec__descriptor)};
    bt_status status = resolve(folder, info, &submission, err);
    bt_submission_release(&submission);
    bt_message_free(info);
    if (status == BT_OK)
        return BT_OK;
    bt_job_status failed = BT__STANDING__INIT;
    failed.state = BT__STATE__FAILED;
    failed.exit_status = bt_exit_status(status);
    failed.reason = err->message;
    bt_job_status_write(folder, &failed, &(bt_error){0});
    return status;
}
