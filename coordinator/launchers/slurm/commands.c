#include "coordinator/launchers/slurm/commands.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "coordinator/launchers/slurm/request.h"
#include "coordinator/launchers/slurm/script.h"

enum { PLAN_BYTES_MAX = 16 << 10, TOOL_CORES = 4 };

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
    bt_slurm_id id = bt_slurm_id_of(array && task ? bt_path_format("%s_%s", array, task).text
                                                  : getenv("SLURM_JOB_ID"));
    const char *cluster = getenv("SLURM_CLUSTER_NAME");
    if (*id.text && cluster && (getenv("SLURM_CLUSTERS") || getenv("SBATCH_CLUSTERS")))
        return bt_slurm_id_of(bt_path_format("%s;%s", id.text, cluster).text);
    return id;
}

static bt_path ask_squeue(bt_slurm_id id, const char *format)
{
    bt_path answer;
    if (bt_slurm_run(id,
                     BT_WORDS("squeue", "--noheader", "--states=all", "--jobs",
                              bt_slurm_id_number(id).text, format),
                     answer.text, sizeof answer.text, &(bt_error){0}) != BT_OK)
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

/* SBATCH_ variables override a script's directives, and the SLURM_ variables of an enclosing job
 * would be taken for the new job's. So only those that sites use as defaults are passed on. */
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
        {"SBATCH_CLUSTERS=", true},
        {"SBATCH_", false},
        {"SLURM_CONF", true},
        {"SLURM_CLUSTERS=", true},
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
                      BT_WORDS("sbatch", request->is_test_only ? "--test-only" : "--parsable"));
    add_log_option(command, request->folder);
    for (size_t i = 0; i < resources->sbatch_args.count; i++)
        bt_strings_add(command, "%s", resources->sbatch_args.items[i]);
    if (request->excluded && *request->excluded)
        bt_strings_add(command, "--exclude=%s", request->excluded);
    /* Job ids and node names are valid on one cluster only. */
    bt_slurm_id current = bt_slurm_id_read(request->folder);
    if (*bt_slurm_id_cluster(current.text))
        bt_strings_add(command, "--clusters=%s", bt_slurm_id_cluster(current.text));
    if (*request->predecessor.text) {
        bt_strings_add(command, "--dependency=afterany:%s",
                       bt_slurm_id_number(request->predecessor).text);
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

static bt_status submit_script(const bt_sbatch *request, const bt_spec *asked, bt_slurm_id *id,
                               bt_error *err)
{
    bt_path path = bt_path_format("%s/batch.sh", request->folder);
    char *script;
    bt_status status = bt_slurm_script(asked, request->folder, &script, err);
    if (status == BT_OK)
        status = bt_file_replace(path.text, script, strlen(script), err);
    free(script);
    BT_TRY(err, status);
    return run_sbatch(request, path.text, id, err);
}

/* NULL if the planner cannot tell, as for a GPU that it does not know. */
static json_t *make_plan(const char *folder)
{
    char output[PLAN_BYTES_MAX];
    if (bt_process_read(BT_WORDS(bt_installed_path("bin/bt-worker").text, "plan",
                                 bt_job_spec_path(folder).text, "--json"),
                        NULL, output, sizeof output, &(bt_error){0}) != BT_OK)
        return NULL;
    return json_loads(output, 0, NULL);
}

/* sbatch accepts more cores than any node has, and the job then waits for ever. With --test-only it
 * refuses them, but also refuses any job while nodes are down, so it is asked with and without the
 * cores. */
static bool has_too_many_cores(const bt_sbatch *request, const bt_spec *derived)
{
    bt_sbatch test_only = *request;
    test_only.is_test_only = true;
    bt_spec modest = *derived;
    modest.resources.cpus_per_rank = BT_SPEC_AUTO;
    modest.resources.memory = request->spec->resources.memory;
    bt_spec eager = modest;
    eager.resources.cpus_per_rank = derived->resources.cpus_per_rank;
    return eager.resources.cpus_per_rank > 1 &&
           submit_script(&test_only, &eager, &(bt_slurm_id){""}, &(bt_error){0}) == BT_BAD_INPUT &&
           submit_script(&test_only, &modest, &(bt_slurm_id){""}, &(bt_error){0}) == BT_OK;
}

/* The cores and memory that we derived are only a preference: a site may have smaller nodes, or
 * forbid the options. If Slurm refuses the job, it is submitted again without the cores, without
 * the memory, and without both. */
static bt_status submit_derived(const bt_sbatch *request, bt_slurm_id *id, bt_error *err)
{
    const bt_spec_resources *given = &request->spec->resources;
    bool needs_plan = !given->memory || given->cpus_per_rank == BT_SPEC_AUTO;
    /* A tool job's spec has a placeholder for a model, which says nothing of what it needs. */
    bool is_tool = bt_job_folder_has_tool(request->folder);
    json_t *plan =
        needs_plan && !is_tool && !request->is_test_only ? make_plan(request->folder) : NULL;
    bt_slurm_request derived;
    bt_slurm_request_make(&derived, request->spec, plan);
    json_decref(plan);
    if (is_tool && given->cpus_per_rank == BT_SPEC_AUTO &&
        derived.spec.resources.cpus_per_rank == 1)
        derived.spec.resources.cpus_per_rank = TOOL_CORES;

    enum { CORES = 1, MEMORY = 2 };
    const bt_spec_resources *derived_resources = &derived.spec.resources;
    int ours = (derived_resources->cpus_per_rank != given->cpus_per_rank ? CORES : 0) |
               (derived_resources->memory != given->memory ? MEMORY : 0);
    bool must_drop_cores = (ours & CORES) && has_too_many_cores(request, &derived.spec);
    bt_status status = BT_BAD_INPUT;
    for (int dropped = 0; dropped <= ours && status == BT_BAD_INPUT; dropped++) {
        if ((dropped & ~ours) || (must_drop_cores && !(dropped & CORES)))
            continue;
        bt_spec asked = derived.spec;
        asked.resources.cpus_per_rank =
            (dropped & CORES ? given : derived_resources)->cpus_per_rank;
        asked.resources.memory = (dropped & MEMORY ? given : derived_resources)->memory;
        status = submit_script(request, &asked, id, err);
        if (status != BT_OK || request->is_test_only)
            continue;
        if (dropped & CORES)
            bt_log(BT_LOG_WARNING,
                   "Slurm refused %d cores a rank, so the job has the site's default; set "
                   "resources.cpus_per_rank",
                   (int)derived_resources->cpus_per_rank);
        if (dropped & MEMORY)
            bt_log(BT_LOG_WARNING,
                   "Slurm refused %s of memory a node, so the job has the site's default; set "
                   "resources.memory",
                   derived_resources->memory);
    }
    return status;
}

bt_status bt_slurm_submit(const bt_sbatch *request, bt_error *err)
{
    bt_slurm_id id = {""};
    BT_TRY(err, submit_derived(request, &id, err));
    if (request->is_test_only)
        return BT_OK;
    if (!*id.text)
        return BT_FAIL(err, BT_BAD_INPUT, "sbatch gave no job id; see resources.sbatch_args");
    bt_path ignored;
    if (!bt_slurm_id_claim(request->folder, id, request->predecessor))
        return bt_slurm_run(id, BT_WORDS("scancel", bt_slurm_id_number(id).text), ignored.text,
                            sizeof ignored.text, err);
    /* A job that started at once has claimed the folder itself, perhaps without its cluster. */
    if (*bt_slurm_id_cluster(id.text))
        bt_slurm_id_claim(request->folder, id, id);
    return BT_OK;
}

bt_status bt_slurm_enter_job(const char *folder, bt_spec **spec, bt_error *err)
{
    bt_job_info *job_info = bt_record_read(bt_job_info_path(folder).text, &bt__charter__descriptor);
    bool entered = (job_info && chdir(job_info->working_folder) == 0) || chdir(folder) == 0;
    bt_message_free(job_info);
    if (!entered)
        return BT_FAIL(err, BT_FAILED, "cannot enter %s: %m", folder);
    return bt_spec_load_stored(bt_job_spec_path(folder).text, spec, err);
}

static bt_status submit_from_folder(const char *folder, bt_error *err)
{
    bt_spec *spec;
    BT_TRY(err, bt_slurm_enter_job(folder, &spec, err));
    bt_status status = bt_slurm_submit(&(bt_sbatch){.folder = folder, .spec = spec}, err);
    bt_spec_destroy(spec);
    return status;
}

bt_status bt_slurm_submit_folder(const char *folder, bt_error *err)
{
    bt_status status = submit_from_folder(folder, err);
    if (status == BT_OK)
        return BT_OK;
    bt_job_status *before = bt_job_status_read(folder);
    bt_job_status job_status = before ? *before : (bt_job_status)BT__STANDING__INIT;
    job_status.state = status == BT_FAILED ? BT__STATE__QUEUED : BT__STATE__FAILED;
    job_status.exit_status = bt_exit_status(status);
    job_status.reason = err->message;
    bt_job_status_write(folder, &job_status, &(bt_error){0});
    bt_message_free(before);
    return status;
}
