#include "passes/expert_gating.h"

#include "blutrain/math.h"
#include "ops/experts.h"

static bt_value pack(bt_graph *g, bt_ungated_hop by, bt_value x, bt_value only_if)
{
    return bt_scatter_rows(g, x, by.plan->places, bt_hop_departures(by.hop), only_if);
}

static bt_value pack_choices(bt_graph *g, bt_ungated_hop by, bt_value x)
{
    return bt_scatter_choices(g, x, by.plan->places, bt_hop_departures(by.hop));
}

static bt_value exchange(bt_graph *g, bt_ungated_hop by, bt_value rows, bool back)
{
    return bt_exchange_rows(g, by.hop, rows, by.plan->counts, back, BT_NONE);
}

/* A rank with one expert needs only the counts to know the choices. */
void bt_dispatch_ungated(bt_graph *g, bt_ungated_hop by, bt_value *moving, bt_value only_if)
{
    bt_value *x = &moving[BT_EXPERTS_X], *choices = &moving[BT_EXPERTS_CHOICES];
    const bool sends_choices = by.hop.group.rank_experts > 1;
    if (*choices)
        *by.plan = bt_plan_dispatch(g, by.hop.group, *choices);
    if (*x)
        *x = pack(g, by, *x, only_if);
    if (*choices && sends_choices)
        *choices = pack_choices(g, by, bt_cast(g, *choices, BT_F16));
    if (*choices)
        by.plan->counts = bt_exchange_counts(g, by.hop, by.plan->counts);
    if (*x)
        *x = bt_exchange_rows(g, by.hop, *x, by.plan->counts, false, only_if);
    if (*choices)
        *choices = bt_cast(g,
                           sends_choices ? exchange(g, by, *choices, false)
                                         : bt_sole_expert_choices(g, by.hop, by.plan->counts),
                           BT_I32);
}

static bt_value times_gates(bt_graph *g, bt_ungated_hop by, const bt_node *own, bt_value rows)
{
    const bt_value gates = pack_choices(g, by, own->in[BT_EXPERTS_GATES]);
    return bt_cast(g, bt_multiply(g, rows, gates), bt_dtype_of(g, rows));
}

/* Appends the node with gates of 1, and brings back its first output. */
static bt_value run_experts(bt_graph *g, bt_ungated_hop by, bt_node node)
{
    const int64_t rows = bt_hop_arrivals(by.hop);
    const bt_shape column = bt_shape_of(g, node.in[BT_EXPERTS_CHOICES]);
    node.in[BT_EXPERTS_GATES] = bt_full(g, BT_F32, column, 1);
    node.out[0] = bt_value_create(g, *bt_type_of(g, node.in[BT_EXPERTS_X]));
    if (node.op == &bt_op_experts_backward)
        node.out[BT_EXPERTS_GATES] = bt_value_create(g, (bt_type){BT_F32, column});
    bt_experts_set_density(&node, (double)(by.hop.tokens * by.hop.top_k * by.hop.group.ranks) /
                                      (double)rows);
    bt_graph_append(g, node);
    return exchange(g, by, node.out[0], true);
}

bt_value bt_append_ungated_experts(bt_graph *g, bt_ungated_hop by, const bt_node *own, bt_node node)
{
    const bt_value outputs = run_experts(g, by, node);
    bt_graph_redirect(g, bt_combine_rows(g, times_gates(g, by, own, outputs), by.plan->places),
                      own->out[0]);
    return outputs;
}

void bt_append_ungated_experts_backward(bt_graph *g, bt_ungated_hop by, const bt_node *own,
                                        bt_node node, bt_value outputs)
{
    const bt_value dy = pack(g, by, own->in[BT_EXPERTS_DY], BT_NONE);
    if (own->out[BT_EXPERTS_GATES]) {
        const bt_value sums = bt_sum(g, bt_multiply(g, bt_cast(g, dy, BT_F32), outputs), -1, true);
        bt_graph_redirect(g, bt_gather_choices(g, sums, by.plan->places),
                          own->out[BT_EXPERTS_GATES]);
    }
    node.in[BT_EXPERTS_DY] = exchange(g, by, times_gates(g, by, own, dy), false);
    bt_graph_redirect(g, bt_combine_rows(g, run_experts(g, by, node), by.plan->places),
                      own->out[0]);
}
