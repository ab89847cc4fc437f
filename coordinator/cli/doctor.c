/* bt doctor: what this machine has, what it lacks, and what to do about it. */
#include <string.h>
#include <unistd.h>

#include "base/units.h"
#include "coordinator/cli/client.h"
#include "coordinator/cli/command.h"
#include "coordinator/cli/probe.h"

typedef struct {
    bool found;
    bt_path detail;
} finding;

/* `probe` is NULL if the worker cannot run. */
typedef finding check_function(const json_t *probe);

static finding from_error(const bt_error *err)
{
    return (finding){false, bt_printable(err->message)};
}

static const char *text_of(const json_t *object, const char *key, const char *fallback)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text && *text ? text : fallback;
}

static finding check_worker(const json_t *probe)
{
    const json_t *cpu = json_object_get(probe, "cpu");
    if (!probe)
        return (finding){
            false, bt_path_format("%s does not run", bt_installed_path("bin/bt-worker").text)};
    return (finding){true, bt_path_format("%d cores, %s",
                                          (int)json_integer_value(json_object_get(cpu, "cores")),
                                          text_of(cpu, "instruction_set", "unknown"))};
}

static finding check_part(const json_t *probe, const char *name)
{
    const json_t *part = json_object_get(probe, name);
    bool found = json_is_true(json_object_get(part, "available"));
    return (finding){found, bt_printable(found ? "loads" : text_of(part, "problem", "unknown"))};
}

static finding check_cuda(const json_t *probe)
{
    finding cuda = check_part(probe, "cuda");
    const json_t *device;
    size_t i;
    json_array_foreach(json_object_get(json_object_get(probe, "cuda"), "devices"), i, device)
        cuda.detail = bt_path_format(
            "%s%s%s (%s)", i ? cuda.detail.text : "", i ? ", " : "",
            text_of(device, "name", "a GPU"),
            bt_bytes_text(json_number_value(json_object_get(device, "memory_bytes"))).text);
    return cuda;
}

static finding check_nccl(const json_t *probe)
{
    return check_part(probe, "nccl");
}

static finding check_version(const char *program)
{
    finding version = {.found = true};
    bt_error err = {0};
    if (bt_process_read(program, "--version", version.detail.text, BT_PATH_MAX, &err) != BT_OK)
        return from_error(&err);
    version.detail.text[strcspn(version.detail.text, "\n")] = '\0';
    return version;
}

static finding check_mpi(const json_t *probe)
{
    (void)probe;
    finding mpi = check_version("mpirun");
    mpi.found =
        mpi.found && (strstr(mpi.detail.text, "Open MPI") || strstr(mpi.detail.text, "OpenRTE"));
    return mpi;
}

static finding check_slurm(const json_t *probe)
{
    (void)probe;
    return check_version("sbatch");
}

static finding check_writable(bt_path folder)
{
    bt_error err = {0};
    if (bt_folder_create(folder.text, &err) != BT_OK)
        return from_error(&err);
    if (access(folder.text, W_OK | X_OK) != 0)
        return (finding){false, bt_path_format("cannot write in %s: %m", folder.text)};
    return (finding){true, folder};
}

static finding check_state(const json_t *probe)
{
    (void)probe;
    bt_home home;
    bt_error err = {0};
    return bt_home_prepare(&home, &err) == BT_OK ? check_writable(home.folder) : from_error(&err);
}

static finding check_cache(const json_t *probe)
{
    (void)probe;
    return check_writable(bt_user_folder("BT_CACHE", "XDG_CACHE_HOME", ".cache"));
}

static const struct {
    const char *name;
    check_function *check;
    bool required;
    const char *fix;
} checks[] = {
    {"worker", check_worker, true, "build and install BluTrain again"},
    {"cuda", check_cuda, false, "until then, jobs train on the CPU"},
    {"nccl", check_nccl, false, "until then, a job can use one GPU at most"},
    {"mpi", check_mpi, false, "to train on several ranks, put Open MPI's mpirun on the PATH"},
    {"slurm", check_slurm, false, "nothing to do: this release runs jobs on this machine"},
    {"state", check_state, true, "set BT_HOME to a folder that you can write"},
    {"cache", check_cache, true, "set BT_CACHE to a folder that you can write"},
};

bt_status bt_command_doctor(bt_invocation *call, bt_error *err)
{
    json_t *probe = NULL, *report = json_object();
    bt_probe_machine(&probe, &(bt_error){0});
    for (size_t i = 0; i < BT_COUNT(checks); i++) {
        finding result = checks[i].check(probe);
        bt_path detail = bt_printable(result.detail.text);
        if (!result.found && checks[i].required)
            call->exit_status = BT_EXIT_FAILED;
        json_object_set_new(report, checks[i].name,
                            json_pack("{sb ss ss?}", "found", result.found, "detail", detail.text,
                                      "fix", result.found ? NULL : checks[i].fix));
        if (call->json)
            continue;
        printf("%-8s%-9s%s\n", checks[i].name, result.found ? "ok" : "missing", detail.text);
        if (!result.found)
            printf("%17s%s\n", "", checks[i].fix);
    }
    json_decref(probe);
    if (call->json)
        return bt_print_json(report, err);
    json_decref(report);
    return BT_OK;
}
