#include "ops/dispatch.h"

#include <math.h>

#include "blutrain/math.h"
#include "ops/collective.h"

enum { PLAN_DESTINATIONS, PLAN_GROUP };
enum { SOLE_ROWS, SOLE_EXPERT };
enum { IN_CONDITION = 2 }; /* of scatter_rows and all_to_all_rows */
enum { EXCHANGE_GROUP = BT_COLLECTIVE_AXIS + 1 };
enum { HOP, RANKS, NODE_RANKS, OWN_RANK, RANK_EXPERTS, ROWS, TOKENS, TOP_K, BACK };

#define GROUP_ATTRIBUTES                                                                           \
    "hop:integer ranks:integer node_ranks:integer own_rank:integer rank_experts:integer "          \
    "rows:integer"
#define EXCHANGE_ATTRIBUTES                                                                        \
    "axis:integer " GROUP_ATTRIBUTES " tokens:integer top_k:integer back:integer"

static void write_group(bt_attribute *to, bt_dispatch_group group)
{
    to[HOP].integer = group.hop;
    to[RANKS].integer = group.ranks;
    to[NODE_RANKS].integer = group.node_ranks;
    to[OWN_RANK].integer = group.own_rank;
    to[RANK_EXPERTS].integer = group.rank_experts;
    to[ROWS].integer = group.rows;
}

bt_dispatch_group bt_dispatch_group_of(const bt_node *node)
{
    const bt_attribute *from =
        node->attributes + (node->op == &bt_op_plan_dispatch ? PLAN_GROUP : EXCHANGE_GROUP);
    return (bt_dispatch_group){
        (bt_hop)from[HOP].integer,           (int32_t)from[RANKS].integer,
        (int32_t)from[NODE_RANKS].integer,   (int32_t)from[OWN_RANK].integer,
        (int32_t)from[RANK_EXPERTS].integer, (bt_dispatch_rows)from[ROWS].integer};
}

bt_dispatch_hop bt_hop_of(const bt_node *node)
{
    const bt_attribute *from = node->attributes + EXCHANGE_GROUP;
    return (bt_dispatch_hop){bt_dispatch_group_of(node), from[TOKENS].integer, from[TOP_K].integer};
}

static bt_plan_dispatch_args plan_args(const bt_call *call)
{
    return (bt_plan_dispatch_args){bt_dispatch_group_of(call->node),
                                   bt_size(call, 'A'),
                                   bt_size(call, 'k'),
                                   call->in[0],
                                   call->out[0],
                                   call->out[1]};
}

static bt_fault run_plan(const bt_call *call)
{
    const bt_plan_dispatch_args args = plan_args(call);
    return BT_LAUNCH(call, plan_dispatch, &args);
}

static size_t plan_workspace(const bt_call *call)
{
    const bt_plan_dispatch_args args = plan_args(call);
    return bt_plan_dispatch_workspace(&args);
}

const bt_op bt_op_plan_dispatch = {
    .name = "plan_dispatch",
    .signature = "Ak:i32 -> Ak:i32, n:i32",
    .attributes = "n:dim " GROUP_ATTRIBUTES,
    .unsplit = "Akn",
    .run = run_plan,
    .workspace = plan_workspace,
};

double bt_exchange_row_bytes(const bt_node *node)
{
    return (double)bt_node_extent(node, 'w') * (double)bt_dtype_bytes(node->shared_dtype);
}

bool bt_node_is_conditional(const bt_node *node)
{
    return (node->op == &bt_op_scatter_rows || node->op == &bt_op_all_to_all_rows) &&
           node->in[IN_CONDITION];
}

static bool is_skipped(const bt_call *call)
{
    return call->in[IN_CONDITION] && !*(const int32_t *)call->in[IN_CONDITION];
}

static bt_fault run_scatter(const bt_call *call)
{
    const bt_scatter_rows_args args = {
        bt_size(call, 'A'), bt_size(call, 'k'), (int64_t)bt_exchange_row_bytes(call->node),
        call->in[1],        call->in[0],        call->out[0]};
    return is_skipped(call) ? NULL : BT_LAUNCH(call, scatter_rows, &args);
}

const bt_op bt_op_scatter_rows = {
    .name = "scatter_rows",
    .signature = "Aw, Ak:i32, :i32? -> rw",
    .attributes = "r:dim",
    .any_dtype = true,
    .unsplit = "Awkr",
    .run = run_scatter,
};

static bt_fault run_combine(const bt_call *call)
{
    const bt_combine_rows_args args = {
        call->type,  bt_size(call, 'A'), bt_size(call, 'k'),       bt_size(call, 'w'),
        call->in[1], call->in[0],        call->in[BT_RESIDUAL(0)], call->out[0]};
    return BT_LAUNCH(call, combine_rows, &args);
}

const bt_op bt_op_combine_rows = {
    .name = "combine_rows",
    .signature = "rw, Ak:i32 -> Aw",
    .accumulates = BT_BIT(0),
    .unsplit = "Awkr",
    .run = run_combine,
};

static bt_axis axis_of(const bt_call *call)
{
    return (bt_axis)call->node->attributes[BT_COLLECTIVE_AXIS].integer;
}

static bt_fault run_counts(const bt_call *call)
{
    return BT_COLLECTIVE(call->groups, exchange_counts, axis_of(call), &call->launch, call->in[0],
                         call->launch.workspace, call->out[0]);
}

static size_t counts_workspace(const bt_call *call)
{
    return (size_t)bt_size(call, 'n') * sizeof(int32_t);
}

const bt_op bt_op_exchange_counts = {
    .name = "exchange_counts",
    .signature = "n:i32 -> 2n:i32",
    .attributes = EXCHANGE_ATTRIBUTES,
    .communicates = true,
    .on_host = BT_BIT(0),
    .run = run_counts,
    .workspace = counts_workspace,
};

static const int32_t *counts_of(const bt_call *call, bool received)
{
    const bool back = call->node->attributes[EXCHANGE_GROUP + BACK].integer;
    return (const int32_t *)call->in[1] + (received != back) * bt_size(call, 'n');
}

static bt_fault run_rows(const bt_call *call)
{
    if (is_skipped(call))
        return NULL;
    return BT_COLLECTIVE(call->groups, all_to_all_rows, axis_of(call), &call->launch, call->in[0],
                         counts_of(call, false), call->out[0], counts_of(call, true),
                         (size_t)bt_exchange_row_bytes(call->node));
}

/* The bits of an fp32 -1 are a negative i32, and those of a bf16 -1 are an fp16 below -1. */
static bt_fault mark_unused_rows(const bt_call *call)
{
    const bt_dtype dtype = call->node->shared_dtype;
    int64_t used = 0;
    for (int64_t rank = 0; rank < bt_size(call, 'n'); rank++)
        used += counts_of(call, true)[rank] * bt_size(call, 'w');
    const bt_fill_args rest = {dtype == BT_F16 ? BT_REAL_BF16 : BT_REAL_F32,
                               bt_size(call, 's') * bt_size(call, 'w') - used, .mean = -1,
                               .y = (char *)call->out[0] + (size_t)used * bt_dtype_bytes(dtype)};
    return !bt_dtype_is_native(dtype) && rest.count > 0 ? BT_LAUNCH(call, fill, &rest) : NULL;
}

const bt_op bt_op_all_to_all_rows = {
    .name = "all_to_all_rows",
    .signature = "rw, 2n:i32, :i32? -> sw",
    .attributes = EXCHANGE_ATTRIBUTES,
    .communicates = true,
    .any_dtype = true,
    .run = run_rows,
    .after = mark_unused_rows,
};

static bt_fault run_sole_expert(const bt_call *call)
{
    const int32_t *received = (const int32_t *)call->in[0] + bt_size(call, 'n');
    bt_fill_args used = {BT_REAL_F32, .mean = (float)call->node->attributes[SOLE_EXPERT].integer,
                         .y = call->out[0]};
    for (int64_t rank = 0; rank < bt_size(call, 'n'); rank++)
        used.count += received[rank];
    const bt_fill_args rest = {BT_REAL_F32, bt_size(call, 's') - used.count, .mean = -1,
                               .y = (float *)call->out[0] + used.count};
    const bt_fault fault = used.count > 0 ? BT_LAUNCH(call, fill, &used) : NULL;
    return fault || rest.count == 0 ? fault : BT_LAUNCH(call, fill, &rest);
}

const bt_op bt_op_sole_expert_choices = {
    .name = "sole_expert_choices",
    .signature = "2n:i32 -> s1:f32",
    .attributes = "s:dim expert:integer",
    .unsplit = "ns",
    .run = run_sole_expert,
};

bt_value bt_sole_expert_choices(bt_graph *g, bt_dispatch_hop hop, bt_value counts)
{
    bt_node node = {&bt_op_sole_expert_choices, .in = {counts}};
    node.attributes[SOLE_ROWS].dim = (bt_dim){bt_hop_arrivals(hop), BT_ROLE_BATCH};
    node.attributes[SOLE_EXPERT].integer = hop.group.own_rank;
    return bt_emit(g, node).out[0];
}

bt_dispatch_plan bt_plan_dispatch(bt_graph *g, bt_dispatch_group group, bt_value choices)
{
    bt_node node = {&bt_op_plan_dispatch, .in = {choices}};
    node.attributes[PLAN_DESTINATIONS].dim = (bt_dim){bt_hop_ranks(&group), BT_ROLE_NONE};
    write_group(node.attributes + PLAN_GROUP, group);
    node = bt_emit(g, node);
    return (bt_dispatch_plan){node.out[0], node.out[1]};
}

bt_value bt_scatter_rows(bt_graph *g, bt_value x, bt_value places, int64_t rows, bt_value only_if)
{
    return bt_emit(g, (bt_node){&bt_op_scatter_rows, .in = {x, places, only_if},
                                .attributes = {{.dim = {rows, BT_ROLE_BATCH}}}})
        .out[0];
}

bt_value bt_combine_rows(bt_graph *g, bt_value rows, bt_value places)
{
    return bt_emit(g, (bt_node){&bt_op_combine_rows, .in = {rows, places}}).out[0];
}

static bt_value as_column(bt_graph *g, bt_value x)
{
    const int64_t count = bt_shape_elements(&bt_type_of(g, x)->shape);
    return bt_reshape(g, x, BT_DIMS({count, BT_ROLE_BATCH}, {1, BT_ROLE_NONE}));
}

bt_value bt_scatter_choices(bt_graph *g, bt_value x, bt_value places, int64_t rows)
{
    x = as_column(g, x);
    return bt_scatter_rows(g, x, as_column(g, places), rows, BT_NONE);
}

bt_value bt_gather_choices(bt_graph *g, bt_value rows, bt_value places)
{
    return bt_reshape(g, bt_combine_rows(g, rows, as_column(g, places)), bt_shape_of(g, places));
}

int64_t bt_hop_tokens(bt_dispatch_hop hop)
{
    return hop.tokens *
           (hop.group.hop == BT_HOP_IN_NODE ? hop.group.ranks - hop.group.node_ranks + 1 : 1);
}

int64_t bt_hop_departures(bt_dispatch_hop hop)
{
    const int32_t destinations =
        bt_hop_ranks(&hop.group) / (hop.group.hop == BT_HOP_TO_NODES ? hop.group.node_ranks : 1);
    return bt_hop_tokens(hop) *
           (hop.group.rows == BT_ROWS_OF_TOKENS ? BT_MIN(hop.top_k, destinations) : hop.top_k);
}

/* A token chooses an expert at most once. */
int64_t bt_hop_arrivals(bt_dispatch_hop hop)
{
    const int32_t experts =
        hop.group.rank_experts * (hop.group.hop == BT_HOP_TO_NODES ? hop.group.node_ranks : 1);
    return hop.tokens * (hop.group.rows == BT_ROWS_OF_TOKENS ? 1 : BT_MIN(hop.top_k, experts)) *
           (hop.group.ranks - (hop.group.hop == BT_HOP_TO_NODES ? hop.group.node_ranks - 1 : 0));
}

static bt_node exchange_node(const bt_op *op, bt_dispatch_hop hop, bool back)
{
    bt_node node = {.op = op};
    bt_attribute *own = node.attributes + EXCHANGE_GROUP;
    node.attributes[BT_COLLECTIVE_AXIS].integer =
        hop.group.hop == BT_HOP_IN_NODE ? BT_AXIS_EXPERT_NODE : BT_AXIS_EXPERT;
    write_group(own, hop.group);
    own[TOKENS].integer = hop.tokens;
    own[TOP_K].integer = hop.top_k;
    own[BACK].integer = back;
    return node;
}

bt_value bt_exchange_counts(bt_graph *g, bt_dispatch_hop hop, bt_value counts)
{
    bt_node node = exchange_node(&bt_op_exchange_counts, hop, false);
    node.in[0] = counts;
    return bt_emit(g, node).out[0];
}

bt_value bt_exchange_rows(bt_graph *g, bt_dispatch_hop hop, bt_value rows, bt_value counts,
                          bool back, bt_value only_if)
{
    bt_node node = exchange_node(&bt_op_all_to_all_rows, hop, back);
    node.in[0] = rows;
    node.in[1] = counts;
    node.in[IN_CONDITION] = only_if;
    bt_type type = *bt_type_of(g, rows);
    type.shape.dims[0].size = back ? bt_hop_departures(hop) : bt_hop_arrivals(hop);
    return bt_emit_as(g, node, type);
}

/* That a token chooses any of so many experts, if all are equally likely. */
static double chance_of_any(bt_dispatch_hop hop, double experts)
{
    const double all = (double)hop.group.ranks * hop.group.rank_experts;
    double none = 1;
    for (int choice = 0; choice < hop.top_k; choice++)
        none *= fmax(all - experts - choice, 0) / (all - choice);
    return 1 - none;
}

static bt_expected_rows expected_tokens(bt_dispatch_hop hop, double load)
{
    const bt_dispatch_group *group = &hop.group;
    const double for_rank = (double)hop.tokens * chance_of_any(hop, load * group->rank_experts);
    const double for_node =
        (double)hop.tokens * chance_of_any(hop, (double)group->node_ranks * group->rank_experts);
    const double entering = group->hop == BT_HOP_DIRECT
                                ? 0
                                : load * ((double)group->ranks / group->node_ranks - 1) * for_node;
    if (group->hop == BT_HOP_TO_NODES)
        return (bt_expected_rows){entering, entering + for_node};
    return (bt_expected_rows){fmax((group->ranks - 1) * for_rank - entering, 0),
                              group->ranks * for_rank};
}

bt_expected_rows bt_hop_expected_rows(bt_dispatch_hop hop, double load)
{
    const bt_expected_rows tokens = expected_tokens(hop, load);
    if (hop.group.rows == BT_ROWS_OF_TOKENS)
        return tokens;
    const double ranks = hop.group.hop == BT_HOP_TO_NODES ? hop.group.node_ranks : 1;
    const double choices = (double)hop.top_k * ranks / hop.group.ranks /
                           chance_of_any(hop, ranks * hop.group.rank_experts);
    return (bt_expected_rows){choices * tokens.remote, choices * tokens.all};
}
