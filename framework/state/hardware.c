#include "state/hardware.h"

#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/files.h"
#include "base/limits.h"
#include "base/log.h"
#include "comm/group.h"
#include "state/gpu_choice.h"

bool bt_spec_needs_gpu(const bt_spec *spec)
{
    return spec->train.device == BT_SPEC_DEVICE_CUDA || spec->resources.gpus_per_node > 0;
}

bt_status bt_settle_device(bt_spec *spec, bool gpu, bt_error *err)
{
    bt_spec_train *train = &spec->train;
    train->device = gpu ? BT_SPEC_DEVICE_CUDA : BT_SPEC_DEVICE_CPU;
    if (train->precision == BT_SPEC_PRECISION_AUTO)
        train->precision = gpu ? BT_SPEC_PRECISION_BF16 : BT_SPEC_PRECISION_FP32;
    if (train->precision == BT_SPEC_PRECISION_TF32 && !gpu)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "train.precision tf32 needs a GPU, and this job runs on the CPU: use fp32");
    return BT_OK;
}

static bt_status choose_backend(const bt_spec *spec, const bt_backend **backend, int *devices,
                                bt_error *err)
{
    bool required = bt_spec_needs_gpu(spec);
    if (required || spec->train.device == BT_SPEC_DEVICE_AUTO) {
        if (bt_backend_find(BT_TARGET_CUDA, backend, devices, err) == BT_OK)
            return BT_OK;
        if (required)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "the job asks for a GPU and cannot have one: %s. Run `bt doctor`, or "
                           "set train.device to cpu and ask for no GPUs",
                           err->message);
        if (bt_file_exists("/dev/nvidiactl"))
            bt_log(BT_LOG_WARNING, "using the CPU, as no GPU can be used: %s", err->message);
    }
    return bt_backend_find(BT_TARGET_CPU, backend, devices, err);
}

int bt_cpu_threads(const bt_spec *spec, int ranks)
{
    if (spec->resources.cpus_per_rank != BT_SPEC_AUTO)
        return (int)spec->resources.cpus_per_rank;
    const char *variable = getenv("OMP_NUM_THREADS");
    long asked = variable ? strtol(variable, NULL, 10) : 0;
    int share = bt_host_cores_per_rank(ranks);
    return asked > 0 && asked < share ? (int)asked : share;
}

_Static_assert(sizeof(((bt_device_info *)0)->uuid) <= BT_UUID_BYTES, "a UUID fits");

typedef struct {
    const bt_backend *backend;
    bt_visible_gpus visible;
    bt_visible_gpus *on_node; /* by node_rank, like the next */
    int *choices;
} device_search;

static bt_status find_devices(bt_spec *spec, const bt_world *world, device_search *search,
                              bt_error *err)
{
    bt_activity_note("opening the device");
    int devices;
    BT_TRY(err, choose_backend(spec, &search->backend, &devices, err));
    bool gpu = search->backend->target == BT_TARGET_CUDA;
    search->visible.count = gpu ? BT_MIN(devices, BT_VISIBLE_GPUS_MAX) : 0;
    for (int index = 0; index < search->visible.count; index++) {
        bt_device_info info;
        bt_fault fault = search->backend->describe(index, &info);
        if (fault)
            return BT_FAIL(err, BT_FAILED, "GPU %d does not answer: %s", index, fault);
        memcpy(search->visible.uuids[index], info.uuid, sizeof info.uuid);
    }
    search->on_node = calloc((size_t)world->node_size, sizeof *search->on_node);
    search->choices = calloc((size_t)world->node_size, sizeof *search->choices);
    if (!search->on_node || !search->choices)
        return BT_OUT_OF_MEMORY(err);
    return bt_settle_device(spec, gpu, err);
}

static bt_status open_device(bt_spec *spec, bt_world *world, device_search *search, bt_device **out,
                             bt_error *err)
{
    BT_TRY(err, bt_world_agree(world, find_devices(spec, world, search, err), err));
    bt_status status = BT_OK;
    if (bt_world_minimum(world, spec->train.device) != spec->train.device)
        status = BT_FAIL(err, BT_BAD_INPUT, "only some ranks found a GPU: set train.device");
    BT_TRY(err, bt_world_agree(world, status, err));
    if (bt_target_of(spec) == BT_TARGET_CUDA) {
        bt_world_gather_on_node(world, &search->visible, search->on_node, sizeof search->visible);
        status = bt_gpus_choose(search->on_node, world->node_size, bt_ranks_may_share_gpu(),
                                search->choices, err);
        BT_TRY(err, bt_world_agree(world, status, err));
    }
    bt_activity_note("opening the device");
    status = bt_device_open(search->backend, search->choices[world->node_rank],
                            bt_cpu_threads(spec, world->node_size), out, err);
    return bt_world_agree(world, status, err);
}

bt_status bt_hardware_open(bt_spec *spec, bt_world *world, bt_device **out, bt_error *err)
{
    device_search search = {0};
    bt_status status = open_device(spec, world, &search, out, err);
    free(search.on_node);
    free(search.choices);
    return status;
}

bt_precision bt_precision_of(const bt_spec *spec)
{
    static const bt_precision precisions[] = {[BT_SPEC_PRECISION_FP32] = BT_PRECISION_FP32,
                                              [BT_SPEC_PRECISION_TF32] = BT_PRECISION_TF32,
                                              [BT_SPEC_PRECISION_BF16] = BT_PRECISION_BF16,
                                              [BT_SPEC_PRECISION_FP8] = BT_PRECISION_FP8};
    return precisions[spec->train.precision];
}

bt_target bt_target_of(const bt_spec *spec)
{
    return spec->train.device == BT_SPEC_DEVICE_CUDA ? BT_TARGET_CUDA : BT_TARGET_CPU;
}

const char *bt_recompute_name(const bt_spec *spec)
{
    static const char *const names[] = {"auto", "none", "cheap", "block"};
    return names[spec->train.recompute];
}

size_t bt_hardware_room(const bt_device *device, const bt_world *world)
{
    size_t room = device->backend->free_bytes();
    bool gpu = device->backend->target == BT_TARGET_CUDA;
    if (!gpu || bt_ranks_may_share_gpu())
        room /= (size_t)world->node_size;
    if (gpu)
        room -= BT_MIN(room, BT_GPU_RESERVE_BYTES);
    return (size_t)bt_world_minimum(world, (double)room);
}
