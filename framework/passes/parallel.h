/* The parallelism passes, which turn one device's graph into one rank's. They follow autodiff, so
 * that no collective needs a gradient rule. Each records a failure on the graph. */
#ifndef BT_PASSES_PARALLEL_H
#define BT_PASSES_PARALLEL_H

#include "comm/mesh.h"
#include "graph/usage.h"
#include "passes/passes.h"
#include "passes/pipeline_balance.h"

/* What a model chunk sends and receives. The first chunk receives no activation and sends no
 * gradient; the last, the reverse. */
typedef enum {
    BT_ACTIVATION_IN,
    BT_ACTIVATION_OUT,
    BT_GRADIENT_IN,
    BT_GRADIENT_OUT,
    BT_BOUNDARY_COUNT,
} bt_boundary;

const char *bt_boundary_name(bt_boundary boundary);

/* Pipeline parallelism: keeps the nodes, inputs and outputs of one model chunk. */
void bt_cut_chunk(bt_graph *g, const bt_stage_cut *cut, int chunk);

/* How tensor parallelism's collectives are cut up, to overlap them with their GEMMs. Where a
 * micro-batch has too few sequences for that, the ranks shard each in several blocks. */
typedef struct {
    int chunks, sequence_blocks;
} bt_token_chunks;

/* Before the pipeline's cut, since the stages must agree. */
bt_token_chunks bt_choose_token_chunks(bt_graph *g, const bt_mesh *mesh);

/* Data, context, tensor and sequence parallelism: shards values by their roles, and adds the
 * collectives that ops then need. Gradients and other accumulators are left as partial sums. */
void bt_shard(bt_graph *g, const bt_mesh *mesh, int sequence_blocks);

/* Context parallelism where the heads are too few for Ulysses alone. */
void bt_gather_keys(bt_graph *g, const bt_mesh *mesh);

/* Expert parallelism: keeps only this rank's experts, and exchanges tokens with the ranks that have
 * the others. If the job `recomputes`, the backward pass dispatches the tokens again instead of
 * saving them, where the traffic then stays under that of a row for each choice. */
void bt_shard_experts(bt_graph *g, const bt_mesh *mesh, bool recomputes);

/* Makes a graph for twice the batch, whose halves hide each other's expert exchanges. */
void bt_double_batch(bt_graph *g);

/* ZeRO 2 shards each matrix's gradient among the replicas, and ZeRO 3 (FSDP) the matrix too. */
void bt_shard_storage(bt_graph *g, const bt_mesh *mesh);

/* Where they are reduced in bf16, GEMMs round their weight gradients, which saves a pass over each.
 */
void bt_round_gradients_in_gemms(bt_graph *g, const bt_mesh *mesh);

/* In a pipeline's last chunk, the forward segment goes on through the backward pass of the loss,
 * the LM head and the final norm. It then stashes only the last block's gradient, and not the
 * head's, which ZeRO 2 and 3 would keep whole. No compute hides that one's reduce-scatter. */
void bt_finish_head_in_forward(bt_graph *g);

/* The backward pass needs no chunks where weight gradients can hide its collectives. */
void bt_chunk_tokens(bt_graph *g, int chunks, bool in_backward);

/* Adds the replicas' collectives of a step's first and last micro-batch. */
void bt_synchronise_replicas(bt_graph *g, const bt_mesh *mesh);

/* For a pipeline, traces either kind for a chunk's compiled graph as a graph of its own. */
void bt_trace_replica_collectives(bt_graph *g, const bt_graph *of_chunk, const bt_mesh *mesh,
                                  int chunk, bool gathers);

/* Gives the experts' weight gradients nodes of their own, which ZB-V can put off. */
void bt_split_expert_gradients(bt_graph *g);

/* The remaining passes fix the order of the nodes. `budget` is the bytes that one may hold ahead of
 * time. */
void bt_split_segments(bt_graph *g, bool defers_weight_gradients, size_t stash_margin);
void bt_form_buckets(bt_graph *g, const bt_mesh *mesh, double budget);
void bt_schedule_streams(bt_graph *g, const bt_mesh *mesh, double budget);

/* Fails a stage's graph unless its segments are in order, and each boundary tensor is read or made
 * in the segment of its transfer. Either fault would silently send a stale gradient. */
void bt_verify_segments(bt_graph *g);

/* By node: whether it is a weight gradient's GEMM, or comes of one. The caller frees the array;
 * NULL fails the graph. */
bool *bt_find_weight_gradients(bt_graph *g);

/* Clears the flags of those weight gradients' `gemms` that a stash has no room to put off. The
 * `movable` nodes recompute for those GEMMs alone. */
void bt_fit_weight_gradients(bt_graph *g, const bt_usage *usage, const bool *movable, size_t margin,
                             bool *gemms);

bool bt_node_gathers_weights(const bt_node *node);

#endif
