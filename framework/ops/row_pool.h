/* Saves the rows that arrive at an expert rank for the backward pass. Room for each layer's worst
 * routing would grow with the group, so the layers share one pool, and each takes what it needs. A
 * rank is seldom the busiest in many layers, which lets the pool be small.
 *
 * When a layer's rows do not fit, they and those of the later layers are evicted, on all ranks of
 * the group, and the backward pass dispatches them again. */
#ifndef BT_OPS_ROW_POOL_H
#define BT_OPS_ROW_POOL_H

#include "ops/dispatch.h"

/* A pool has room for so many times the mean load. */
#define BT_ROW_POOL_LOAD 1.75

/* Initialise the first two members. */
typedef struct {
    int64_t bytes, layers;

    int64_t saved;                 /* the layers so far */
    bt_value words, entry;         /* the pool, and where the last layer is in it */
    bt_value evicted, all_evicted; /* how many layers are: here, and on each rank */
} bt_row_pool;

typedef struct {
    bt_value entry;
    int64_t layer;
} bt_pooled_rows;

/* Of the rows that came by that hop, with those counts. */
bt_pooled_rows bt_pool_rows(bt_graph *g, bt_row_pool *pool, bt_dispatch_hop hop, bt_value rows,
                            bt_value counts);

/* A flag on the host, which is the same on all ranks. `hop` is any that reaches them all. */
bt_value bt_rows_were_evicted(bt_graph *g, bt_row_pool *pool, bt_dispatch_hop hop,
                              bt_pooled_rows pooled);

/* Gives the pool's rows, or under that flag `arrived`. */
bt_value bt_unpool_rows(bt_graph *g, const bt_row_pool *pool, bt_dispatch_hop hop,
                        bt_pooled_rows pooled, bt_value flag, bt_value arrived);

/* How many rows a node of `pool_rows` or `unpool_rows` copies at the mean load. */
int64_t bt_pooled_mean_rows(const bt_node *node);

enum { BT_POOL_ROWS_COUNTS = 1 }; /* among the operands of `pool_rows` */

#endif
