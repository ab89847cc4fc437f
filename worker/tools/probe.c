/* What this machine offers, for `bt doctor` and for the coordinator's count of GPUs. */
#include <stdio.h>

#include "comm/group.h"
#include "comm/world.h"
#include "device/device.h"
#include "worker/commands.h"

static json_t *availability(bt_status status, const bt_error *err)
{
    return json_pack("{s:b, s:s?}", "available", status == BT_OK, "problem",
                     status == BT_OK ? NULL : err->message);
}

/* Null if kernels ran on the device and gave the right result. */
static json_t *find_problem(const bt_backend *backend, int index)
{
    bt_device *device;
    bt_error err = {0};
    bt_status status = bt_device_open(backend, index, 0, &device, &err);
    if (status == BT_OK)
        status = bt_device_self_test(device, &err);
    bt_device_close(device);
    return status == BT_OK ? json_null() : json_string(err.message);
}

static json_t *describe_gpu(const bt_backend *backend, int index, const bt_device_info *info,
                            bool runs_kernel)
{
    json_t *device = json_pack("{s:s, s:I, s:i, s:s}", "name", info->name, "memory_bytes",
                               (json_int_t)info->memory_bytes, "capability", info->capability,
                               "uuid", info->uuid);
    if (runs_kernel)
        json_object_set_new(device, "problem", find_problem(backend, index));
    return device;
}

static json_t *probe_cuda(bool runs_kernel)
{
    const bt_backend *backend;
    int count;
    bt_error err = {0};
    bt_status status = bt_backend_find(BT_TARGET_CUDA, &backend, &count, &err);
    json_t *devices = json_array(), *cuda = availability(status, &err);
    bt_device_info info;
    for (int i = 0; status == BT_OK && i < count && !backend->describe(i, &info); i++)
        json_array_append_new(devices, describe_gpu(backend, i, &info, runs_kernel));
    json_object_set_new(cuda, "devices", devices);
    return cuda;
}

static json_t *probe_nccl(void)
{
    const bt_transport *transport;
    bt_error err = {0};
    return availability(bt_transport_find(BT_TARGET_CUDA, &transport, &err), &err);
}

static int join_world(void)
{
    bt_world world;
    bt_error err = {0};
    bt_world_join(&world);
    bt_status status = bt_world_check_size(&world, &err);
    int sum = status == BT_OK ? (int)bt_world_sum(&world, 1) : 0;
    if (status == BT_OK && world.rank == 0)
        printf("%d ranks met under %s\n", sum, bt_mpi_library().text);
    int exit_status = status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
    bt_world_leave(&world, status != BT_OK, exit_status);
    return exit_status;
}

int bt_probe_command(char **arguments)
{
    bool runs_kernel = false, names_mpi = false, joins = false, helped;
    const bt_flag flags[] = {
        {"--kernel", NULL, "also runs a kernel on each GPU", .present = &runs_kernel},
        {"--mpi", NULL, "prints only the name of the MPI library", .present = &names_mpi},
        {"--join", NULL, "only joins the other ranks of its launch, and counts them",
         .present = &joins},
        {0},
    };
    const bt_usage_text usage = {"bt-worker probe", "Prints this machine's cores and GPUs as JSON.",
                                 "bt-worker probe --kernel", flags};
    bt_error err = {0};
    bt_status status = bt_flags_parse(&usage, arguments, &helped, &err);
    if (status != BT_OK || helped)
        return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
    if (joins)
        return join_world();
    if (names_mpi)
        return puts(bt_mpi_library().text) < 0 ? BT_EXIT_FAILED : BT_EXIT_DONE;
    status = bt_print_json(json_pack("{s:{s:i, s:s}, s:o, s:o}", "cpu", "cores", bt_cpu_cores(),
                                     "instruction_set", bt_cpu_instruction_set(), "cuda",
                                     probe_cuda(runs_kernel), "nccl", probe_nccl()),
                           &err);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
