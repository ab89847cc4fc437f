/* Scopes give parameters their names, and tell passes which block a node belongs to. */
#include <stdio.h>

#include "graph/graph.h"

bt_name bt_name_format(bt_graph *g, const char *format, ...)
{
    bt_name name;
    va_list arguments;
    va_start(arguments, format);
    if (vsnprintf(name.text, sizeof name.text, format, arguments) >= BT_NAME_MAX)
        bt_graph_fail(g, "the name %s... is over %d bytes: shorten it", name.text, BT_NAME_MAX - 1);
    va_end(arguments);
    return name;
}

static const char *required(bt_graph *g, const char *name)
{
    if (!name)
        bt_graph_fail(g, "a name is NULL");
    return name ? name : "";
}

bt_name bt_scoped_name(bt_graph *g, const char *name)
{
    return bt_name_format(g, "%s%s", g->scopes.items[g->origin.scope].text, required(g, name));
}

static void enter(bt_graph *g, const char *component, int block)
{
    bt_name path = bt_scoped_name(g, component);
    if (g->depth == BT_SCOPE_DEPTH_MAX)
        bt_graph_fail(g, "scopes are nested over %d deep", BT_SCOPE_DEPTH_MAX);
    if (!BT_PUSH(g->scopes, path))
        bt_graph_fail_allocation(g);
    if (bt_graph_failed(g))
        return;
    g->outer[g->depth++] = g->origin;
    g->origin.scope = (int)g->scopes.count - 1;
    g->origin.block = block;
    g->origin.blocks_begun = g->blocks;
}

void bt_scope_begin(bt_graph *g, const char *name)
{
    enter(g, bt_name_format(g, "%s.", required(g, name)).text, g->origin.block);
}

void bt_block_begin(bt_graph *g, const char *name, int index)
{
    if (g->origin.block != BT_NO_BLOCK)
        bt_graph_fail(g, "the block %s begins inside another: make it a scope", name);
    enter(g, bt_name_format(g, "%s.%d.", required(g, name), index).text, g->blocks++);
}

void bt_scope_end(bt_graph *g)
{
    if (g->depth == 0)
        bt_graph_fail(g, "bt_scope_end has no scope to end");
    if (bt_graph_failed(g))
        return;
    g->origin = g->outer[--g->depth];
    g->origin.blocks_begun = g->blocks;
}
