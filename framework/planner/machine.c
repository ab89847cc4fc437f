#include "planner/machine.h"

#include "passes/cost.h"
#include "spec/hardware_file.h"
#include "state/hardware.h"

#define GIB 0x1p30

/* The fractions of the data sheet's FLOP/s and bandwidth that GEMMs and memory-bound ops reach
 * within a step on an H100. */
static const double assumed_mfu = 0.677, bandwidth_efficiency = 0.72;

/* The same as fractions of what `bt doctor --slurm` measures there. */
static const double share_of_gemm = 0.975, share_of_copy = 0.8;

/* The rate that offloaded state is taken to reach over PCIe 5, in both directions at once. */
static const double host_link_rate = 40e9;

/* The default of resources.gpu_network_bandwidth, which a site's description replaces. */
static const double default_network_rate = 50e9;

/* It stands in for a device whose rates are not known. */
static const bt_machine any_cpu = {
    .flops = 2e12, .memory_rate = 20e9, .link_rate = 2e9, .network_rate = 2e9};

/* The CUDA context, which the allocator does not count. */
static const double context_bytes = 0.6 * GIB;

/* The files are read once, since every bt_machine may point into them. */
static bt_status find_entry(const char *type, const bt_hardware_entry **entry, bt_error *err)
{
    static bt_hardware_entries entries;
    static bool are_read;
    if (!are_read) {
        entries.count = 0;
        BT_TRY(err, bt_hardware_files_read(&entries, err));
        are_read = true;
    }
    *entry = bt_hardware_find(&entries, type);
    return BT_OK;
}

static void replace(double *figure, double given, double unit)
{
    if (given > 0)
        *figure = given * unit;
}

/* What the entry leaves out stays as the planner knows it. */
static void apply_entry(const bt_hardware_entry *entry, bt_machine *machine)
{
    machine->gpus_per_node = (int)entry->gpus_per_node;
    machine->measured_flops = entry->measured_tflops * 1e12;
    machine->measured_memory_rate = entry->measured_bandwidth * 1e9;
    replace(&machine->memory_bytes, entry->memory, GIB);
    replace(&machine->flops, entry->tflops, 1e12);
    replace(&machine->memory_rate, entry->bandwidth, 1e9);
    replace(&machine->link_rate, entry->link_bandwidth, 1e9);
    replace(&machine->network_rate, entry->network_bandwidth, 1e9);
    if ((machine->peak_is_unknown = machine->flops == 0))
        machine->flops = machine->measured_flops;
    if (machine->memory_rate == 0)
        machine->memory_rate = machine->measured_memory_rate;
    machine->within_node = machine->across_nodes =
        (bt_collective_tables){entry->tables, entry->table_count};
    bt_network_take_rates(machine);
}

/* The spec's own figures describe a GPU that is not known, or correct one that is. */
static void apply_spec(const bt_spec_resources *resources, bt_machine *gpu)
{
    replace(&gpu->memory_bytes, resources->gpu_memory, GIB);
    if (resources->gpu_tflops > 0) {
        gpu->flops = resources->gpu_tflops * 1e12;
        gpu->measured_flops = 0;
        gpu->peak_is_unknown = false;
    }
    if (resources->gpu_bandwidth > 0) {
        gpu->memory_rate = resources->gpu_bandwidth * 1e9;
        gpu->measured_memory_rate = 0;
    }
    if (resources->gpu_link_bandwidth > 0) {
        gpu->link_rate = resources->gpu_link_bandwidth * 1e9;
        gpu->within_node.count = 0;
    }
    if (resources->gpu_network_bandwidth * 1e9 != default_network_rate) {
        gpu->network_rate = resources->gpu_network_bandwidth * 1e9;
        gpu->across_nodes.count = 0;
    }
}

/* By the planner's table and the site's files. The name stays NULL if neither has it. `type` is as
 * for bt_hardware_find(). */
static bt_status look_up(const char *type, bt_machine *out, bt_error *err)
{
    const bt_hardware_entry *entry = NULL;
    BT_TRY(err, find_entry(type, &entry, err));
    const bt_machine *known = entry ? bt_gpu_named(entry->device) : NULL;
    if (!known)
        known = bt_gpu_named(entry ? entry->name : type ? type : "h100");
    *out = known ? *known : (bt_machine){0};
    out->network_rate = default_network_rate;
    if (entry) {
        out->name = entry->name;
        apply_entry(entry, out);
    }
    return BT_OK;
}

double bt_machine_peak_flops(const char *device)
{
    bt_machine gpu;
    if (look_up(device, &gpu, &(bt_error){0}) == BT_OK)
        return gpu.peak_is_unknown ? 0 : gpu.flops;
    return bt_gpu_named(device) ? bt_gpu_named(device)->flops : 0;
}

static bool find_local_gpu(bt_device_info *info)
{
    const bt_backend *backend;
    int count;
    return bt_backend_find(BT_TARGET_CUDA, &backend, &count, &(bt_error){0}) == BT_OK &&
           !backend->describe(0, info);
}

static bt_status find_gpu(const bt_spec *spec, bt_machine *out, bool *found, bt_error *err)
{
    const bt_spec_resources *resources = &spec->resources;
    const char *type = resources->gpu_type;
    bt_device_info local;
    *found = true;
    if (type) {
        BT_TRY(err, look_up(type, out, err));
    } else if (resources->gpu_memory > 0) {
        *out = (bt_machine){.network_rate = default_network_rate};
    } else if (find_local_gpu(&local)) {
        BT_TRY(err, look_up(local.name, out, err));
        out->name = out->name ? out->name : "GPU of this machine";
        out->memory_bytes = (double)local.memory_bytes;
    } else if ((*found = bt_spec_needs_gpu(spec))) {
        BT_TRY(err, look_up(NULL, out, err));
    } else {
        return BT_OK;
    }
    if (!out->name && resources->gpu_memory == 0)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the planner does not know the GPU '%s' of resources.gpu_type: describe it "
                       "with resources.gpu_memory, and for estimates of time with gpu_tflops, "
                       "gpu_bandwidth and gpu_link_bandwidth, or have `bt doctor --slurm` measure "
                       "it. It knows %s",
                       type, bt_gpu_names().text);
    out->name = out->name ? out->name : "described GPU";
    apply_spec(resources, out);
    return BT_OK;
}

bt_status bt_machine_choose(bt_spec *spec, bt_machine *out, bt_error *err)
{
    bool gpu = false;
    if (spec->train.device != BT_SPEC_DEVICE_CPU)
        BT_TRY(err, find_gpu(spec, out, &gpu, err));
    if (!gpu) {
        BT_TRY(err, look_up(BT_HARDWARE_CPU, out, err));
        out->name = "CPU of this machine";
        out->memory_bytes = (double)bt_cpu_backend.free_bytes();
    }
    if (out->memory_rate == 0 || out->link_rate == 0)
        out->flops = 0; /* so that no time is estimated from a part of the rates */
    return bt_settle_device(spec, gpu, err);
}

size_t bt_context_bytes(const bt_spec *spec)
{
    return bt_target_of(spec) == BT_TARGET_CUDA ? (size_t)context_bytes : 0;
}

size_t bt_machine_room(const bt_machine *machine, const bt_spec *spec)
{
    if (bt_target_of(spec) == BT_TARGET_CUDA)
        return (size_t)(machine->memory_bytes - context_bytes) - BT_GPU_RESERVE_BYTES;
    return (size_t)machine->memory_bytes / (size_t)(spec->resources.ranks / spec->resources.nodes);
}

bt_network bt_machine_network(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh)
{
    const bt_spec_resources *resources = &spec->resources;
    int64_t per_node = resources->gpus_per_node;
    if (!per_node && (resources->nodes > 1 || bt_target_of(spec) == BT_TARGET_CPU))
        per_node = resources->ranks / resources->nodes;
    if (!per_node)
        per_node = machine->gpus_per_node ? machine->gpus_per_node : 8;
    return bt_network_of(machine->flops > 0 ? machine : &any_cpu, mesh, (int)per_node);
}

double bt_machine_compute_seconds(const bt_machine *machine, const bt_spec *spec, double flops)
{
    const bool is_described_cpu = machine->flops > 0 && bt_target_of(spec) == BT_TARGET_CPU;
    machine = machine->flops > 0 ? machine : &any_cpu;
    const double rate = machine->measured_flops > 0 ? share_of_gemm * machine->measured_flops
                                                    : assumed_mfu * machine->flops;
    return flops * (is_described_cpu ? 1 : bt_precision_slowdown(bt_precision_of(spec))) / rate;
}

double bt_machine_memory_seconds(const bt_machine *machine, double bytes)
{
    machine = machine->flops > 0 ? machine : &any_cpu;
    return bytes / (machine->measured_memory_rate > 0
                        ? share_of_copy * machine->measured_memory_rate
                        : bandwidth_efficiency * machine->memory_rate);
}

double bt_machine_offload_seconds(double bytes)
{
    return bytes / host_link_rate;
}
