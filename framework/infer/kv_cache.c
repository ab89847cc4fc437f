#include "infer/kv_cache.h"

#include <stdio.h>
#include <stdlib.h>

#include "ops/ops.h"

static bt_node with_cache(bt_graph *g, const bt_node *attention, bt_value positions,
                          int64_t capacity)
{
    if (!bt_attention_is_causal(attention))
        bt_graph_fail(g, "a model whose tokens see later ones cannot generate text");
    bt_type mixed = *bt_type_of(g, attention->out[0]);
    const bt_dim *dims = mixed.shape.dims;
    bt_dim batch = dims[0], heads = dims[2], group = dims[3], width = dims[4];
    bt_type cache = {
        mixed.dtype,
        BT_DIMS(batch, heads, {capacity, BT_ROLE_NONE}, {2, BT_ROLE_NONE}, width),
    };

    char name[32];
    snprintf(name, sizeof name, "cache.%u", attention->out[0]);
    bt_value before = bt_input(g, name, cache.dtype, cache.shape);
    bt_value after = bt_value_create(g, cache);
    bt_overwrite(g, before, after);
    return (bt_node){
        &bt_op_cached_attention,           .in = {attention->in[0], positions, before},
        .out = {attention->out[0], after}, .attributes = {{.dim = group}},
        .origin = attention->origin,
    };
}

void bt_cache_attention(bt_graph *g, bt_value positions, int64_t capacity)
{
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        bool attends = node->op == &bt_op_attention;
        bt_graph_append(g, attends ? with_cache(g, node, positions, capacity) : *node);
    }
    free(nodes.items);
}
