/* The device mesh: how a job's ranks are arranged. Ranks are numbered with the tensor axis
 * innermost, so that the ranks that communicate most are neighbours, and launchers that fill a node
 * at a time keep them on one. */
#ifndef BT_COMM_MESH_H
#define BT_COMM_MESH_H

#include <stdbool.h>

typedef enum {
    BT_AXIS_TENSOR,
    BT_AXIS_CONTEXT,
    BT_AXIS_DATA,
    BT_AXIS_PIPELINE,
    BT_MESH_AXES,
    BT_AXIS_REPLICAS = BT_MESH_AXES, /* context x data: the group of DDP and ZeRO */
    BT_AXIS_EMBEDDING,               /* the embedding group: the first and last stage */
    BT_AXIS_EXPERT,                  /* the expert-parallel group: neighbouring replicas */
    BT_AXIS_EXPERT_REPLICAS,         /* the replicas of a shard group that hold the same experts */
    BT_AXIS_SHARD,     /* HSDP's shard group: neighbouring replicas; without HSDP, all of them */
    BT_AXIS_REPLICATE, /* HSDP's replicate group: the ranks that hold the same shards */
    BT_AXIS_COUNT,
} bt_axis;

typedef struct bt_mesh {
    int sizes[BT_MESH_AXES];
    int rank;
    int zero;       /* the ZeRO stage; 0 if there is only one replica */
    int interleave; /* virtual stages for each pipeline rank */
    int expert;     /* the expert-parallel degree; 0 counts as 1 */
    int shard;      /* the size of HSDP's shard groups, or 0 without HSDP */
} bt_mesh;

#define BT_MESH_OF_ONE ((bt_mesh){.sizes = {1, 1, 1, 1}, .interleave = 1})

const char *bt_axis_name(bt_axis axis);
bool bt_axis_is_of_replicas(bt_axis axis);

/* The axis along which ZeRO shards all but the experts: the replicas, or HSDP's shard group. */
bt_axis bt_mesh_zero_axis(const bt_mesh *mesh);

int bt_mesh_ranks(const bt_mesh *mesh);

/* The size of this rank's group along `axis`, its index in that group, and the rank at an index. */
int bt_mesh_size(const bt_mesh *mesh, bt_axis axis);
int bt_mesh_index(const bt_mesh *mesh, bt_axis axis);
int bt_mesh_rank_at(const bt_mesh *mesh, bt_axis axis, int index);

/* The number of model chunks (virtual stages) in the whole pipeline. They go to the stages
 * round-robin. */
int bt_mesh_chunks(const bt_mesh *mesh);

/* The earlier chunks take the blocks left over, since the last has the LM head. There must be a
 * block for each chunk. */
int bt_chunk_of_block(int block, int blocks, int chunks);

typedef struct {
    char text[160];
} bt_mesh_name;

bt_mesh_name bt_mesh_text(const bt_mesh *mesh); /* data 4 x tensor 2, ZeRO 1 */

#endif
