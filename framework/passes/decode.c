#include "passes/decode.h"

#include <stdio.h>
#include <stdlib.h>

#include "ops/decoding.h"

typedef struct {
    bt_value positions, starts, pages;
} paging;

static bt_node with_cache(bt_graph *g, const bt_node *attention, paging by, int index)
{
    if (!bt_attention_is_causal(attention))
        bt_graph_fail(g, "a model whose tokens see later ones cannot generate text");
    bt_type mixed = *bt_type_of(g, attention->out[0]);
    const bt_dim *dims = mixed.shape.dims;
    bt_dim pages = bt_shape_of(g, by.pages).dims[0], heads = dims[2], group = dims[3];
    bt_type cache = {
        mixed.dtype,
        BT_DIMS(pages, heads, {BT_PAGE_TOKENS, BT_ROLE_NONE}, {2, BT_ROLE_NONE}, dims[4]),
    };

    char name[32];
    snprintf(name, sizeof name, "cache.%d", index);
    bt_value before = bt_input(g, name, cache.dtype, cache.shape);
    bt_value after = bt_value_create(g, cache);
    bt_overwrite(g, before, after);
    return (bt_node){
        &bt_op_paged_attention,
        .in = {attention->in[0], by.positions, by.starts, by.pages, before},
        .out = {attention->out[0], after},
        .attributes = {{.dim = group}},
        .origin = attention->origin,
    };
}

void bt_page_attention(bt_graph *g, int64_t pages)
{
    if (bt_graph_failed(g))
        return;
    paging by = {.positions = bt_graph_io_find(g, "positions", BT_IO_DATA)->in};
    by.starts = bt_input(g, "starts", BT_I32, bt_shape_of(g, by.positions));
    by.pages = bt_input(g, "pages", BT_I32, BT_DIMS({pages, BT_ROLE_NONE}));
    bt_node_list nodes = bt_graph_take_nodes(g);
    int caches = 0;
    BT_EACH(node, nodes) {
        bool attends = node->op == &bt_op_attention;
        bt_graph_append(g, attends ? with_cache(g, node, by, caches++) : *node);
    }
    if (caches == 0)
        bt_graph_fail(g, "a model without attention cannot generate text");
    free(nodes.items);
}

void bt_skinny_layers(bt_graph *g, const bt_checkpoint *checkpoint)
{
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        const bt_graph_io *io = bt_graph_io_of(g, node->in[BT_LINEAR_WEIGHT]);
        if (io && io->kind == BT_IO_WEIGHT) {
            bool packed =
                checkpoint->pretrained &&
                bt_pretrained_is_mxfp4(checkpoint->pretrained, io->name.text, &io->box.whole);
            if (bt_make_skinny(node, packed) && packed)
                g->types.items[io->in] = bt_packed_type(bt_shape_elements(&io->box.whole));
        }
        bt_graph_append(g, *node);
    }
    free(nodes.items);
}
