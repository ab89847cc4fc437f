#include "runtime/program.h"

#include <stdlib.h>

bt_node_range bt_program_part(const bt_program *program, bt_part part)
{
    return part == BT_BEFORE_PAUSE ? (bt_node_range){0, program->pause}
                                   : (bt_node_range){program->pause, program->graph->nodes.count};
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
