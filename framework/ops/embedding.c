/* The embedding lookup. */
#include "ops/ops.h"

enum { IN_WEIGHT, IN_IDS };
enum { BACKWARD_DY, BACKWARD_IDS };
enum { FIRST, ENTRIES };

/* A vocabulary shard gives zeros for the ids of the other shards. */
static bool take_shard(bt_node *node, const bt_split *split)
{
    if (split->letter == 'v')
        node->attributes[FIRST].integer = split->first;
    return true;
}

static bt_embedding_backward_args backward_args(const bt_call *call)
{
    return (bt_embedding_backward_args){
        .type = call->type,
        .count = bt_size(call, 'A'),
        .first = call->node->attributes[FIRST].integer,
        .entries = bt_size(call, 'v'),
        .width = bt_size(call, 'd'),
        .ids = call->in[BACKWARD_IDS],
        .dy = call->in[BACKWARD_DY],
        .addend = call->in[BT_RESIDUAL(0)],
        .d_weight = call->out[0],
    };
}

static bt_fault run_backward(const bt_call *call)
{
    bt_embedding_backward_args args = backward_args(call);
    return BT_LAUNCH(call, embedding_backward, &args);
}

static size_t backward_workspace(const bt_call *call)
{
    bt_embedding_backward_args args = backward_args(call);
    return bt_embedding_backward_workspace(&args, call->target);
}

const bt_op bt_op_embedding_backward = {
    .name = "embedding_backward",
    .signature = "Ad, A:i32 -> vd:f32",
    .attributes = "first:integer v:dim",
    .accumulates = BT_BIT(0),
    .take_shard = take_shard,
    .run = run_backward,
    .workspace = backward_workspace,
};

static bt_fault run_forward(const bt_call *call)
{
    bt_embedding_args args = {
        .type = call->type,
        .count = bt_size(call, 'A'),
        .first = call->node->attributes[FIRST].integer,
        .entries = bt_size(call, 'v'),
        .width = bt_size(call, 'd'),
        .ids = call->in[IN_IDS],
        .weight = call->in[IN_WEIGHT],
        .addend = call->in[BT_RESIDUAL(0)],
        .y = call->out[0],
    };
    return BT_LAUNCH(call, embedding, &args);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = {
        &bt_op_embedding_backward,
        .in = {d_out[0], node->in[IN_IDS]},
        .attributes = {[ENTRIES] = {.dim = bt_shape_of(g, node->in[IN_WEIGHT]).dims[0]}},
    };
    d_in[IN_WEIGHT] = bt_emit(g, backward).out[0];
}

const bt_op bt_op_embedding = {
    .name = "embedding",
    .signature = "vd, A:i32 -> Ad",
    .attributes = "first:integer",
    .accumulates = BT_BIT(0),
    .take_shard = take_shard,
    .gradient = gradient,
    .run = run_forward,
};

bt_value bt_embedding(bt_graph *g, bt_value weight, bt_value ids)
{
    return bt_emit(g, (bt_node){&bt_op_embedding, .in = {weight, ids}}).out[0];
}
