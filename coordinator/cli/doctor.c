/* bt doctor: what this machine has, what it lacks, and what to do about it. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/launch.h"
#include "base/limits.h"
#include "base/log.h"
#include "base/output.h"
#include "base/units.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/command.h"
#include "coordinator/cli/probe.h"
#include "coordinator/cli/smoke_test.h"
#include "coordinator/daemon/rebuild.h"
#include "coordinator/launchers/ranks.h"
#include "coordinator/launchers/slurm/commands.h"
#include "coordinator/web/assets.h"

/* InfiniBand pins buffers for each connection, which the usual 8 MiB or less cannot hold. */
enum { MEMLOCK_BYTES_MIN = 1 << 30 };

/* `probe` is NULL if the worker cannot run. */
typedef bt_finding check_function(const json_t *probe);

static bt_finding from_error(const bt_error *err)
{
    return (bt_finding){false, bt_printable(err->message)};
}

static const char *text_of(const json_t *object, const char *key, const char *fallback)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text && *text ? text : fallback;
}

static bt_finding check_worker(const json_t *probe)
{
    const json_t *cpu = json_object_get(probe, "cpu");
    if (!probe)
        return (bt_finding){
            false, bt_path_format("%s does not run", bt_installed_path("bin/bt-worker").text)};
    return (bt_finding){true, bt_path_format("%d cores, %s",
                                             (int)json_integer_value(json_object_get(cpu, "cores")),
                                             text_of(cpu, "instruction_set", "unknown"))};
}

static bt_finding check_part(const json_t *probe, const char *name)
{
    const json_t *part = json_object_get(probe, name);
    bool found = json_is_true(json_object_get(part, "available"));
    return (bt_finding){found, bt_printable(found ? "loads" : text_of(part, "problem", "unknown"))};
}

static bt_finding check_cuda(const json_t *probe)
{
    bt_finding cuda = check_part(probe, "cuda");
    const json_t *device;
    size_t i;
    json_array_foreach(json_object_get(json_object_get(probe, "cuda"), "devices"), i, device)
        cuda.detail = bt_path_format(
            "%s%s%s (%s)", i ? cuda.detail.text : "", i ? ", " : "",
            text_of(device, "name", "a GPU"),
            bt_bytes_text(json_number_value(json_object_get(device, "memory_bytes"))).text);
    return cuda;
}

static bt_finding check_kernel(const json_t *probe)
{
    const json_t *devices = json_object_get(json_object_get(probe, "cuda"), "devices"), *device;
    size_t i;
    json_array_foreach(devices, i, device)
        if (text_of(device, "problem", NULL))
            return (bt_finding){false, bt_path_format("GPU %zu (%s): %s", i,
                                                      text_of(device, "uuid", "no UUID"),
                                                      text_of(device, "problem", NULL))};
    return (bt_finding){true, bt_path_format("a kernel ran and gave the right result on %zu GPU%s",
                                             i, i == 1 ? "" : "s")};
}

static bt_finding check_nccl(const json_t *probe)
{
    return check_part(probe, "nccl");
}

static bt_finding check_version(const char *program)
{
    bt_finding version = {.found = true};
    bt_error err = {0};
    if (bt_process_read(BT_WORDS(program, "--version"), NULL, version.detail.text, BT_PATH_MAX,
                        &err) != BT_OK)
        return from_error(&err);
    version.detail.text[strcspn(version.detail.text, "\n")] = '\0';
    return version;
}

static bt_finding check_compiler(const json_t *probe)
{
    (void)probe;
    bt_path program = bt_compiler_path(), help;
    if (bt_process_read(BT_WORDS(program.text, "--help"), NULL, help.text, BT_PATH_MAX,
                        &(bt_error){0}) != BT_OK)
        return (bt_finding){false, bt_path_format("%s does not run", program.text)};
    return (bt_finding){true, program};
}

/* Launches two ranks as a job would. An mpirun that does not match the MPI library may hang, hence
 * the timeout. */
static bt_finding check_mpi(const json_t *probe)
{
    (void)probe;
    bt_finding mpi = check_version("mpirun");
    if (!mpi.found)
        return mpi;
    bt_strings command = {0};
    bt_strings_append(&command, BT_WORDS("timeout", "--verbose", "--kill-after=5", "60"));
    bt_ranks_add_mpirun(&command, 2, 0);
    bt_strings_append(&command,
                      BT_WORDS(bt_installed_path("bin/bt-worker").text, "probe", "--join"));
    bt_launch_announce(2);
    bt_error err = {0};
    bt_status status = command.incomplete
                           ? BT_OUT_OF_MEMORY(&err)
                           : bt_process_read((const char *const *)command.list.items, NULL,
                                             mpi.detail.text, BT_PATH_MAX, &err);
    bt_launch_announce(0);
    bt_strings_clear(&command);
    if (status != BT_OK)
        return from_error(&err);
    const char *met = strstr(mpi.detail.text, "2 ranks met");
    return met ? (bt_finding){true, bt_printable(met)}
               : (bt_finding){false, {"mpirun ended without starting two ranks"}};
}

static bt_finding check_memlock(const json_t *probe)
{
    (void)probe;
    size_t limit = bt_memlock_raise();
    if (limit == SIZE_MAX)
        return (bt_finding){true, {"unlimited"}};
    return (bt_finding){limit >= MEMLOCK_BYTES_MIN,
                        bt_path_format("at most %s", bt_bytes_text((double)limit).text)};
}

static bt_finding check_limits(const json_t *probe)
{
    (void)probe;
    return (bt_finding){true, bt_limits_text()};
}

static bt_finding check_slurm(const json_t *probe)
{
    (void)probe;
    if (!bt_slurm_is_set_up())
        return (bt_finding){false, {"no sbatch on the PATH, or no slurm.conf"}};
    return check_version("sbatch");
}

static bt_finding check_charts(const json_t *probe)
{
    (void)probe;
    const bt_asset *library = bt_asset_find("/chart.min.js");
    return library->end > library->start ? (bt_finding){true, {"Chart.js is built in"}}
                                         : (bt_finding){false, {"built without Chart.js"}};
}

static bt_finding check_writable(bt_path folder)
{
    bt_error err = {0};
    if (bt_folder_create(folder.text, &err) != BT_OK)
        return from_error(&err);
    if (access(folder.text, W_OK | X_OK) != 0)
        return (bt_finding){false, bt_path_format("cannot write in %s: %m", folder.text)};
    return (bt_finding){true, folder};
}

static bt_finding check_state(const json_t *probe)
{
    (void)probe;
    bt_home home;
    bt_error err = {0};
    if (bt_home_prepare(&home, &err) != BT_OK || bt_job_store_check(&home, &err) != BT_OK)
        return from_error(&err);
    return check_writable(home.folder);
}

static bt_finding check_cache(const json_t *probe)
{
    (void)probe;
    return check_writable(bt_user_folder("BT_CACHE", "XDG_CACHE_HOME", ".cache"));
}

static bt_finding check_hardware(const json_t *probe)
{
    (void)probe;
    bt_hardware_entries entries = {0};
    bt_error err = {0};
    bt_finding result = {true, {"no " BT_HARDWARE_FILE ", so plans go by data sheets"}};
    if (bt_hardware_files_read(&entries, &err) != BT_OK)
        result = from_error(&err);
    for (size_t i = 0; result.found && i < entries.count; i++)
        result.detail = bt_path_format("%.900s%s %s", i ? result.detail.text : BT_HARDWARE_FILE,
                                       i ? "," : " describes", entries.items[i].name);
    free(entries.items);
    return result;
}

static const struct {
    const char *name;
    check_function *check;
    bool required;
    const char *fix;
} checks[] = {
    {"worker", check_worker, true, "build and install BluTrain again"},
    {"cuda", check_cuda, false, "until then, jobs train on the CPU"},
    {"kernel", check_kernel, true,
     "build with this GPU in CUDA_ARCHS, use a driver as new as the toolkit, or report the GPU"},
    {"nccl", check_nccl, false, "until then, a job can use one GPU at most"},
    {"compiler", check_compiler, false, "to fuse layers of your own, build with MLIR 19"},
    {"mpi", check_mpi, false,
     "for several ranks, put the mpirun of the MPI that BluTrain was built with on the PATH"},
    {"memlock", check_memlock, false,
     "only InfiniBand needs more: ask for a hard limit of unlimited on the nodes"},
    {"limits", check_limits, false, ""},
    {"slurm", check_slurm, false, "until then, jobs run on this machine"},
    {"hardware", check_hardware, true, "mend that line, or remove the file"},
    {"charts", check_charts, false, "for the page's charts, build with CHART_JS=PATH/chart.min.js"},
    {"state", check_state, true, "do as that says, or set BT_HOME to a folder that you can write"},
    {"cache", check_cache, true, "set BT_CACHE to a folder that you can write"},
};

static void add_to_report(json_t *report, const char *name, const bt_finding *result,
                          const char *fix, bool prints)
{
    bt_path detail = bt_printable(result->detail.text);
    json_object_set_new(report, name,
                        json_pack("{sb ss ss?}", "found", result->found, "detail", detail.text,
                                  "fix", result->found ? NULL : fix));
    if (prints)
        printf("%-13s%-9s%s\n", name, result->found ? "ok" : "missing", detail.text);
    if (prints && !result->found)
        printf("%22s%s\n", "", fix);
    fflush(stdout);
}

/* Before the job, which may wait in the queue for hours. */
static bt_status check_output(const bt_invocation *call, bt_error *err)
{
    bt_path path;
    if (!call->output)
        return BT_OK;
    if (!call->slurm)
        return BT_FAIL(err, BT_BAD_INPUT, "--output takes what --slurm measures, so add that");
    BT_TRY(err, bt_output_resolve(call->output, &path, err));
    if (access(path.text, F_OK) == 0)
        return BT_FAIL(err, BT_BAD_INPUT, "%s exists already; choose another name", call->output);
    *strrchr(path.text, '/') = '\0';
    const bt_finding folder = check_writable(bt_path_format("%s/", path.text));
    return folder.found ? BT_OK : BT_FAIL(err, BT_BAD_INPUT, "%.400s", folder.detail.text);
}

static bt_status publish(const bt_invocation *call, const char *description, json_t *report,
                         bt_error *err)
{
    json_object_set_new(json_object_get(report, "measurement"), "description",
                        json_string(description));
    if (!call->json)
        printf("\n# For " BT_HARDWARE_FILE ", beside the site's config.yaml or your own:\n%s",
               description);
    if (!call->output)
        return BT_OK;
    if (!bt_file_claim(call->output))
        return BT_FAIL(err, BT_FAILED, "cannot write %s: %m", call->output);
    BT_TRY(err, bt_file_replace(call->output, description, strlen(description), err));
    fflush(stdout);
    bt_log(BT_LOG_INFO, "wrote %s", call->output);
    return BT_OK;
}

static bt_status describe_hardware(const bt_invocation *call, const bt_hardware_entry *entry,
                                   json_t *report, bt_error *err)
{
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (out)
        bt_hardware_entry_write(entry, out);
    const bt_status status =
        out && fclose(out) == 0 ? publish(call, text, report, err) : BT_OUT_OF_MEMORY(err);
    free(text);
    return status;
}

static bt_status check_cluster(bt_invocation *call, json_t *report, bt_error *err)
{
    bt_smoke_test_finding findings[BT_SMOKE_TEST_FINDINGS];
    bt_hardware_entries measured = {0};
    BT_TRY(err, bt_smoke_test_run(call, findings, &measured, err));
    for (const bt_smoke_test_finding *f = findings; f < findings + BT_SMOKE_TEST_FINDINGS; f++) {
        add_to_report(report, f->name, &f->result, f->fix, !call->json);
        if (!f->result.found)
            call->exit_status = BT_EXIT_FAILED;
    }
    const bt_status status =
        measured.count ? describe_hardware(call, measured.items, report, err) : BT_OK;
    free(measured.items);
    return status;
}

bt_status bt_command_doctor(bt_invocation *call, bt_error *err)
{
    BT_TRY(err, check_output(call, err));
    json_t *probe = NULL, *report = json_object();
    bt_probe_machine(&probe, &(bt_error){0});
    for (size_t i = 0; i < BT_COUNT(checks); i++) {
        if (checks[i].check == check_kernel && !check_part(probe, "cuda").found)
            continue;
        bt_finding result = checks[i].check(probe);
        if (!result.found && checks[i].required)
            call->exit_status = BT_EXIT_FAILED;
        add_to_report(report, checks[i].name, &result, checks[i].fix, !call->json);
    }
    json_decref(probe);
    bt_status status = call->slurm ? check_cluster(call, report, err) : BT_OK;
    if (status == BT_OK && call->json)
        return bt_print_json(report, err);
    json_decref(report);
    return status;
}
