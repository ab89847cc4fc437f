/* Inputs, outputs and parameters. */
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "graph/graph.h"

const bt_type *bt_port_type(const bt_graph *g, const bt_port *port)
{
    return bt_type_of(g, port->in ? port->in : port->out);
}

bool bt_port_is_parameter(const bt_port *port)
{
    return port->kind == BT_PORT_WEIGHT || port->kind == BT_PORT_COEFFICIENTS;
}

uint64_t bt_port_key(const bt_port *port, uint64_t seed)
{
    return XXH3_64bits_withSeed(port->name.text, strlen(port->name.text), seed);
}

/* The slot that holds the name's port, or the empty one where it would go. A parameter and its
 * gradient share a name; no other two ports may. */
static uint32_t *name_slot(const bt_graph *g, const char *name, bool gradient)
{
    const struct bt_port_index *index = &g->port_index;
    for (size_t at = XXH3_64bits_withSeed(name, strlen(name), gradient);; at++) {
        uint32_t *slot = &index->by_name[at & (index->size - 1)];
        const bt_port *port = *slot ? &g->ports.items[*slot - 1] : NULL;
        if (!port ||
            ((port->kind == BT_PORT_GRADIENT) == gradient && strcmp(port->name.text, name) == 0))
            return slot;
    }
}

static uint32_t *input_slot(const bt_graph *g, bt_value in)
{
    const struct bt_port_index *index = &g->port_index;
    for (size_t at = XXH3_64bits(&in, sizeof in);; at++) {
        uint32_t *slot = &index->by_input[at & (index->size - 1)];
        if (!*slot || g->ports.items[*slot - 1].in == in)
            return slot;
    }
}

bt_port *bt_port_find(const bt_graph *g, const char *name, bt_port_kind kind)
{
    uint32_t number = g->port_index.size ? *name_slot(g, name, kind == BT_PORT_GRADIENT) : 0;
    return number && g->ports.items[number - 1].kind == kind ? &g->ports.items[number - 1] : NULL;
}

bt_port *bt_port_of(const bt_graph *g, bt_value in)
{
    uint32_t number = in != BT_NONE && g->port_index.size ? *input_slot(g, in) : 0;
    return number ? &g->ports.items[number - 1] : NULL;
}

static void index_port(bt_graph *g, size_t index)
{
    const bt_port *port = &g->ports.items[index];
    *name_slot(g, port->name.text, port->kind == BT_PORT_GRADIENT) = (uint32_t)index + 1;
    if (port->in)
        *input_slot(g, port->in) = (uint32_t)index + 1;
}

void bt_ports_reindex(bt_graph *g)
{
    size_t size = 16;
    while (size < 4 * g->ports.count)
        size *= 2;
    free(g->port_index.by_name);
    uint32_t *tables = calloc(2 * size, sizeof *tables);
    g->port_index =
        tables ? (struct bt_port_index){tables, tables + size, size} : (struct bt_port_index){0};
    if (!tables)
        bt_graph_fail_allocation(g);
    for (size_t i = 0; tables && i < g->ports.count; i++)
        index_port(g, i);
}

static void push_port(bt_graph *g, bt_port port)
{
    if (g->port_index.size && *name_slot(g, port.name.text, port.kind == BT_PORT_GRADIENT))
        bt_graph_fail(g, "the name %s is taken: give each layer its own", port.name.text);
    if (bt_graph_failed(g))
        return;
    if (!BT_PUSH(g->ports, port))
        bt_graph_fail_allocation(g);
    else if (2 * g->ports.count > g->port_index.size)
        bt_ports_reindex(g);
    else
        index_port(g, g->ports.count - 1);
}

bt_value bt_port_add(bt_graph *g, bt_port port, bt_type type)
{
    port.in = bt_value_create(g, type);
    if (!port.in)
        return BT_NONE;
    port.box = bt_box_whole(type.shape);
    push_port(g, port);
    if (g->observer && !bt_graph_failed(g))
        g->observer->on_port(g, &port);
    return bt_graph_failed(g) ? BT_NONE : port.in;
}

bt_value bt_input(bt_graph *g, const char *name, bt_dtype dtype, bt_shape shape)
{
    return bt_port_add(g, (bt_port){.name = bt_scoped_name(g, name)}, (bt_type){dtype, shape});
}

void bt_output(bt_graph *g, const char *name, bt_value value)
{
    push_port(g, (bt_port){.name = bt_scoped_name(g, name), .out = value});
}

void bt_overwrite(bt_graph *g, bt_value input, bt_value value)
{
    bt_port *port = bt_port_of(g, input);
    if (port)
        port->out = value;
    else
        bt_graph_fail(g, "only an input can be overwritten");
}

bt_value bt_weight(bt_graph *g, const char *name, bt_shape shape, double deviation)
{
    bt_port port = {bt_scoped_name(g, name), BT_PORT_WEIGHT, .deviation = deviation};
    return bt_port_add(g, port, (bt_type){bt_precision_dtype(g->precision), shape});
}

bt_value bt_coefficients(bt_graph *g, const char *name, bt_shape shape, double value)
{
    bt_port port = {bt_scoped_name(g, name), BT_PORT_COEFFICIENTS, .mean = value};
    return bt_port_add(g, port, (bt_type){BT_F32, shape});
}

bt_value bt_running_average(bt_graph *g, const char *name, bt_shape shape, double value)
{
    bt_port port = {bt_scoped_name(g, name), BT_PORT_COEFFICIENTS, .mean = value, .averaged = true};
    return bt_port_add(g, port, (bt_type){BT_F32, shape});
}

bool bt_is_training(const bt_graph *g)
{
    return g->sample_keys != BT_NONE;
}
