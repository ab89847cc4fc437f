/* A compiled graph: its nodes are the instructions, and each value has a place in memory.
 * Making one needs no device, so a step's memory is known before anything is allocated. */
#ifndef BT_RUNTIME_PROGRAM_H
#define BT_RUNTIME_PROGRAM_H

#include "graph/graph.h"

/* A range of the arena, which others may use before node `first` and after node `last`. */
typedef struct {
    size_t bytes, offset;
    int32_t first, last;
} bt_buffer;

typedef struct {
    enum { BT_NOWHERE, BT_IN_PORT, BT_IN_BUFFER } where;
    size_t index;
} bt_place;

typedef struct {
    bt_graph *graph;
    bt_target target;
    bt_place *values;     /* by value */
    bt_place *workspaces; /* by node */
    BT_ARRAY(bt_buffer) buffers;
    size_t arena_bytes;
    size_t live_bytes; /* the most that is live at once: no arena could be smaller */
} bt_program;

void bt_program_destroy(bt_program *program); /* with its graph; accepts NULL */

#endif
