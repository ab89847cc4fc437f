#include "ops/parts.h"

static size_t bytes_of(const bt_node *node, char letter)
{
    return (size_t)bt_node_extent(node, letter) * bt_dtype_bytes(node->shared_dtype);
}

static bt_fault copy_unless_there(const bt_call *call, const void *from, void *to)
{
    const bt_copy_args args = {1, bytes_of(call->node, 'P'), from, .to = to};
    return from == to ? NULL : BT_LAUNCH(call, copy, &args);
}

size_t bt_part_offset(const bt_node *node)
{
    return (size_t)node->attributes[0].integer * bytes_of(node, 'P');
}

static bt_fault run_part(const bt_call *call)
{
    return copy_unless_there(call, (char *)call->in[0] + bt_part_offset(call->node), call->out[0]);
}

static bt_fault run_join(const bt_call *call)
{
    bt_fault fault = NULL;
    for (size_t i = 0; i < BT_PARTS_MAX && call->in[i] && !fault; i++)
        fault = copy_unless_there(call, call->in[i],
                                  (char *)call->out[0] + i * bytes_of(call->node, 'P'));
    return fault;
}

const bt_op bt_op_part = {
    .name = "part",
    .signature = "W -> P",
    .attributes = "index:integer",
    .any_dtype = true,
    .run = run_part,
};

const bt_op bt_op_join = {
    .name = "join",
    .signature = "P, P, P?, P? -> W",
    .any_dtype = true,
    .run = run_join,
};

void bt_append_part(bt_graph *g, bt_value whole, int index, bt_value part)
{
    bt_graph_append(g, (bt_node){&bt_op_part, {whole}, {part}, {{index}}, .origin = g->origin});
}

void bt_append_join(bt_graph *g, const bt_value parts[BT_PARTS_MAX], bt_value whole)
{
    bt_node node = {&bt_op_join, .out = {whole}, .origin = g->origin};
    memcpy(node.in, parts, BT_PARTS_MAX * sizeof *parts);
    bt_graph_append(g, node);
}
