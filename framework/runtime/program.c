#include "runtime/program.h"

#include <stdlib.h>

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
