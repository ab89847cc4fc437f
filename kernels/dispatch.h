/* Expert parallelism's side of an all-to-all: which ranks get each token, and the packing of their
 * rows. A token goes once to a rank, however many of its experts are there. */
#ifndef BT_KERNELS_DISPATCH_H
#define BT_KERNELS_DISPATCH_H

#include "kernels/launch.h"

enum { BT_NOT_SENT = -1, BT_DISPATCH_PIECE = 512 };

/* A group that spans nodes takes two hops, so that a token crosses the network once for each node.
 * It enters a node at the rank of its best expert there, which passes it on. */
typedef enum { BT_HOP_DIRECT, BT_HOP_TO_NODES, BT_HOP_IN_NODE } bt_hop;

/* What a row belongs to. A token's gates can travel with it, all k to each of its ranks. Or each
 * has a row of its own, and goes only where its choice does. Those rows come in the order of the
 * choices that arrive with the tokens, so the receiver finds them by a plan of its own. */
typedef enum { BT_ROWS_OF_TOKENS, BT_ROWS_OF_CHOICES, BT_ROWS_OF_ARRIVED_CHOICES } bt_dispatch_rows;

typedef struct {
    bt_hop hop;
    int32_t ranks, node_ranks, own_rank, rank_experts;
    bt_dispatch_rows rows;
} bt_dispatch_group;

/* The ranks that the hop can reach: all, or those of this node. */
BT_INLINE int32_t bt_hop_ranks(const bt_dispatch_group *group)
{
    return group->hop == BT_HOP_IN_NODE ? group->node_ranks : group->ranks;
}

/* Which of those a token goes to for an expert, if no earlier choice has decided it. */
BT_INLINE int32_t bt_expert_destination(const bt_dispatch_group *group, int32_t expert)
{
    const int32_t rank = expert / group->rank_experts;
    const bool is_here = rank / group->node_ranks == group->own_rank / group->node_ranks;
    if (group->hop == BT_HOP_IN_NODE)
        return is_here ? rank % group->node_ranks : BT_NOT_SENT;
    return group->hop == BT_HOP_TO_NODES && is_here ? group->own_rank : rank;
}

/* The destination of a choice's row, or BT_NOT_SENT. A token has a row only at its first choice for
 * each destination. A negative choice is none. */
BT_INLINE int32_t bt_choice_destination(const bt_dispatch_group *group, const int32_t *choices,
                                        int choice)
{
    if (choices[choice] < 0)
        return BT_NOT_SENT;
    const int32_t span =
        group->rank_experts * (group->hop == BT_HOP_TO_NODES ? group->node_ranks : 1);
    int first = 0;
    while (choices[first] < 0 || choices[first] / span != choices[choice] / span)
        first++;
    const int32_t destination = bt_expert_destination(group, choices[first]);
    const bool has_row = group->rows == BT_ROWS_OF_TOKENS ? first == choice
                         : group->rows == BT_ROWS_OF_CHOICES
                             ? true
                             : destination == group->own_rank % bt_hop_ranks(group);
    return has_row ? destination : BT_NOT_SENT;
}

/* Sorts the rows by destination, stably. */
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
