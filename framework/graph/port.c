/* Inputs, outputs and parameters. */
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

bt_port *bt_port_find(const bt_graph *g, const char *name, bt_port_kind kind)
{
    BT_EACH(port, g->ports)
        if (port->kind == kind && strcmp(port->name.text, name) == 0)
            return port;
    return NULL;
}

bt_port *bt_port_of(const bt_graph *g, bt_value in)
{
    BT_EACH(port, g->ports)
        if (in != BT_NONE && port->in == in)
            return port;
    return NULL;
}

static void push_port(bt_graph *g, bt_port port)
{
    BT_EACH(other, g->ports) {
        bool comparable = (other->kind == BT_PORT_GRADIENT) == (port.kind == BT_PORT_GRADIENT);
        if (comparable && strcmp(other->name.text, port.name.text) == 0)
            bt_graph_fail(g, "the name %s is taken: give each layer its own", port.name.text);
    }
    if (!bt_graph_failed(g) && !BT_PUSH(g->ports, port))
        bt_graph_fail_allocation(g);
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
