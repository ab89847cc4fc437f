/* How the ranks hold a bucket's matrix, and the collectives that make it whole for an optimizer: on
 * every rank, or on one owner. */
#ifndef BT_TRAIN_MATRIX_LAYOUT_H
#define BT_TRAIN_MATRIX_LAYOUT_H

#include "passes/layout.h"
#include "state/store.h"

typedef struct {
    const bt_mesh *mesh;
    bt_axis replicas;
    bool is_sharded; /* by ZeRO */
    bt_dtype dtype;
    bt_shape part;  /* of this tensor rank, after ZeRO's all-gather */
    bt_shape whole; /* of all tensor ranks; under expert parallelism, of this rank's experts */
    bt_layout layout;
} bt_matrix_layout;

bt_matrix_layout bt_matrix_layout_of(const bt_store *store, const bt_bucket *bucket);

/* From this rank's flat shard to the whole matrix on every rank, and back. */
bt_value bt_matrix_gather(bt_graph *g, const bt_matrix_layout *m, bt_value shard);
bt_value bt_matrix_shard(bt_graph *g, const bt_matrix_layout *m, bt_value matrix);

/* The ranks that hold a shard or a replica of the matrix, and this rank's place among them. */
int bt_matrix_holders(const bt_matrix_layout *m);
int bt_matrix_holder_index(const bt_matrix_layout *m);

/* Of `count` matrices of one layout, at most one for each holder, gives each holder the one of its
 * index, whole. A holder past the count gets a matrix that means nothing, and must hand it to
 * bt_matrices_from_owners, so that its collectives are not pruned. It overwrites `shards`. */
bt_value bt_matrices_to_owners(bt_graph *g, const bt_matrix_layout *m, bt_value *shards, int count);

/* The way back, which bt_matrix_arrive finishes for each matrix when it is needed. Among replicas,
 * all the matrices would otherwise be whole at once. */
void bt_matrices_from_owners(bt_graph *g, const bt_matrix_layout *m, bt_value own, int count,
                             bt_value *pending);
bt_value bt_matrix_arrive(bt_graph *g, const bt_matrix_layout *m, bt_value pending);

#endif
