#include "runtime/program.h"

#include <stdlib.h>

/* The nodes are in the order of their segments. */
static size_t nodes_before(const bt_graph *g, int segment)
{
    size_t low = 0;
    for (size_t high = g->nodes.count; low < high;) {
        const size_t middle = (low + high) / 2;
        if (g->nodes.items[middle].schedule.segment < segment)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bt_node_range bt_segment_nodes(const bt_graph *g, bt_segment_id segment)
{
    return (bt_node_range){nodes_before(g, (int)segment), nodes_before(g, (int)segment + 1)};
}

void bt_program_destroy(bt_program *program)
{
    if (!program)
        return;
    bt_graph_destroy(program->graph);
    free(program->values);
    free(program->workspaces);
    free(program->buffers.items);
    free(program);
}
