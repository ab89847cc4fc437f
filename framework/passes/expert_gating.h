/* Gating at the source rank. Each choice sends a copy of its token, and the expert's output is
 * multiplied by its gate only once it is back, so neither a gate nor its gradient travels. That
 * sends least where rows are short and a token's experts seldom share a rank. It costs the
 * deduplication by rank and node, and the outputs have to be saved for the gates' gradient. */
#ifndef BT_PASSES_EXPERT_GATING_H
#define BT_PASSES_EXPERT_GATING_H

#include "ops/dispatch.h"

/* A direct hop with a row for each choice, and its plan, which the first dispatch makes. */
typedef struct {
    bt_dispatch_hop hop;
    bt_dispatch_plan *plan;
} bt_ungated_hop;

/* Replaces the tokens and choices that are in `moving`, by the experts' slots, with the rows that
 * arrive. `only_if` is as in bt_scatter_rows. */
void bt_dispatch_ungated(bt_graph *g, bt_ungated_hop by, bt_value *moving, bt_value only_if);

/* `node` is `own` with the tokens and choices that have arrived. The forward pass returns the
 * experts' outputs for this rank's choices, which the backward pass takes. */
bt_value bt_append_ungated_experts(bt_graph *g, bt_ungated_hop by, const bt_node *own,
                                   bt_node node);
void bt_append_ungated_experts_backward(bt_graph *g, bt_ungated_hop by, const bt_node *own,
                                        bt_node node, bt_value outputs);

#endif
