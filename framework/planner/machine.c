#include "planner/machine.h"

#include "state/hardware.h"

#define GIB 0x1p30

/* The fractions of the data sheet's FLOP/s (the MFU of compute-bound ops) and bandwidth that whole
 * steps reach on an H100. */
static const double assumed_mfu = 0.62, bandwidth_efficiency = 0.8;

/* Offloaded state crosses PCIe at this rate, in both directions at once, on an H100. */
static const double host_link_rate = 40e9;

/* It stands in for a device whose rates are not known. */
static const bt_machine any_cpu = {
    .flops = 2e12, .memory_rate = 20e9, .link_rate = 2e9, .network_rate = 2e9};

/* The CUDA context, which the allocator does not count. */
static const double context_bytes = 0.6 * GIB;

static bool find_local_gpu(bt_machine *out)
{
    const bt_backend *backend;
    int count;
    bt_device_info info;
    if (bt_backend_find(BT_TARGET_CUDA, &backend, &count, &(bt_error){0}) != BT_OK ||
        backend->describe(0, &info))
        return false;
    const bt_machine *known = bt_gpu_named(info.name);
    *out = known ? *known : (bt_machine){.name = "GPU of this machine"};
    out->memory_bytes = (double)info.memory_bytes;
    return true;
}

/* The spec's own figures describe a GPU that is not known, or correct one that is. */
static void apply_description(const bt_spec_resources *resources, bt_machine *gpu)
{
    if (resources->gpu_tflops > 0)
        gpu->flops = resources->gpu_tflops * 1e12;
    if (resources->gpu_bandwidth > 0)
        gpu->memory_rate = resources->gpu_bandwidth * 1e9;
    if (resources->gpu_link_bandwidth > 0)
        gpu->link_rate = resources->gpu_link_bandwidth * 1e9;
    gpu->network_rate = resources->gpu_network_bandwidth * 1e9;
    if (gpu->memory_rate == 0 || gpu->link_rate == 0)
        gpu->flops = 0; /* so that no time is estimated from a part of the rates */
}

static bt_status find_gpu(const bt_spec *spec, bt_machine *out, bool *found, bt_error *err)
{
    const bt_spec_resources *resources = &spec->resources;
    const bt_machine *known = resources->gpu_type ? bt_gpu_named(resources->gpu_type) : NULL;
    *found = true;
    if (resources->gpu_memory > 0) {
        *out = known ? *known : (bt_machine){.name = "described GPU"};
        out->memory_bytes = resources->gpu_memory * GIB;
    } else if (known) {
        *out = *known;
    } else if (resources->gpu_type) {
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the planner does not know the GPU '%s' of resources.gpu_type: describe it "
                       "with resources.gpu_memory, and for estimates of time with gpu_tflops, "
                       "gpu_bandwidth and gpu_link_bandwidth. It knows %s",
                       resources->gpu_type, bt_gpu_names().text);
    } else if (!find_local_gpu(out) && (*found = bt_spec_needs_gpu(spec))) {
        *out = *bt_gpu_named("h100");
    }
    if (*found)
        apply_description(resources, out);
    return BT_OK;
}

bt_status bt_machine_choose(bt_spec *spec, bt_machine *out, bt_error *err)
{
    bool gpu = false;
    if (spec->train.device != BT_SPEC_DEVICE_CPU)
        BT_TRY(err, find_gpu(spec, out, &gpu, err));
    if (!gpu)
        *out = (bt_machine){"CPU of this machine",
                            .memory_bytes = (double)bt_cpu_backend.free_bytes()};
    return bt_settle_device(spec, gpu, err);
}

size_t bt_machine_room(const bt_machine *machine, const bt_spec *spec)
{
    if (bt_target_of(spec) == BT_TARGET_CUDA)
        return (size_t)(machine->memory_bytes - context_bytes) - BT_GPU_RESERVE_BYTES;
    return (size_t)machine->memory_bytes / (size_t)(spec->resources.ranks / spec->resources.nodes);
}

bt_network bt_machine_network(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh)
{
    const int64_t per_node = spec->resources.gpus_per_node ? spec->resources.gpus_per_node : 8;
    return bt_network_of(machine->flops > 0 ? machine : &any_cpu, mesh, (int)per_node);
}

bt_communication bt_communication_of(const bt_network *network, const bt_mesh *mesh,
                                     const bt_simulated_step *rank)
{
    bt_communication total = {0};
    for (size_t i = 0; i < rank->messages.count; i++) {
        const bt_message *message = &rank->messages.items[i];
        const bool overlaps = i < rank->first_of_update && bt_axis_is_of_replicas(message->axis);
        *(overlaps ? &total.overlapping : &total.blocking) += bt_collective_seconds(
            network, message->kind, message->axis, bt_message_bytes_sent(message, mesh));
    }
    return total;
}

/* A stage's compute and communication add up, and the bubble stretches both. Collectives on the
 * communication stream overlap the whole step from ZeRO 2 on, and otherwise one backward pass. */
bt_step_time bt_step_time_of(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh,
                             const bt_simulated_step *rank, bt_communication communication)
{
    static const double slowdown[] = {[BT_PRECISION_FP8] = 0.7,
                                      [BT_PRECISION_BF16] = 1,
                                      [BT_PRECISION_TF32] = 2,
                                      [BT_PRECISION_FP32] = 7};
    machine = machine->flops > 0 ? machine : &any_cpu;
    double work = rank->flops * slowdown[bt_precision_of(spec)] / (assumed_mfu * machine->flops) +
                  rank->bytes_moved / (bandwidth_efficiency * machine->memory_rate);
    double cover = machine == &any_cpu ? 0
                   : mesh->zero >= 2   ? work
                                       : work * 2 / 3 / (double)rank->micro_batches;
    /* While collectives overlap, kernels leave them an eighth of the SMs. */
    double narrowing = communication.overlapping > 0 ? cover / 8 : 0;
    double exposed = communication.blocking + BT_MAX(communication.overlapping - cover, 0);
    return (bt_step_time){(work + narrowing + exposed) / (1 - rank->bubble) +
                              rank->offload_exposed_bytes / host_link_rate,
                          exposed};
}
