/* The passes. Each rewrites the graph's nodes, and records a failure on the graph. */
#ifndef BT_PASSES_PASSES_H
#define BT_PASSES_PASSES_H

#include "runtime/program.h"

/* Activation checkpointing: what the backward pass recomputes instead of keeping. */
typedef enum { BT_RECOMPUTE_NONE, BT_RECOMPUTE_CHEAP, BT_RECOMPUTE_BLOCK } bt_recompute;

/* Dead-code elimination: removes the nodes, and the optional outputs, that no graph output depends
 * on. */
void bt_prune(bt_graph *g);

/* Recomputes forward nodes just before their backward users. Even BT_RECOMPUTE_NONE repeats the
 * norms in front of LoRA's adapters, and the post-norms within a block. */
void bt_recompute_forward(bt_graph *g, bt_recompute policy);

/* After that: recomputes a share of the bytes that are still saved, those first that cost least. */
void bt_recompute_share(bt_graph *g, const struct bt_mesh *mesh, double share);

/* Fuses residuals and activations into the epilogues of the kernels that make their operands. */
void bt_fuse(bt_graph *g, bool additions_only);

/* On a GPU: pads the heads and intermediate sizes that its fast bf16 kernels cannot take. */
void bt_pad_unaligned(bt_graph *g);

/* On a GPU in bf16, before bt_fuse(): makes a low-rank GEMM, such as LoRA's, a few more columns of
 * the GEMM that it is added to. */
void bt_fuse_low_rank(bt_graph *g);

/* Fuses RoPE and quantisation into the producers of their inputs, the two gradients of a low-rank
 * layer into one node, and slices into their concatenation. Nothing may shard, cut or convert the
 * graph afterwards. */
void bt_fuse_readers(bt_graph *g);

/* Before autodiff: joins QK norm, with its slices and concatenations, to the RoPE after it. */
void bt_fuse_qk_norm(bt_graph *g);

/* Before autodiff: makes one node of a sum of a sum over the neighbouring dims. */
void bt_merge_sums(bt_graph *g);

/* Has the backward pass recompute the element-wise work that is free within a generated kernel. */
void bt_recompute_in_regions(bt_graph *g);

/* Replaces element-wise nodes and reductions by generated kernels. */
void bt_find_regions(bt_graph *g, bt_target target);

/* Where the backward pass gets a weight's transposed fp8 copy from. */
typedef enum {
    BT_FP8_REQUANTIZE,
    BT_FP8_SAVE_TRANSPOSED,
    BT_FP8_SAVE_PLAIN, /* and transposes it: a pass more, but the quantisation can be hoisted */
} bt_fp8_weights;

/* Moves the large GEMMs to fp8. */
void bt_use_fp8(bt_graph *g, bt_fp8_weights weights);

/* While tracing: marks the frozen matrices from that parameter on that NF4 suits. Those are the
 * linear layers and experts whose inputs fill its blocks, but for routers and the head. */
void bt_choose_nf4(bt_graph *g, size_t first_io);

/* After sharding: makes those inputs of packed words, and unpacks them where they are read. */
void bt_use_nf4(bt_graph *g);

/* Loop-invariant code motion: what follows from the weights alone, such as their fp8 copies, is
 * made in a step's first micro-batch only, if keeping it costs no memory. */
void bt_hoist_invariants(bt_graph *g);

/* Has a step's first micro-batch overwrite the gradients that it would add to, so that neither it
 * reads them nor the update clears them. Marks those that it could as `overwritten`. */
void bt_overwrite_gradients(bt_graph *g);

/* Copies an output into its input's memory where that input outlives the output's producer. No pass
 * may reorder the nodes afterwards. */
void bt_insert_copies(bt_graph *g);

/* Assigns each value and workspace its memory. */
void bt_plan_memory(bt_program *program);

#endif
