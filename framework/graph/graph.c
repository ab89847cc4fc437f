#include "graph/graph.h"

#include <stdlib.h>
#include <string.h>

bt_status bt_graph_create(bt_precision precision, bt_graph **out, bt_error *err)
{
    bt_graph *g = calloc(1, sizeof *g);
    *out = NULL;
    /* Value 0 is BT_NONE, and scope 0 the outermost. */
    if (!g || !BT_PUSH(g->types, (bt_type){0}) || !BT_PUSH(g->scopes, (bt_name){""})) {
        bt_graph_destroy(g);
        return BT_OUT_OF_MEMORY(err);
    }
    g->precision = precision;
    g->origin.block = BT_NO_BLOCK;
    *out = g;
    return BT_OK;
}

void bt_graph_destroy(bt_graph *g)
{
    if (!g)
        return;
    free(g->types.items);
    free(g->nodes.items);
    free(g->spare_nodes.items);
    free(g->ios.items);
    free(g->io_index.by_name);
    free(g->scopes.items);
    free(g->aux_losses.items);
    free(g->rope_tables.items);
    BT_EACH(kernel, g->generated)
        free(kernel->source);
    free(g->generated.items);
    free(g);
}

void bt_graph_clear(bt_graph *g)
{
    free(g->io_index.by_name);
    *g = (bt_graph){g->precision,
                    g->types,
                    g->nodes,
                    g->ios,
                    .spare_nodes = g->spare_nodes,
                    .scopes = g->scopes,
                    .generated = g->generated,
                    .rope_tables = g->rope_tables,
                    .aux_losses = g->aux_losses,
                    .origin.block = BT_NO_BLOCK,
                    .observer = g->observer};
    g->types.count = g->scopes.count = 1;
    g->nodes.count = g->ios.count = g->aux_losses.count = g->rope_tables.count = 0;
}

bool bt_graph_failed(const bt_graph *g)
{
    return g->error.status != BT_OK;
}

bt_status bt_graph_status(const bt_graph *g, bt_error *err)
{
    if (bt_graph_failed(g))
        *err = g->error;
    return g->error.status;
}

bt_value bt_graph_fail(bt_graph *g, const char *format, ...)
{
    if (bt_graph_failed(g))
        return BT_NONE;
    va_list arguments;
    va_start(arguments, format);
    bt_error_set_list(&g->error, BT_BAD_INPUT, format, arguments);
    va_end(arguments);
    if (g->origin.scope)
        bt_error_prefix(&g->error, "in %s*", g->scopes.items[g->origin.scope].text);
    return BT_NONE;
}

bt_value bt_graph_fail_allocation(bt_graph *g)
{
    if (!bt_graph_failed(g))
        (void)BT_OUT_OF_MEMORY(&g->error);
    return BT_NONE;
}

bt_dtype bt_precision_dtype(bt_precision precision)
{
    return precision >= BT_PRECISION_BF16 ? BT_BF16 : BT_F32;
}

const char *bt_precision_name(bt_precision precision)
{
    static const char *const names[] = {"fp32", "tf32", "bf16", "fp8"};
    return names[precision];
}

const bt_type *bt_type_of(const bt_graph *g, bt_value value)
{
    return &g->types.items[value < g->types.count ? value : BT_NONE];
}

bt_shape bt_shape_of(const bt_graph *g, bt_value value)
{
    return bt_type_of(g, value)->shape;
}

bt_dtype bt_dtype_of(const bt_graph *g, bt_value value)
{
    return bt_type_of(g, value)->dtype;
}

bool bt_type_check(bt_graph *g, const bt_type *type)
{
    bool known = type->dtype <= BT_F8 && type->shape.rank >= 0 && type->shape.rank <= BT_MAX_RANK;
    for (int dim = 0; known && dim < type->shape.rank; dim++)
        known = type->shape.dims[dim].role <= BT_ROLE_EXPERT;
    if (!known)
        bt_graph_fail(g, "a tensor needs a bt_dtype, and up to %d dims with a bt_role each",
                      BT_MAX_RANK);
    else if (!bt_shape_is_valid(&type->shape))
        bt_graph_fail(g, "a tensor %s is empty or has over 2^44 elements: change the sizes",
                      bt_type_text(type).text);
    return !bt_graph_failed(g);
}

bt_value bt_required(bt_graph *g, bt_value value, const char *caller)
{
    if (value == BT_NONE || value >= g->types.count)
        return bt_graph_fail(g, "%s was given no value of this graph", caller);
    return value;
}

bt_value bt_value_create(bt_graph *g, bt_type type)
{
    if (!bt_type_check(g, &type))
        return BT_NONE;
    if (!BT_PUSH(g->types, type))
        return bt_graph_fail_allocation(g);
    return (bt_value)(g->types.count - 1);
}

void bt_graph_keep(bt_graph *g, const bt_node *node)
{
    if (!BT_PUSH(g->nodes, *node))
        bt_graph_fail_allocation(g);
    if (g->observer && !bt_graph_failed(g))
        g->observer->on_node(g, node);
}

bt_node_list bt_graph_take_nodes(bt_graph *g)
{
    bt_node_list nodes = g->nodes;
    g->nodes = g->spare_nodes;
    g->spare_nodes = (bt_node_list){0};
    return nodes;
}

void bt_graph_recycle_nodes(bt_graph *g, bt_node_list nodes)
{
    free(g->spare_nodes.items);
    g->spare_nodes = nodes;
    g->spare_nodes.count = 0;
}

const char *bt_node_signature(const bt_node *node)
{
    return node->form.signature[0] ? node->form.signature : node->op->signature;
}

bool bt_node_may_split(const bt_node *node, char letter)
{
    return !strchr(node->op->unsplit ? node->op->unsplit : node->form.unsplit, letter);
}

int64_t bt_node_extent(const bt_node *node, char letter)
{
    for (int i = 0; i < BT_MAX_LETTERS; i++)
        if (node->extents[i].letter == letter)
            return node->extents[i].elements;
    return 0;
}

double bt_node_volume(const bt_node *node, const char *letters)
{
    double volume = 1;
    for (; *letters; letters++)
        volume *= (double)bt_node_extent(node, *letters);
    return volume;
}

static double bytes_of(const bt_graph *g, const bt_value *values, int count)
{
    double bytes = 0;
    for (int i = 0; i < count; i++)
        bytes += values[i] ? (double)bt_type_bytes(bt_type_of(g, values[i])) : 0;
    return bytes;
}

double bt_node_bytes(const bt_graph *g, const bt_node *node)
{
    return bytes_of(g, node->in, BT_INPUT_SLOTS) + bytes_of(g, node->out, BT_MAX_OUTPUTS);
}

const bt_node *bt_latest_producer(const bt_graph *g, bt_value value)
{
    for (size_t i = g->nodes.count; i-- > 0;)
        if (g->nodes.items[i].out[0] == value)
            return &g->nodes.items[i];
    return NULL;
}
