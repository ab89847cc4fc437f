/* What this machine offers, for `bt doctor` and for the coordinator's count of GPUs. */
#include "comm/group.h"
#include "device/device.h"
#include "worker/commands.h"

static json_t *availability(bt_status status, const bt_error *err)
{
    return json_pack("{s:b, s:s?}", "available", status == BT_OK, "problem",
                     status == BT_OK ? NULL : err->message);
}

static json_t *probe_cuda(void)
{
    const bt_backend *backend;
    int count;
    bt_error err = {0};
    bt_status status = bt_backend_find(BT_TARGET_CUDA, &backend, &count, &err);
    json_t *devices = json_array(), *cuda = availability(status, &err);
    bt_device_info info;
    for (int i = 0; status == BT_OK && i < count && !backend->describe(i, &info); i++)
        json_array_append_new(devices, json_pack("{s:s, s:I, s:i}", "name", info.name,
                                                 "memory_bytes", (json_int_t)info.memory_bytes,
                                                 "capability", info.capability));
    json_object_set_new(cuda, "devices", devices);
    return cuda;
}

static json_t *probe_nccl(void)
{
    const bt_transport *transport;
    bt_error err = {0};
    return availability(bt_transport_find(BT_TARGET_CUDA, &transport, &err), &err);
}

int bt_probe_command(char **arguments)
{
    const bt_flag no_flags[] = {{0}};
    const bt_usage_text usage = {"bt-worker probe", "Prints this machine's cores and GPUs as JSON.",
                                 "bt-worker probe", no_flags};
    bt_error err = {0};
    bool helped;
    bt_status status = bt_flags_parse(&usage, arguments, &helped, &err);
    if (status == BT_OK && !helped)
        status = bt_print_json(json_pack("{s:{s:i, s:s}, s:o, s:o}", "cpu", "cores", bt_cpu_cores(),
                                         "instruction_set", bt_cpu_instruction_set(), "cuda",
                                         probe_cuda(), "nccl", probe_nccl()),
                               &err);
    return status == BT_OK ? BT_EXIT_DONE : bt_error_report(&err);
}
