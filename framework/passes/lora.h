/* LoRA: trains a low-rank adapter for each linear layer, and freezes everything else. */
#ifndef BT_PASSES_LORA_H
#define BT_PASSES_LORA_H

#include "graph/graph.h"

/* Freezes the traced model's parameters. Each linear layer LAYER.weight within a block then works
 * as if that were weight + alpha / rank * LAYER.lora_b [outputs..., rank] * LAYER.lora_a
 * [rank, inputs...]. The change starts as zero. */
void bt_lora_adapt(bt_graph *g, int64_t rank, double alpha);

#endif
