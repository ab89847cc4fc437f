/* LoRA (Hu et al.), as a rewrite of the forward graph. It freezes every parameter, and makes each
 * adapted matrix work as W + scale * B A, where B starts as zero. */
#ifndef BT_PASSES_LORA_H
#define BT_PASSES_LORA_H

#include "graph/graph.h"

enum { BT_LORA_MODULES_MAX = 8 };

/* One pair of A and B. A packed matrix, such as QKV, has one for each module that is packed in it,
 * which covers a range of its second dim. */
typedef struct {
    char name[48];        /* within the layer's scope; empty in the first release's form */
    int64_t first, count; /* both 0 for the whole matrix */
    int64_t rank;
} bt_lora_module;

/* The parameters "lora_a" [rank, inputs...] and "lora_b" [outputs..., rank]. Those of experts have
 * the experts as one more dim in front. */
bt_name bt_lora_parameter_name(const bt_graph_io *weight, const bt_lora_module *module,
                               const char *leaf);

typedef struct {
    double scale, dropout;
    /* Writes the weight's modules in the order of their ranges, and returns their number. */
    int (*modules_of)(void *context, bt_graph *g, const bt_graph_io *weight, bool is_linear,
                      bt_lora_module *modules);
    void *context;
} bt_lora;

/* It adapts the nodes and parameters that were added from these indices on, within blocks. */
void bt_lora_adapt(bt_graph *g, size_t first_node, size_t first_io, const bt_lora *lora);

#endif
