/* Expert parallelism's side of an all-to-all: which ranks get each token, and the packing of their
 * rows. A token goes once to a rank, however many of its experts are there. */
#ifndef BT_KERNELS_DISPATCH_H
#define BT_KERNELS_DISPATCH_H

#include "kernels/launch.h"

enum { BT_NOT_SENT = -1, BT_DISPATCH_PIECE = 512 };

/* A group that spans nodes takes two hops, so that a token crosses the network once for each node.
 * It enters a node at the rank of its best expert there, which passes it on. */
typedef enum { BT_HOP_DIRECT, BT_HOP_TO_NODES, BT_HOP_IN_NODE } bt_hop;

typedef struct {
    bt_hop hop;
    int32_t ranks, node_ranks, own_rank, rank_experts;
} bt_dispatch_group;

/* The ranks that the hop can reach: all, or those of this node. */
BT_INLINE int32_t bt_hop_ranks(const bt_dispatch_group *group)
{
    return group->hop == BT_HOP_IN_NODE ? group->node_ranks : group->ranks;
}

/* Which of those a token's choice takes it to; BT_NOT_SENT if none, or if an earlier choice does. A
 * negative choice is none. */
BT_INLINE int32_t bt_choice_destination(const bt_dispatch_group *group, const int32_t *choices,
                                        int choice)
{
    const int32_t node_experts = group->rank_experts * group->node_ranks, expert = choices[choice];
    const int32_t span = group->hop == BT_HOP_TO_NODES ? node_experts : group->rank_experts;
    for (int earlier = 0; earlier < choice; earlier++)
        if (choices[earlier] / span == expert / span)
            return BT_NOT_SENT;
    const int32_t rank = expert / group->rank_experts;
    const bool is_here = expert / node_experts == group->own_rank / group->node_ranks;
    if (expert < 0 || (group->hop == BT_HOP_IN_NODE && !is_here))
        return BT_NOT_SENT;
    return group->hop == BT_HOP_IN_NODE               ? rank % group->node_ranks
           : group->hop == BT_HOP_TO_NODES && is_here ? group->own_rank
                                                      : rank;
}

/* Sorts the tokens by destination, stably. */
typedef struct {
    bt_dispatch_group group;
    int64_t tokens, top_k;
    const int32_t *choices; /* [tokens, top_k] */
    int32_t *places;        /* [tokens, top_k]: the choice's row, or BT_NOT_SENT */
    int32_t *counts;        /* [bt_hop_ranks()] */
} bt_plan_dispatch_args;

BT_INLINE size_t bt_plan_dispatch_workspace(const bt_plan_dispatch_args *args)
{
    return (size_t)(bt_hop_ranks(&args->group) * bt_ceil_div(args->tokens, BT_DISPATCH_PIECE)) *
           sizeof(int32_t);
}

/* Copies each token to its rows. `row_bytes` is even. */
typedef struct {
    int64_t tokens, top_k, row_bytes;
    const int32_t *places;
    const void *x;
    void *rows;
} bt_scatter_rows_args;

/* y[t] = addend[t] + the sum of token t's rows, in the order of its choices. */
typedef struct {
    bt_real type;
    int64_t tokens, top_k, width;
    const int32_t *places;
    const void *rows, *addend;
    void *y;
} bt_combine_rows_args;

#endif
