/* Which blocks each of a pipeline's model chunks gets, so that the chunks cost about the same. What
 * is outside the blocks, such as the embedding and the LM head, counts with its neighbour. */
#ifndef BT_PASSES_PIPELINE_BALANCE_H
#define BT_PASSES_PIPELINE_BALANCE_H

#include "comm/mesh.h"
#include "graph/graph.h"

typedef struct {
    /* A frozen model's follow the trained one's, and are cut apart unless there are as many. */
    int blocks, trained_blocks;
    int chunks;
    struct bt_block_load {
        double seconds; /* nominal, and in proportion to the micro-batch */
        double parameters;
        int chunk;
    } * loads;
} bt_stage_cut;

/* Of a pruned graph before any parallelism. The caller frees cut->loads either way. */
bool bt_stage_cut_measure(const bt_graph *g, bt_stage_cut *cut);
bool bt_stage_cut_copy(const bt_stage_cut *cut, bt_stage_cut *copy);

/* Each model needs a block for each chunk, or the cut is left as it was. False if memory runs out.
 */
bool bt_stage_cut_balance(bt_stage_cut *cut, const bt_mesh *mesh);

/* The block whose chunk runs the node. */
int bt_block_of_node(const bt_graph *g, const bt_node *node);

double bt_chunk_seconds(const bt_stage_cut *cut, int chunk);
int bt_chunk_blocks(const bt_stage_cut *cut, int chunk); /* of the trained model */

/* Whether the stage is the first, the last or the first that sends both ways, or has most of the
 * work, the parameters or the saved activations. Plans take the others to need no more than those.
 */
bool bt_stage_stands_out(const bt_stage_cut *cut, const bt_mesh *mesh, int stage);

#endif
