/* Expert parallelism's all-to-alls. Their sizes depend on the routing, so the ranks first exchange
 * counts, which the host waits for. Every tensor has room for the worst routing: no token is
 * dropped. */
#ifndef BT_OPS_DISPATCH_H
#define BT_OPS_DISPATCH_H

#include "ops/ops.h"

/* One hop of the tokens of every rank of an expert group. */
typedef struct {
    bt_dispatch_group group;
    int64_t tokens, top_k; /* of a rank, before the first hop */
} bt_dispatch_hop;

typedef struct {
    bt_value places, counts;
} bt_dispatch_plan;

bt_dispatch_plan bt_plan_dispatch(bt_graph *g, bt_dispatch_group group, bt_value choices);
bt_value bt_combine_rows(bt_graph *g, bt_value rows, bt_value places);

/* `only_if` is BT_NONE, or an i32 on the host: where that is 0, the node does nothing. Estimates
 * take it to be 0. */
bt_value bt_scatter_rows(bt_graph *g, bt_value x, bt_value places, int64_t rows, bt_value only_if);
bool bt_node_is_conditional(const bt_node *node);

/* The same for a value [tokens, top k], of which each element is a row. */
bt_value bt_scatter_choices(bt_graph *g, bt_value x, bt_value places, int64_t rows);
bt_value bt_gather_choices(bt_graph *g, bt_value rows, bt_value places);

/* The tokens that a rank can have before the hop, and the rows that it can send and receive. */
int64_t bt_hop_tokens(bt_dispatch_hop hop);
int64_t bt_hop_departures(bt_dispatch_hop hop);
int64_t bt_hop_arrivals(bt_dispatch_hop hop);

/* Gives the counts that are sent and received, on the host. */
bt_value bt_exchange_counts(bt_graph *g, bt_dispatch_hop hop, bt_value counts);

/* Sends the rows there, or back. Rows of choices, in i32 or fp16, are negative past those that
 * arrive. */
bt_value bt_exchange_rows(bt_graph *g, bt_dispatch_hop hop, bt_value rows, bt_value counts,
                          bool back, bt_value only_if);

/* The choices of the rows that arrive by those counts at a rank with one expert: an fp32 column,
 * negative past them. */
bt_value bt_sole_expert_choices(bt_graph *g, bt_dispatch_hop hop, bt_value counts);

/* The hop of a node of `exchange_counts` or `all_to_all_rows`, and the group of `plan_dispatch`. */
bt_dispatch_hop bt_hop_of(const bt_node *node);
bt_dispatch_group bt_dispatch_group_of(const bt_node *node);

/* The rows that a rank expects to get in the hop, if its experts have `load` times the mean load:
 * from the other ranks, and with its own. */
typedef struct {
    double remote, all;
} bt_expected_rows;

bt_expected_rows bt_hop_expected_rows(bt_dispatch_hop hop, double load);
double bt_exchange_row_bytes(const bt_node *node);

#endif
