#include "planner/machine.h"

#include <string.h>

#include "train/hardware.h"

#define GIB 0x1p30

/* A name matches where it occurs in the type, so longer names come before those that they hold. */
static const bt_machine gpus[] = {
    {"h100", 79.1 * GIB, 989e12, 3.35e12, 450e9},    {"h200", 139.8 * GIB, 989e12, 4.8e12, 450e9},
    {"a100-40", 39.4 * GIB, 312e12, 1.55e12, 300e9}, {"a100", 79.1 * GIB, 312e12, 2.0e12, 300e9},
    {"l40s", 44.4 * GIB, 362e12, 0.86e12, 32e9},     {"4090", 23.5 * GIB, 165e12, 1.0e12, 32e9},
};

/* The shares of the data sheets' rates that whole steps reach on an H100, and a network of
 * 400 Gbit/s for each GPU. */
static const double arithmetic_share = 0.62, transfer_share = 0.8, network_rate = 50e9;

/* The CUDA context, which the allocator does not count. */
static const double context_bytes = 0.6 * GIB;

const bt_machine *bt_gpu_named(const char *type)
{
    for (size_t i = 0; i < BT_COUNT(gpus); i++)
        if (strcasestr(type, gpus[i].name))
            return &gpus[i];
    return NULL;
}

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

bt_status bt_machine_choose(bt_spec *spec, bt_machine *out, bt_error *err)
{
    const char *type = spec->resources.gpu_type;
    bool gpu = spec->train.device != BT_SPEC_DEVICE_CPU;
    if (gpu && type && !bt_gpu_named(type))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the planner does not know the GPU '%s': set resources.gpu_type to the "
                       "nearest of h100, h200, a100, a100-40, l40s and 4090",
                       type);
    if (gpu && type)
        *out = *bt_gpu_named(type);
    else if (gpu && !find_local_gpu(out) && (gpu = bt_spec_needs_gpu(spec)))
        *out = gpus[0];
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

/* A stage's work and its transfers follow each other, and the bubble stretches both. What is sent
 * aside hides under the whole step from ZeRO 2 on, and before that under one backward pass. */
double bt_step_seconds(const bt_machine *machine, const bt_spec *spec, const bt_mesh *mesh,
                       const bt_rehearsal *rank)
{
    static const double slowdown[] = {[BT_PRECISION_FP8] = 0.7,
                                      [BT_PRECISION_BF16] = 1,
                                      [BT_PRECISION_TF32] = 2,
                                      [BT_PRECISION_FP32] = 7};
    static const bt_machine any_cpu = {.flops = 2e12, .memory_rate = 20e9, .link_rate = 2e9};
    machine = machine->flops > 0 ? machine : &any_cpu;
    double work =
        rank->flops * slowdown[bt_precision_of(spec)] / (arithmetic_share * machine->flops) +
        rank->bytes_moved / (transfer_share * machine->memory_rate);
    double transfers = 0, aside = 0;
    int64_t per_node = spec->resources.gpus_per_node ? spec->resources.gpus_per_node : 8;
    bt_mesh first = *mesh;
    first.rank = 0;
    for (bt_axis axis = 0; axis < BT_AXIS_COUNT; axis++) {
        bool within_node = bt_mesh_rank_at(&first, axis, bt_mesh_size(&first, axis) - 1) < per_node;
        double rate = within_node ? machine->link_rate : BT_MIN(machine->link_rate, network_rate);
        transfers += rank->sent[axis] / (transfer_share * rate);
        aside += rank->sent_aside[axis] / (transfer_share * rate);
    }
    double cover = machine == &any_cpu ? 0
                   : mesh->zero >= 2   ? work
                                       : work * 2 / 3 / (double)rank->micro_batches;
    /* Kernels leave an eighth of the multiprocessors to the collectives meanwhile. */
    double narrowing = aside > 0 ? cover / 8 : 0;
    return (work + narrowing + transfers - BT_MIN(aside, cover)) / (1 - rank->bubble);
}
