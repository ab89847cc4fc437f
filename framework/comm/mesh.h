/* How a job's ranks are arranged. Ranks are numbered with the tensor axis innermost, so that the
 * ranks that talk most are neighbours, and launchers that fill a node at a time keep them on one.
 */
#ifndef BT_COMM_MESH_H
#define BT_COMM_MESH_H

#include <stdbool.h>

typedef enum {
    BT_AXIS_TENSOR,
    BT_AXIS_CONTEXT,
    BT_AXIS_DATA,
    BT_AXIS_PIPELINE,
    BT_MESH_AXES,
    BT_AXIS_REPLICAS = BT_MESH_AXES, /* context and data together: they hold the same weights */
    BT_AXIS_EMBEDDING,               /* the first and last stage, which may share a table */
    BT_AXIS_EXPERT,                  /* neighbouring replicas that share the experts out */
    BT_AXIS_EXPERT_REPLICAS,         /* the replicas that hold the same experts */
    BT_AXIS_COUNT,
} bt_axis;

typedef struct bt_mesh {
    int sizes[BT_MESH_AXES];
    int rank;
    int zero;       /* the ZeRO stage along the replicas; 0 if there is only one */
    int interleave; /* the runs of blocks that each stage holds */
    int expert;     /* the size of that axis; 0 counts as 1 */
} bt_mesh;

#define BT_MESH_OF_ONE ((bt_mesh){.sizes = {1, 1, 1, 1}, .interleave = 1})

const char *bt_axis_name(bt_axis axis);
bool bt_axis_is_of_replicas(bt_axis axis);
int bt_mesh_ranks(const bt_mesh *mesh);

/* The ranks that lie along `axis` with this one, its place among them, and the rank at a place. */
int bt_mesh_size(const bt_mesh *mesh, bt_axis axis);
int bt_mesh_index(const bt_mesh *mesh, bt_axis axis);
int bt_mesh_rank_at(const bt_mesh *mesh, bt_axis axis, int index);

/* The pipeline's chunks are runs of blocks, dealt to the stages in turn. */
int bt_mesh_chunks(const bt_mesh *mesh);

typedef struct {
    char text[160];
} bt_mesh_name;

bt_mesh_name bt_mesh_text(const bt_mesh *mesh); /* data 4 x tensor 2, ZeRO 1 */

#endif
