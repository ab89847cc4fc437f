/* The passes. Each rewrites the graph's nodes, and records a failure on the graph. */
#ifndef BT_PASSES_PASSES_H
#define BT_PASSES_PASSES_H

#include "runtime/program.h"

/* Activation checkpointing: what the backward pass recomputes instead of keeping. */
typedef enum { BT_RECOMPUTE_NONE, BT_RECOMPUTE_CHEAP, BT_RECOMPUTE_BLOCK } bt_recompute;

/* Dead-code elimination: removes the nodes, and the optional outputs, that no graph output depends
 * on. */
void bt_prune(bt_graph *g);

/* Recomputes forward nodes just before their backward users. Under LoRA, even BT_RECOMPUTE_NONE
 * repeats the norms in front of the adapters. */
void bt_recompute_forward(bt_graph *g, bt_recompute policy);

/* Fuses residuals and activations into the epilogues of the kernels that make their operands. */
void bt_fuse(bt_graph *g, bool additions_only);

/* On a GPU in bf16, before bt_fuse(): makes a low-rank GEMM, such as LoRA's, a few more columns of
 * the GEMM that it is added to. */
void bt_fuse_low_rank(bt_graph *g);

/* Fuses RoPE and quantisation into the producers of their inputs. Nothing may shard, cut or convert
 * the graph afterwards. */
void bt_fuse_readers(bt_graph *g);

/* Before autodiff: joins QK norm, with its slices and concatenations, to the RoPE after it. */
void bt_fuse_qk_norm(bt_graph *g);

/* Has the backward pass recompute the element-wise work that is free within a generated kernel. */
void bt_recompute_in_regions(bt_graph *g);

/* Replaces element-wise nodes and reductions by generated kernels. */
void bt_find_regions(bt_graph *g, bt_target target);

/* Moves the large GEMMs to fp8. Without `keeps_weights`, the backward pass quantises the weights
 * again instead of saving the copies. */
void bt_use_fp8(bt_graph *g, bool keeps_weights);

/* While tracing: marks the frozen matrices from that parameter on that NF4 suits. Those are the
 * linear layers and experts whose inputs fill its blocks, but for routers and the head. */
void bt_choose_nf4(bt_graph *g, size_t first_io);

/* After sharding: makes those inputs of packed words, and unpacks them where they are read. */
void bt_use_nf4(bt_graph *g);

/* Assigns each value and workspace its memory. */
void bt_plan_memory(bt_program *program);

#endif
