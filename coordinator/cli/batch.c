/* bt batch: the last line of a user's own batch script. It writes the allocation into the spec, so
 * that from then on the job is like one that bt-submit made, and can submit itself again. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/command.h"
#include "coordinator/cli/secrets.h"
#include "coordinator/cli/submission.h"
#include "coordinator/launchers/ranks.h"
#include "coordinator/launchers/slurm/commands.h"
#include "coordinator/launchers/slurm/request.h"
#include "coordinator/supervisor/supervisor.h"

static void adopt(bt_strings *overrides, const char *key, const char *value, const char *unit)
{
    if (value && *value && strcmp(value, "(null)") != 0)
        bt_strings_add(overrides, "resources.%s=%s%s", key, value, unit);
}

/* Slurm gives the request as in gres:gpu:h100:8, or as in gres:gpu:8 for any type. Later releases
 * write gres/gpu:h100=8. */
static void adopt_gpu_type(bt_strings *overrides, bt_slurm_id id)
{
    static const char *const fields[] = {"tres-per-node", "tres-per-job", "tres-per-task"};
    for (size_t i = 0; i < BT_COUNT(fields) && getenv("SLURM_GPUS_ON_NODE"); i++) {
        bt_path request = bt_slurm_ask(id, fields[i]);
        const char *gpu = strstr(request.text, "gpu:"), *type = gpu ? gpu + strlen("gpu:") : "";
        int length = (int)strcspn(type, ":,=");
        if (length > (int)strspn(type, "0123456789") || type[length] == ':' || type[length] == '=')
            bt_strings_add(overrides, "resources.gpu_type='%.*s'", length, type);
        if (gpu)
            return;
    }
}

static void adopt_allocation(bt_strings *overrides, bt_slurm_id id)
{
    static const char *const variables[][3] = {
        {"nodes", "SLURM_JOB_NUM_NODES", ""},        {"ranks", "SLURM_NTASKS", ""},
        {"gpus_per_node", "SLURM_GPUS_ON_NODE", ""}, {"cpus_per_rank", "SLURM_CPUS_PER_TASK", ""},
        {"memory", "SLURM_MEM_PER_NODE", "M"},       {"partition", "SLURM_JOB_PARTITION", ""},
        {"account", "SLURM_JOB_ACCOUNT", ""},        {"qos", "SLURM_JOB_QOS", ""},
    };
    bt_strings_add(overrides, "resources.launcher=slurm");
    bt_strings_add(overrides, "resources.ranks=null");
    bt_strings_add(overrides, "resources.memory=null");
    for (size_t i = 0; i < BT_COUNT(variables); i++)
        adopt(overrides, variables[i][0], getenv(variables[i][1]), variables[i][2]);
    adopt_gpu_type(overrides, id);
    bt_path features = bt_slurm_ask(id, "Feature");
    if (*features.text && strcmp(features.text, "(null)") != 0)
        bt_strings_add(overrides, "resources.constraint='%s'", features.text);
    double limit = bt_slurm_seconds(bt_slurm_ask(id, "TimeLimit").text);
    if (limit > 0)
        bt_strings_add(overrides, "resources.time=%.0fs", limit);
}

static void write_item(FILE *list, const char *option, const char *value)
{
    fputs(ftell(list) > 0 ? ", '" : "'", list);
    bt_path item = bt_path_format("%s%s", option, value);
    for (const char *c = item.text; *c; c++)
        fprintf(list, *c == '\'' ? "''" : "%c", *c);
    fputc('\'', list);
}

/* Options that have no key of their own join the spec's sbatch_args. sbatch takes one way of asking
 * for memory, so the spec's own prevails. */
static bt_status adopt_options(bt_strings *words, const char *spec_path, bt_error *err)
{
    static const char *const options[][2] = {{"--mem-per-cpu=", "SLURM_MEM_PER_CPU"},
                                             {"--mem-per-gpu=", "SLURM_MEM_PER_GPU"},
                                             {"--cpus-per-gpu=", "SLURM_CPUS_PER_GPU"},
                                             {"--gpu-bind=", "SLURM_GPU_BIND"}};
    if (words->incomplete)
        return BT_OUT_OF_MEMORY(err);
    bt_spec *spec;
    BT_TRY(err, bt_spec_load(spec_path, (const char *const *)words->list.items, words->list.count,
                             &spec, err));
    bool sets_memory =
        bt_slurm_user_gives(spec, "--mem=") || bt_slurm_user_gives(spec, "--mem-per-");
    char *items = NULL;
    size_t size;
    FILE *list = open_memstream(&items, &size);
    for (size_t i = 0; list && i < spec->resources.sbatch_args.count; i++)
        write_item(list, spec->resources.sbatch_args.items[i], "");
    for (size_t i = 0; list && i < BT_COUNT(options); i++)
        if (getenv(options[i][1]) && !(sets_memory && strstr(options[i][0], "--mem")))
            write_item(list, options[i][0], getenv(options[i][1]));
    bt_spec_destroy(spec);
    if (!list || fclose(list) != 0)
        words->incomplete = true;
    else if (size > 0)
        bt_strings_add(words, "resources.sbatch_args=[%s]", items);
    free(items);
    return words->incomplete ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

static bt_status load(bt_submission *submission, const bt_invocation *call, bt_slurm_id id,
                      bt_error *err)
{
    bt_strings words = {0};
    adopt_allocation(&words, id);
    BT_EACH(assignment, call->overrides)
        bt_strings_add(&words, "%s", *assignment);
    bt_status status = adopt_options(&words, call->operand, err);
    const bt_words overrides = {(const char **)words.list.items, .count = words.list.count};
    if (status == BT_OK)
        status = bt_submission_load(submission, call->operand, &overrides, call->allow_change, err);
    bt_strings_clear(&words);
    return status;
}

/* The job's log is a link to the file that the script gave Slurm as its output. */
static bt_status create_folder(const bt_submission *submission, const char *folder, bt_slurm_id id,
                               bt_error *err)
{
    BT_TRY(err, bt_job_folder_prepare(folder, &submission->message, err));
    bt_secrets_save(submission->spec);
    bt_path output;
    if (realpath("/proc/self/fd/2", output.text) &&
        symlink(output.text, bt_job_log_path(folder).text) != 0)
        bt_log(BT_LOG_WARNING, "`bt logs` will not find %s: %m", output.text);
    bt_slurm_id_claim(folder, id, (bt_slurm_id){""});
    return bt_job_folder_register(folder, &submission->message, 0, "", err);
}

static bt_status register_job(Bt__Submission message, char *public_spec, bt_error *err)
{
    Bt__Empty empty = BT__EMPTY__INIT;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_try_call(&BT_REQUEST(DESCRIBE, .describe = &empty), &reply, err));
    if (reply->uid != geteuid()) { /* the environment and the full spec may hold secrets */
        message.n_environment = 0;
        message.spec = public_spec;
    }
    bt_message_free(reply);
    BT_TRY(err, bt_client_try_call(&BT_REQUEST(SUBMIT, .submit = &message), &reply, err));
    int64_t id = reply->n_jobs == 1 ? reply->jobs[0]->id : 0;
    bt_status status =
        bt_job_folder_register(message.folder, &message, id, reply->network_address, err);
    bt_message_free(reply);
    BT_TRY(err, status);
    bt_log(BT_LOG_INFO, "`bt jobs` lists this as job %" PRId64, id);
    return BT_OK;
}

/* After a requeue the job's folder exists, and its stored spec is used even if the user's file has
 * changed. */
static bt_status prepare(bt_submission *submission, const bt_invocation *call, bt_path *folder,
                         bt_error *err)
{
    bt_slurm_id id = bt_slurm_own_id();
    if (!*id.text)
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "`bt batch` belongs in a script for sbatch; here, use bt-submit or `bt train`");
    BT_TRY(err, load(submission, call, id, err));
    *folder =
        bt_path_format("%s/jobs/slurm-%s", submission->spec->output, bt_slurm_id_number(id).text);
    if (!bt_file_exists(bt_job_info_path(folder->text).text))
        BT_TRY(err, create_folder(submission, folder->text, id, err));
    bt_job_info *job_info =
        bt_record_read(bt_job_info_path(folder->text).text, &bt__charter__descriptor);
    if (job_info && !job_info->job) {
        Bt__Submission message = submission->message;
        message.folder = folder->text;
        message.token = job_info->token;
        if (register_job(message, submission->spec_text, err) != BT_OK)
            bt_log(BT_LOG_INFO, "training without a coordinator: %s", err->message);
    }
    bt_message_free(job_info);
    return BT_OK;
}

bt_status bt_command_batch(bt_invocation *call, bt_error *err)
{
    bt_ranks_hold_signals();
    bt_submission submission = {0};
    bt_path folder;
    bt_status status = prepare(&submission, call, &folder, err);
    bt_submission_release(&submission);
    if (status == BT_OK)
        call->exit_status = bt_supervise(folder.text, true);
    return status;
}
