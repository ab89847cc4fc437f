#include "comm/mesh.h"

#include <stdio.h>

const char *bt_axis_name(bt_axis axis)
{
    static const char *const names[] = {
        "tensor",      "context", "data",      "pipeline", "data",      "tied",       "expert",
        "expert_data", "shard",   "replicate", "ulysses",  "kv_gather", "expert_node"};
    return names[axis];
}

bool bt_axis_is_of_replicas(bt_axis axis)
{
    return axis == BT_AXIS_REPLICAS || axis == BT_AXIS_EXPERT_REPLICAS || axis == BT_AXIS_SHARD;
}

bt_axis bt_axis_parent(bt_axis axis)
{
    return axis == BT_AXIS_ULYSSES || axis == BT_AXIS_KV_GATHER ? BT_AXIS_CONTEXT
           : axis == BT_AXIS_EXPERT_NODE                        ? BT_AXIS_EXPERT
                                                                : axis;
}

bt_axis bt_mesh_zero_axis(const bt_mesh *mesh)
{
    return mesh->shard ? BT_AXIS_SHARD : BT_AXIS_REPLICAS;
}

/* The distance in ranks between neighbours along the axis. */
static int stride_of(const bt_mesh *mesh, bt_axis axis)
{
    int stride = 1;
    for (bt_axis inner = 0; inner < axis; inner++)
        stride *= mesh->sizes[inner];
    return stride;
}

int bt_mesh_ranks(const bt_mesh *mesh)
{
    return stride_of(mesh, BT_MESH_AXES);
}

typedef struct {
    int size, index, stride;
} line;

/* With a line cut into groups of `size` neighbours: this rank's group, and its peers in the others.
 */
static line within(line all, int size)
{
    return (line){size, all.index % size, all.stride};
}

static line across(line all, int size)
{
    return (line){all.size / size, all.index / size, all.stride * size};
}

static int size_in_node(const bt_mesh *mesh, line ranks)
{
    if (!mesh->per_node || ranks.size * ranks.stride <= mesh->per_node)
        return ranks.size;
    return mesh->per_node > ranks.stride ? mesh->per_node / ranks.stride : 1;
}

static line line_along(const bt_mesh *mesh, bt_axis axis)
{
    if (axis == BT_AXIS_ULYSSES || axis == BT_AXIS_KV_GATHER) {
        line all = line_along(mesh, BT_AXIS_CONTEXT);
        const int ulysses = mesh->ulysses ? mesh->ulysses : all.size;
        if (mesh->gathers_in_node)
            return (axis == BT_AXIS_ULYSSES ? across : within)(all, all.size / ulysses);
        return (axis == BT_AXIS_ULYSSES ? within : across)(all, ulysses);
    }
    if (axis == BT_AXIS_EXPERT_NODE) {
        line all = line_along(mesh, BT_AXIS_EXPERT);
        const int size = size_in_node(mesh, all);
        return within(all, all.size % size == 0 ? size : 1);
    }
    if (axis == BT_AXIS_EMBEDDING) {
        line stages = line_along(mesh, BT_AXIS_PIPELINE);
        int last = stages.size - 1;
        bool in_embedding_group =
            last > 0 && !mesh->zero_bubble && (stages.index == 0 || stages.index == last);
        return in_embedding_group ? (line){2, stages.index / last, stages.stride * last}
                                  : (line){1, 0, 0};
    }
    if (axis == BT_AXIS_SHARD || axis == BT_AXIS_REPLICATE) {
        line all = line_along(mesh, BT_AXIS_REPLICAS);
        return (axis == BT_AXIS_SHARD ? within : across)(all, mesh->shard ? mesh->shard : all.size);
    }
    if (axis == BT_AXIS_EXPERT || axis == BT_AXIS_EXPERT_REPLICAS)
        return (axis == BT_AXIS_EXPERT ? within : across)(line_along(mesh, BT_AXIS_SHARD),
                                                          mesh->expert > 1 ? mesh->expert : 1);
    bool replicas = axis == BT_AXIS_REPLICAS;
    int stride = stride_of(mesh, replicas ? BT_AXIS_CONTEXT : axis);
    int size =
        replicas ? mesh->sizes[BT_AXIS_CONTEXT] * mesh->sizes[BT_AXIS_DATA] : mesh->sizes[axis];
    return (line){size, mesh->rank / stride % size, stride};
}

int bt_mesh_size(const bt_mesh *mesh, bt_axis axis)
{
    return line_along(mesh, axis).size;
}

/* A context rank's index is its place in the sequence, where a Ulysses group's are neighbours. */
int bt_mesh_index(const bt_mesh *mesh, bt_axis axis)
{
    if (axis == BT_AXIS_CONTEXT && mesh->gathers_in_node)
        return bt_mesh_index(mesh, BT_AXIS_KV_GATHER) * mesh->ulysses +
               bt_mesh_index(mesh, BT_AXIS_ULYSSES);
    return line_along(mesh, axis).index;
}

int bt_mesh_rank_at(const bt_mesh *mesh, bt_axis axis, int index)
{
    line ranks = line_along(mesh, axis);
    if (axis == BT_AXIS_CONTEXT && mesh->gathers_in_node)
        index = index % mesh->ulysses * (ranks.size / mesh->ulysses) + index / mesh->ulysses;
    return mesh->rank + (index - ranks.index) * ranks.stride;
}

int bt_mesh_size_in_node(const bt_mesh *mesh, bt_axis axis)
{
    return size_in_node(mesh, line_along(mesh, axis));
}

bt_stream_id bt_mesh_stream(const bt_mesh *mesh, bt_axis axis)
{
    return bt_axis_is_of_replicas(axis)                 ? BT_STREAM_PARAMETERS
           : axis == BT_AXIS_REPLICATE                  ? BT_STREAM_REPLICATE
           : axis == BT_AXIS_PIPELINE                   ? BT_STREAM_PIPELINE
           : mesh->overlap && axis != BT_AXIS_EMBEDDING ? BT_STREAM_ACTIVATIONS
                                                        : BT_STREAM_COMPUTE;
}

/* A few SMs fill one NIC, and NVLink takes more. A pipeline's receive holds its SMs until the other
 * stage sends, which is most of the time. */
int bt_mesh_sms(const bt_mesh *mesh, bt_axis axis)
{
    enum { PIPELINE_SMS = 2, NIC_SMS = 4, NVLINK_SMS = 16 };
    if (bt_mesh_stream(mesh, axis) == BT_STREAM_COMPUTE)
        return 0;
    return axis == BT_AXIS_PIPELINE                ? PIPELINE_SMS
           : bt_mesh_size_in_node(mesh, axis) == 1 ? NIC_SMS
                                                   : NVLINK_SMS;
}

int bt_mesh_chunks(const bt_mesh *mesh)
{
    return mesh->sizes[BT_AXIS_PIPELINE] * mesh->interleave;
}

int bt_mesh_chunk(const bt_mesh *mesh, int stage, int virtual_stage)
{
    const int stages = mesh->sizes[BT_AXIS_PIPELINE];
    return virtual_stage * stages +
           (mesh->zero_bubble && virtual_stage ? stages - 1 - stage : stage);
}

int bt_mesh_stage_of_chunk(const bt_mesh *mesh, int chunk)
{
    const int stages = mesh->sizes[BT_AXIS_PIPELINE];
    return mesh->zero_bubble && chunk >= stages ? 2 * stages - 1 - chunk : chunk % stages;
}

bt_mesh_name bt_mesh_text(const bt_mesh *mesh)
{
    static const bt_axis others[] = {BT_AXIS_TENSOR, BT_AXIS_CONTEXT, BT_AXIS_PIPELINE};
    bt_mesh_name name;
    char *end = name.text + sprintf(name.text, "data %d", mesh->sizes[BT_AXIS_DATA]);
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        if (mesh->sizes[others[i]] > 1)
            end += sprintf(end, " x %s %d", bt_axis_name(others[i]), mesh->sizes[others[i]]);
    if (mesh->expert > 1)
        end += sprintf(end, ", experts over %d", mesh->expert);
    if (mesh->ulysses)
        end += sprintf(end, ", keys gathered over %d", bt_mesh_size(mesh, BT_AXIS_KV_GATHER));
    if (mesh->zero_bubble)
        end += sprintf(end, ", ZB-V");
    else if (mesh->interleave > 1)
        end += sprintf(end, ", interleaved %d times", mesh->interleave);
    if (mesh->zero > 0)
        end += sprintf(end, ", ZeRO %d", mesh->zero);
    if (mesh->shard)
        sprintf(end, " in shard groups of %d", mesh->shard);
    return name;
}
