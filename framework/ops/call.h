/* A node with memory behind its values: what an op's `run` and `workspace` are given. */
#ifndef BT_OPS_CALL_H
#define BT_OPS_CALL_H

#include "comm/group.h"
#include "graph/graph.h"
#include "kernels/kernels.h"
#include "tensor/tensor.h"

/* While memory is planned there is no device, and a pointer only tells that its value is there. */
struct bt_call {
    const bt_graph *graph;
    const bt_node *node;
    void *in[BT_INPUT_SLOTS], *out[BT_MAX_OUTPUTS];
    bt_real type; /* of the signature's tensors that name no dtype */
    bool tf32;
    bt_target target;
    const bt_kernels *kernels;
    bt_launch launch;
    const bt_groups *groups;
    const bt_generated *generated; /* the graph's, and where each is loaded */
    void *const *entries;
    const bt_rope_table *rope_tables;
};

/* All but the pointers and the device. */
bt_call bt_call_describe(const bt_graph *g, const bt_node *node, bt_target target);

/* The bytes that the op asks for. */
size_t bt_call_workspace(bt_call call);

#define BT_LAUNCH(call, kernel, args) ((call)->kernels->kernel((args), &(call)->launch))

static inline int64_t bt_size(const bt_call *call, char letter)
{
    return bt_node_extent(call->node, letter);
}

#endif
