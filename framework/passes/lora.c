#include "passes/lora.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ops/ops.h"

static bt_value adapter(bt_graph *g, const bt_graph_io *weight, const char *leaf, bt_shape shape,
                        double init_std)
{
    const char *name = weight->name.text, *dot = strrchr(name, '.');
    bt_graph_io io = {.kind = BT_IO_WEIGHT, .init_std = init_std, .adapter = true};
    snprintf(io.name.text, sizeof io.name.text, "%.*s%s", (int)(dot ? dot + 1 - name : 0), name,
             leaf);
    return bt_graph_io_add(g, io, (bt_type){bt_dtype_of(g, weight->in), shape});
}

static void append_adapted(bt_graph *g, bt_node linear, bt_graph_io weight, bt_dim rank,
                           double scale)
{
    const bt_shape *matrix = &weight.extent.whole;
    bt_shape a = BT_DIMS(rank), b = *matrix;
    b.rank -= weight.contracted;
    for (int dim = b.rank; dim < matrix->rank; dim++)
        a.dims[a.rank++] = matrix->dims[dim];
    b.dims[b.rank++] = rank;
    /* The variance of PEFT's Kaiming-uniform initialisation. */
    double init_std = sqrt((double)rank.size / (3.0 * (double)bt_shape_elements(&a)));

    bt_value y = linear.out[0], down = adapter(g, &weight, "lora_a", a, init_std);
    bt_value up = adapter(g, &weight, "lora_b", b, 0);
    linear.out[0] = bt_value_create(g, *bt_type_of(g, y));
    bt_graph_append(g, linear);
    bt_value narrow = bt_affine(g, linear.in[BT_LINEAR_X], down, BT_NONE, weight.contracted);
    bt_value change = bt_affine(g, bt_times(g, narrow, scale), up, BT_NONE, 1);
    bt_graph_append(g,
                    (bt_node){&bt_op_add, {linear.out[0], change}, {y}, .origin = linear.origin});
}

void bt_lora_adapt(bt_graph *g, int64_t rank, double alpha)
{
    struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(io, g->ios)
        io->frozen = bt_graph_io_is_parameter(io);
    BT_EACH(node, nodes) {
        const bt_graph_io *weight = bt_graph_io_of(g, node->in[BT_LINEAR_WEIGHT]);
        g->origin = node->origin;
        if (node->op == &bt_op_linear && weight && node->origin.block != BT_NO_BLOCK)
            append_adapted(g, *node, *weight, (bt_dim){rank, BT_ROLE_NONE}, alpha / (double)rank);
        else
            bt_graph_append(g, *node);
    }
    g->origin = outside;
    free(nodes.items);
}
