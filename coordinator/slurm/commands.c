#include "coordinator/slurm/commands.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "coordinator/slurm/script.h"

static bt_path folder_of_sbatch(void)
{
    const char *path = getenv("PATH");
    bt_path folders = bt_path_format("%.*s", BT_PATH_MAX - 1, path ? path : "");
    for (char *rest, *folder = strtok_r(folders.text, ":", &rest); folder;
         folder = strtok_r(NULL, ":", &rest))
        if (access(bt_path_format("%s/sbatch", folder).text, X_OK) == 0)
            return bt_path_format("%s", folder);
    return (bt_path){""};
}

bool bt_slurm_is_set_up(void)
{
    static const char *const usual[] = {"/etc/slurm", "/etc/slurm-llnl", "/run/slurm/conf"};
    bt_path programs = folder_of_sbatch();
    bool configured = getenv("SLURM_CONF") || getenv("SLURM_CONF_SERVER") ||
                      bt_file_exists(bt_path_format("%s/../etc/slurm.conf", programs.text).text);
    for (size_t i = 0; i < BT_COUNT(usual); i++)
        configured |= bt_file_exists(bt_path_format("%s/slurm.conf", usual[i]).text);
    return *programs.text && configured;
}

/* To Slurm's programs, the plain id of an array's last task means the whole array. */
bt_slurm_id bt_slurm_own_id(void)
{
    const char *array = getenv("SLURM_ARRAY_JOB_ID"), *task = getenv("SLURM_ARRAY_TASK_ID");
    return bt_slurm_id_of(array && task ? bt_path_format("%s_%s", array, task).text
                                        : getenv("SLURM_JOB_ID"));
}

static bt_path ask_squeue(bt_slurm_id id, const char *format)
{
    bt_path answer;
    if (bt_process_read(BT_WORDS("squeue", "--noheader", "--states=all", "--jobs", id.text, format),
                        NULL, answer.text, sizeof answer.text, &(bt_error){0}) != BT_OK)
        return (bt_path){""};
    answer.text[strcspn(answer.text, " \n")] = '\0';
    return answer;
}

bt_path bt_slurm_ask(bt_slurm_id id, const char *field)
{
    return ask_squeue(id, bt_path_format("--Format=%s:", field).text);
}

bt_path bt_slurm_excluded(bt_slurm_id id)
{
    return ask_squeue(id, "--format=%x");
}

double bt_slurm_seconds(const char *time)
{
    double seconds = 0;
    for (char *end;; time = end + 1) {
        seconds += (double)strtol(time, &end, 10);
        if (*end != '-' && *end != ':')
            return seconds;
        seconds *= *end == '-' ? 24 : 60;
    }
}

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* SBATCH_ variables prevail over a script's directives, and the SLURM_ ones of a job that we run
 * in would pass for the new job's. Sites use a few of the former as defaults. */
static bool is_passed_on(const char *variable, const bt_spec_resources *resources)
{
    const struct {
        const char *start;
        bool is_passed_on;
    } rules[] = {
        {"SBATCH_ACCOUNT=", !resources->account},
        {"SBATCH_PARTITION=", !resources->partition},
        {"SBATCH_QOS=", !resources->qos},
        {"SBATCH_CONSTRAINT=", !resources->constraint},
        {"SBATCH_RESERVATION=", true},
        {"SBATCH_", false},
        {"SLURM_CONF", true},
        {"SLURM", false},
        {BT_PREDECESSOR_VARIABLE "=", false},
    };
    for (size_t i = 0; i < BT_COUNT(rules); i++)
        if (starts_with(variable, rules[i].start))
            return rules[i].is_passed_on;
    return true;
}

/* sbatch expands %j and the like in a log's path, unless the path has a backslash. */
static void add_log_option(bt_strings *command, const char *folder)
{
    bt_path log = bt_job_log_path(folder);
    char special = strchr(log.text, '\\') ? '\\' : '%', escaped[2 * BT_PATH_MAX], *out = escaped;
    for (const char *c = log.text; *c; *out++ = *c++)
        if (*c == special)
            *out++ = special;
    *out = '\0';
    bt_strings_add(command, "--output=%s", escaped);
}

static void compose(const bt_sbatch *request, const char *script_path, bt_strings *command,
                    bt_strings *environment)
{
    const bt_spec_resources *resources = &request->spec->resources;
    bt_strings_append(command,
                      BT_WORDS("sbatch", request->is_trial ? "--test-only" : "--parsable"));
    add_log_option(command, request->folder);
    for (size_t i = 0; i < resources->sbatch_args.count; i++)
        bt_strings_add(command, "%s", resources->sbatch_args.items[i]);
    if (request->excluded && *request->excluded)
        bt_strings_add(command, "--exclude=%s", request->excluded);
    if (*request->predecessor.text) {
        bt_strings_add(command, "--dependency=afterany:%s", request->predecessor.text);
        bt_strings_add(environment, BT_PREDECESSOR_VARIABLE "=%s", request->predecessor.text);
    }
    bt_strings_add(command, "%s", script_path);
    for (char **variable = environ; *variable; variable++)
        if (is_passed_on(*variable, resources))
            bt_strings_add(environment, "%s", *variable);
}

static bt_status classify(bt_error *err)
{
    static const char *const passing[] = {"Unable to contact", "timed out", "temporarily",
                                          "Zero Bytes", "MaxSubmit"};
    for (size_t i = 0; i < BT_COUNT(passing); i++)
        if (strstr(err->message, passing[i]))
            return BT_FAILED;
    return BT_FAIL(err, BT_BAD_INPUT, "%s; change the spec's resources", err->message);
}

static bt_status run_sbatch(const bt_sbatch *request, const char *script_path, bt_slurm_id *id,
                            bt_error *err)
{
    bt_strings command = {0}, environment = {0};
    compose(request, script_path, &command, &environment);
    bt_path answer = {""};
    bt_status status = command.incomplete
                           ? BT_OUT_OF_MEMORY(err)
                           : bt_process_read((const char *const *)command.list.items, &environment,
                                             answer.text, sizeof answer.text, err);
    bt_strings_clear(&command);
    bt_strings_clear(&environment);
    /* A site's wrapper may print lines of its own first. */
    const char *last_break = strrchr(answer.text, '\n');
    *id = bt_slurm_id_of(last_break ? last_break + 1 : answer.text);
    return status == BT_FAILED ? classify(err) : status;
}

bt_status bt_slurm_submit(const bt_sbatch *request, bt_error *err)
{
    bt_path path = bt_path_format("%s/batch.sh", request->folder);
    char *script;
    bt_status status = bt_slurm_script(request->spec, request->folder, &script, err);
    if (status == BT_OK)
        status = bt_file_replace(path.text, script, strlen(script), err);
    free(script);
    BT_TRY(err, status);
    bt_slurm_id id;
    BT_TRY(err, run_sbatch(request, path.text, &id, err));
    if (request->is_trial)
        return BT_OK;
    if (!*id.text)
        return BT_FAIL(err, BT_BAD_INPUT, "sbatch gave no job id; see resources.sbatch_args");
    if (!bt_slurm_id_claim(request->folder, id, request->predecessor))
        return bt_process_read(BT_WORDS("scancel", id.text), NULL, path.text, sizeof path.text,
                               err);
    return BT_OK;
}

bt_status bt_slurm_enter_job(const char *folder, bt_spec **spec, bt_error *err)
{
    Bt__Charter *charter = bt_record_read(bt_charter_path(folder).text, &bt__charter__descriptor);
    bool entered = (charter && chdir(charter->working_folder) == 0) || chdir(folder) == 0;
    bt_message_free(charter);
    if (!entered)
        return BT_FAIL(err, BT_FAILED, "cannot enter %s: %m", folder);
    return bt_spec_load_stored(bt_job_spec_path(folder).text, spec, err);
}

static bt_status submit_as_chartered(const char *folder, bt_error *err)
{
    bt_spec *spec;
    BT_TRY(err, bt_slurm_enter_job(folder, &spec, err));
    bt_status status = bt_slurm_submit(&(bt_sbatch){.folder = folder, .spec = spec}, err);
    bt_spec_destroy(spec);
    return status;
}

bt_status bt_slurm_submit_folder(const char *folder, bt_error *err)
{
    bt_status status = submit_as_chartered(folder, err);
    if (status == BT_OK)
        return BT_OK;
    Bt__Standing *before = bt_standing_read(folder);
    Bt__Standing standing = before ? *before : (Bt__Standing)BT__STANDING__INIT;
    standing.state = status == BT_FAILED ? BT__STATE__QUEUED : BT__STATE__FAILED;
    standing.exit_status = bt_exit_status(status);
    standing.reason = err->message;
    bt_standing_write(folder, &standing, &(bt_error){0});
    bt_message_free(before);
    return status;
}
