#include "worker/rank/measure.h"

#include <math.h>
#include <stdlib.h>

#include "base/activity.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/log.h"
#include "comm/group.h"
#include "spec/hardware_file.h"
#include "state/hardware.h"

enum { FIRST_BYTES = 1024, SIZE_FACTOR = 4, CALLS_MAX = 2000 };

/* A table ends at the size where a collective first takes this long. */
static const double longest_call_seconds = 0.1;

typedef struct {
    bt_real type;
    int64_t gemm_side;
    size_t buffer_bytes; /* well beyond the caches */
    size_t largest_message;
    double gemm_seconds, copy_seconds, collective_seconds; /* of each of three trials */
} effort;

/* A GPU needs about a second of GEMMs to settle at the clock that its power limit allows. */
static const effort efforts[] = {
    [BT_TARGET_CPU] = {BT_REAL_F32, 1024, 64 << 20, 16 << 20, 0.05, 0.02, 0.001},
    [BT_TARGET_CUDA] = {BT_REAL_BF16, 8192, 512 << 20, 256 << 20, 0.7, 0.05, 0.005},
};

typedef struct {
    bt_world *world;
    bt_device *device;
    const effort *effort;
    bt_launch launch;
    char *input, *output;
    bt_gemm_args gemm;
    bt_groups groups;
    bt_hardware_entry entry;

    bt_axis axis; /* this and the rest describe the collective being timed */
    bt_timed_collective kind;
    size_t bytes;
} bench;

typedef bt_fault operation(const bench *b);

static bt_fault multiply(const bench *b)
{
    return b->device->backend->kernels.gemm(&b->gemm, &b->launch);
}

static bt_fault copy(const bench *b)
{
    const bt_scale_args args = {.count = (int64_t)(b->effort->buffer_bytes / sizeof(float)),
                                .x = b->input,
                                .factor = 1,
                                .y = b->output};
    return b->device->backend->kernels.scale(&args, &b->launch);
}

static bt_fault communicate(const bench *b)
{
    const bt_groups *groups = &b->groups;
    const int ranks = bt_mesh_size(&groups->mesh, b->axis);
    const int index = bt_mesh_index(&groups->mesh, b->axis);
    const int64_t count = (int64_t)(b->bytes / sizeof(float)), part = BT_MAX(count / ranks, 1);
    const size_t part_bytes = (size_t)part * sizeof(float);
    const bt_transfer ring[] = {{(index + 1) % ranks, true, b->input, b->bytes},
                                {(index + ranks - 1) % ranks, false, b->output, b->bytes}};
    switch (b->kind) {
    case BT_TIMED_ALL_REDUCE:
        return BT_COLLECTIVE(groups, all_reduce, b->axis, &b->launch, BT_REAL_F32, b->input,
                             b->output, count);
    case BT_TIMED_REDUCE_SCATTER:
        return BT_COLLECTIVE(groups, reduce_scatter, b->axis, &b->launch, BT_REAL_F32, b->input,
                             b->output, part);
    case BT_TIMED_ALL_GATHER:
        return BT_COLLECTIVE(groups, all_gather, b->axis, &b->launch, b->input, b->output,
                             part_bytes);
    case BT_TIMED_ALL_TO_ALL:
        return BT_COLLECTIVE(groups, all_to_all, b->axis, &b->launch, b->input, b->output,
                             part_bytes);
    default:
        return BT_COLLECTIVE(groups, send_recv, b->axis, &b->launch, ring, (int)BT_COUNT(ring));
    }
}

/* All ranks start together, and get the seconds a call of the slowest. */
static bt_status time_calls(const bench *b, operation *call, int calls, double *seconds,
                            bt_error *err)
{
    bt_activity_note(BT_ACTIVITY_WAITING);
    bt_world_sum(b->world, 0);
    bt_activity_note("measuring the hardware");
    const double started = bt_clock_seconds();
    for (int i = 0; i < calls; i++)
        BT_TRY(err, bt_device_check(b->device, call(b), err));
    float awaited;
    BT_TRY(err, bt_device_download(b->device, &awaited, b->output, sizeof awaited, err));
    *seconds = -bt_world_minimum(b->world, (started - bt_clock_seconds()) / calls);
    return BT_OK;
}

/* The median of three trials. The first call may connect or load a kernel, and the second shows how
 * many fit in a trial. */
static bt_status time_operation(const bench *b, operation *call, double trial_seconds,
                                double *seconds, bt_error *err)
{
    double once, t[3];
    BT_TRY(err, time_calls(b, call, 1, &once, err));
    BT_TRY(err, time_calls(b, call, 1, &once, err));
    const int calls = (int)fmin(ceil(trial_seconds / once), CALLS_MAX);
    for (size_t i = 0; i < BT_COUNT(t); i++)
        BT_TRY(err, time_calls(b, call, calls, &t[i], err));
    *seconds = fmax(fmin(t[0], t[1]), fmin(fmax(t[0], t[1]), t[2]));
    return BT_OK;
}

/* The operands are random, since a GPU draws less power on zeros, and so runs faster. */
static bt_status allocate(bench *b, bt_error *err)
{
    const effort *e = b->effort;
    const int64_t side = e->gemm_side;
    BT_TRY(err, bt_device_allocate(b->device, e->buffer_bytes, (void **)&b->input, err));
    BT_TRY(err, bt_device_allocate(b->device, e->buffer_bytes, (void **)&b->output, err));
    b->gemm = (bt_gemm_args){.type = e->type,
                             .out_type = e->type,
                             .m = side,
                             .n = side,
                             .k = side,
                             .a = {b->input, side, true},
                             .b = {b->input + e->buffer_bytes / 2, side, true},
                             .out = b->output,
                             .out_stride = side};
    b->launch = b->device->launch;
    BT_TRY(err, bt_device_allocate(b->device,
                                   bt_gemm_workspace(&b->gemm, b->device->backend->target) + 1,
                                   &b->launch.workspace, err));
    const bt_fill_args fill = {e->type, (int64_t)(e->buffer_bytes / bt_real_bytes(e->type)),
                               .std = 1, .y = b->input};
    return bt_device_check(b->device, b->device->backend->kernels.fill(&fill, &b->launch), err);
}

static bt_status measure_device(bench *b, bt_error *err)
{
    const effort *e = b->effort;
    double seconds;
    BT_TRY(err, time_operation(b, multiply, e->gemm_seconds, &seconds, err));
    b->entry.measured_tflops = 2 * pow((double)e->gemm_side, 3) / seconds / 1e12;
    BT_TRY(err, time_operation(b, copy, e->copy_seconds, &seconds, err));
    b->entry.measured_bandwidth = 2 * (double)e->buffer_bytes / seconds / 1e9;
    return BT_OK;
}

/* All groups of the axis run at once, as they do in training. */
static bt_status measure_axis(bench *b, bt_axis axis, int nodes, bt_error *err)
{
    const int ranks = bt_mesh_size(&b->groups.mesh, axis);
    if (ranks == 1 || b->entry.table_count == BT_HARDWARE_TABLES_MAX)
        return BT_OK;
    bt_collective_table *table = &b->entry.tables[b->entry.table_count++];
    *table = (bt_collective_table){.ranks = ranks, .nodes = nodes};
    b->axis = axis;
    double longest = 0;
    for (b->bytes = FIRST_BYTES;
         b->bytes <= b->effort->largest_message && longest < longest_call_seconds;
         b->bytes *= SIZE_FACTOR) {
        for (b->kind = 0; b->kind < BT_TIMED_COUNT; b->kind++) {
            double seconds;
            BT_TRY(err,
                   time_operation(b, communicate, b->effort->collective_seconds, &seconds, err));
            table->microseconds[b->kind][table->sizes] = 1e6 * seconds;
            longest = fmax(longest, seconds);
        }
        table->bytes[table->sizes++] = (double)b->bytes;
    }
    return BT_OK;
}

/* A tensor group lies within a node, and its replicas' group has the rest of each node. */
static bt_status measure_mesh(bench *b, int tensor, int nodes, bt_error *err)
{
    bt_mesh mesh = BT_MESH_OF_ONE;
    mesh.rank = b->world->rank;
    mesh.sizes[BT_AXIS_TENSOR] = tensor;
    mesh.sizes[BT_AXIS_DATA] = b->world->size / tensor;
    BT_TRY(err, bt_groups_open(b->world, mesh, b->device->backend->target, &b->groups, err));
    BT_TRY(err, measure_axis(b, BT_AXIS_TENSOR, 1, err));
    if (nodes > 1)
        BT_TRY(err, measure_axis(b, BT_AXIS_REPLICAS, nodes, err));
    bt_groups_close(&b->groups);
    return BT_OK;
}

static void describe_device(bench *b, const bt_spec *spec, int per_node)
{
    bt_hardware_entry *entry = &b->entry;
    const bt_device_info *info = &b->device->info;
    if (b->device->backend->target == BT_TARGET_CPU) {
        snprintf(entry->name, sizeof entry->name, BT_HARDWARE_CPU);
        return;
    }
    const bt_machine *known = bt_gpu_named(info->name);
    const bt_gpu_name plain = bt_gpu_plain_name(info->name);
    snprintf(entry->name, sizeof entry->name, "%s",
             spec->resources.gpu_type ? spec->resources.gpu_type
             : known                  ? known->name
                                      : plain.text);
    snprintf(entry->device, sizeof entry->device, "%s", info->name);
    entry->memory = (double)info->memory_bytes / 0x1p30;
    entry->gpus_per_node = spec->resources.gpus_per_node ? per_node : 0;
}

static bt_status write_entry(const bench *b, const bt_spec *spec, bt_error *err)
{
    char *text = NULL;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (out)
        bt_hardware_entry_write(&b->entry, out);
    const bt_path path = bt_path_format("%s/" BT_HARDWARE_FILE, spec->output);
    const bt_status status = out && fclose(out) == 0 ? bt_file_replace(path.text, text, size, err)
                                                     : BT_OUT_OF_MEMORY(err);
    free(text);
    return status;
}

static bt_status measure(bench *b, bt_spec *spec, bt_error *err)
{
    const int nodes = (int)spec->resources.nodes, per_node = b->world->size / nodes;
    bt_log(BT_LOG_INFO, "measuring GEMM, memory and collectives");
    BT_TRY(err, bt_hardware_open(spec, b->world, &b->device, err));
    b->effort = &efforts[b->device->backend->target];
    describe_device(b, spec, per_node);
    BT_TRY(err, bt_world_agree(b->world, allocate(b, err), err));
    BT_TRY(err, measure_device(b, err));
    for (int tensor = per_node; tensor >= (nodes > 1 ? 1 : 2); tensor--)
        if (per_node % tensor == 0)
            BT_TRY(err, measure_mesh(b, tensor, nodes, err));
    return BT_ON_FIRST_RANK(b->world, err, write_entry(b, spec, err));
}

bt_status bt_measure_hardware(bt_spec *spec, bt_world *world, bt_error *err)
{
    bench b = {.world = world};
    const bt_status status = measure(&b, spec, err);
    bt_groups_close(&b.groups);
    bt_device_close(b.device);
    return status == BT_OK ? BT_OK : bt_error_prefix(err, "cannot measure the hardware");
}
