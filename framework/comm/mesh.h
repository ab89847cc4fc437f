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
    BT_AXIS_SHARD,       /* HSDP's shard group: neighbouring replicas; without HSDP, all of them */
    BT_AXIS_REPLICATE,   /* HSDP's replicate group: the ranks that hold the same shards */
    BT_AXIS_ULYSSES,     /* context ranks that exchange the sequence for heads */
    BT_AXIS_KV_GATHER,   /* the context ranks that then have the same heads */
    BT_AXIS_EXPERT_NODE, /* the ranks of an expert group that share a node */
    BT_AXIS_COUNT,
} bt_axis;

/* Collectives that overlap compute have a stream for each kind of traffic, so that a slow gradient
 * reduction does not hold up an activation. */
typedef enum {
    BT_STREAM_COMPUTE,
    BT_STREAM_ACTIVATIONS,
    BT_STREAM_PARAMETERS,
    BT_STREAM_REPLICATE,
    BT_STREAM_PIPELINE,
    BT_STREAM_COUNT,
} bt_stream_id;

typedef enum { BT_DISPATCH_ALL_TO_ALL, BT_DISPATCH_ALL_GATHER } bt_dispatch;

typedef struct bt_mesh {
    int sizes[BT_MESH_AXES];
    int rank;
    int zero;       /* the ZeRO stage; 0 if there is only one replica */
    int interleave; /* virtual stages for each pipeline rank */
    int expert;     /* the expert-parallel degree; 0 counts as 1 */
    int shard;      /* the size of HSDP's shard groups, or 0 without HSDP */
    int ulysses;    /* the size of Ulysses groups, or 0 if one has all the context ranks */
    int per_node;   /* ranks, or 0 if all share one node */
    bool
        gathers_in_node; /* the ranks that all-gather keys are neighbours, and Ulysses groups not */
    bool zero_bubble;    /* the pipeline's schedule is ZB-V, with an `interleave` of 2 */
    bool overlap;        /* collectives on activations overlap compute */
    bool bf16_reduce;    /* matrices' gradients are reduced in bf16 */
    bt_dispatch dispatch;
} bt_mesh;

#define BT_MESH_OF_ONE ((bt_mesh){.sizes = {1, 1, 1, 1}, .interleave = 1})

const char *bt_axis_name(bt_axis axis);
bool bt_axis_is_of_replicas(bt_axis axis);

/* The axis of the spec that this one is a part of, under which its traffic is reported. */
bt_axis bt_axis_parent(bt_axis axis);

/* The axis along which ZeRO shards all but the experts: the replicas, or HSDP's shard group. */
bt_axis bt_mesh_zero_axis(const bt_mesh *mesh);

int bt_mesh_ranks(const bt_mesh *mesh);

/* The size of this rank's group along `axis`, its index in that group, and the rank at an index. */
int bt_mesh_size(const bt_mesh *mesh, bt_axis axis);
int bt_mesh_index(const bt_mesh *mesh, bt_axis axis);
int bt_mesh_rank_at(const bt_mesh *mesh, bt_axis axis, int index);

/* How many of the group's ranks share a node. */
int bt_mesh_size_in_node(const bt_mesh *mesh, bt_axis axis);

bt_stream_id bt_mesh_stream(const bt_mesh *mesh, bt_axis axis);

/* The most SMs that a collective along the axis takes, or 0 for as many as NCCL likes. */
int bt_mesh_sms(const bt_mesh *mesh, bt_axis axis);

/* The number of model chunks (virtual stages) in the whole pipeline. They go to the stages
 * round-robin, or under ZB-V to the last stage and back. */
int bt_mesh_chunks(const bt_mesh *mesh);
int bt_mesh_chunk(const bt_mesh *mesh, int stage, int virtual_stage);
int bt_mesh_stage_of_chunk(const bt_mesh *mesh, int chunk);

typedef struct {
    char text[224];
} bt_mesh_name;

bt_mesh_name bt_mesh_text(const bt_mesh *mesh); /* data 4 x tensor 2, ZeRO 1 */

#endif
