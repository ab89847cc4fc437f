/* Copy insertion. A graph output is written straight into the memory of the input that it replaces,
 * unless that input is still to be read. Then it goes to a buffer, and is copied there after the
 * input's last use. */
#include <stdlib.h>

#include "graph/usage.h"
#include "ops/ops.h"
#include "passes/passes.h"

static bool needs_copy(const bt_graph *g, const bt_usage *usage, const bt_graph_io *io)
{
    if (!io->in || !io->out)
        return false;
    const bt_usage *out = &usage[io->out];
    const int32_t last_use = usage[io->in].last_use;
    if (out->producer == BT_BEFORE_GRAPH || last_use < out->producer || last_use == BT_AFTER_GRAPH)
        return false;
    return last_use > out->producer ||
           !bt_node_may_overwrite(&g->nodes.items[out->producer], out->output, io->in);
}

static void append_copy(bt_graph *g, bt_graph_io *io, struct bt_origin origin)
{
    bt_node copy = bt_copy_node(g, io->out, bt_value_create(g, *bt_type_of(g, io->out)));
    copy.origin = origin;
    bt_graph_append(g, copy);
    io->out = copy.out[0];
}

void bt_insert_copies(bt_graph *g)
{
    bt_usage *usage = bt_usage_find(g);
    bool *is_pending = calloc(g->types.count, sizeof *is_pending); /* by input */
    if (usage && is_pending) {
        BT_EACH(io, g->ios)
            is_pending[io->in] = needs_copy(g, usage, io);
        const bt_node_list nodes = bt_graph_take_nodes(g);
        BT_EACH(node, nodes) {
            bt_graph_keep(g, node);
            for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
                const bt_value input = node->in[slot];
                if (!is_pending[input] || usage[input].last_use != node - nodes.items)
                    continue;
                is_pending[input] = false;
                append_copy(g, bt_graph_io_of(g, input), node->origin);
            }
        }
        bt_graph_recycle_nodes(g, nodes);
    } else {
        bt_graph_fail_allocation(g);
    }
    free(usage);
    free(is_pending);
}
