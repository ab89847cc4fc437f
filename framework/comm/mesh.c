#include "comm/mesh.h"

#include <stdio.h>

const char *bt_axis_name(bt_axis axis)
{
    static const char *const names[] = {"tensor", "context",  "data",   "pipeline",
                                        "data",   "tied",     "expert", "expert_data",
                                        "shard",  "replicate"};
    return names[axis];
}

bool bt_axis_is_of_replicas(bt_axis axis)
{
    return axis == BT_AXIS_REPLICAS || axis == BT_AXIS_EXPERT_REPLICAS || axis == BT_AXIS_SHARD;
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

static line line_along(const bt_mesh *mesh, bt_axis axis)
{
    if (axis == BT_AXIS_EMBEDDING) {
        line stages = line_along(mesh, BT_AXIS_PIPELINE);
        int last = stages.size - 1;
        bool in_embedding_group = last > 0 && (stages.index == 0 || stages.index == last);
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

int bt_mesh_index(const bt_mesh *mesh, bt_axis axis)
{
    return line_along(mesh, axis).index;
}

int bt_mesh_rank_at(const bt_mesh *mesh, bt_axis axis, int index)
{
    line ranks = line_along(mesh, axis);
    return mesh->rank + (index - ranks.index) * ranks.stride;
}

int bt_mesh_chunks(const bt_mesh *mesh)
{
    return mesh->sizes[BT_AXIS_PIPELINE] * mesh->interleave;
}

int bt_chunk_of_block(int block, int blocks, int chunks)
{
    const int each = blocks / chunks, longer = blocks % chunks;
    return block < longer * (each + 1) ? block / (each + 1) : (block - longer) / each;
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
    if (mesh->interleave > 1)
        end += sprintf(end, ", interleaved %d times", mesh->interleave);
    if (mesh->zero > 0)
        end += sprintf(end, ", ZeRO %d", mesh->zero);
    if (mesh->shard)
        sprintf(end, " in shard groups of %d", mesh->shard);
    return name;
}
