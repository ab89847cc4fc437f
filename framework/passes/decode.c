#include "passes/decode.h"

#include <stdlib.h>

#include "ops/decoding.h"

void bt_add_decode_state(bt_graph *g, bt_decode_capacity capacity)
{
    if (bt_graph_failed(g))
        return;
    bt_decode_inputs inputs = {.positions = bt_graph_io_find(g, "positions", BT_IO_DATA)->in};
    inputs.starts = bt_input(g, "starts", BT_I32, bt_shape_of(g, inputs.positions));
    inputs.pages = bt_input(g, "pages", BT_I32, BT_DIMS({capacity.listed_pages, BT_ROLE_NONE}));
    inputs.slots = bt_input(g, "slots", BT_I32, bt_shape_of(g, inputs.positions));
    inputs.page_count = capacity.pages;
    inputs.slot_count = capacity.slots;
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        if (node->op->decode)
            node->op->decode(g, node, &inputs);
        bt_graph_append(g, *node);
    }
    if (inputs.states == 0)
        bt_graph_fail(g, "a model without attention cannot generate text");
    bt_graph_recycle_nodes(g, nodes);
}

void bt_skinny_layers(bt_graph *g, bt_is_quantized *is_quantized, const void *context)
{
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        const bt_graph_io *io = bt_graph_io_of(g, node->in[BT_LINEAR_WEIGHT]);
        if (io && io->kind == BT_IO_WEIGHT) {
            bool packed = is_quantized(context, io);
            if (bt_make_skinny(node, packed) && packed)
                g->types.items[io->in] = bt_packed_type(bt_shape_elements(&io->extent.whole));
        }
        bt_graph_append(g, *node);
    }
    bt_graph_recycle_nodes(g, nodes);
}
