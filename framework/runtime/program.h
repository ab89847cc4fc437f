/* A compiled graph: its nodes are the instructions, and each value has a place in memory.
 * Making one needs no device, so a step's memory is known before anything is allocated. */
#ifndef BT_RUNTIME_PROGRAM_H
#define BT_RUNTIME_PROGRAM_H

#include "graph/graph.h"

/* Under pipeline parallelism a program pauses between its forward and backward pass, while other
 * micro-batches run. The saved activations, which outlive the pause, have an arena apart from the
 * scratch that all programs share. */
typedef enum { BT_ARENA_SCRATCH, BT_ARENA_KEPT, BT_ARENA_COUNT } bt_arena;

/* A range of an arena, which is live from node `first` to node `last`. */
typedef struct {
    bt_arena arena;
    size_t bytes, offset;
    int32_t first, last;
} bt_buffer;

typedef struct {
    enum { BT_NOWHERE, BT_IN_IO, BT_IN_BUFFER } where;
    size_t index;
} bt_place;

typedef struct {
    bt_graph *graph;
    bt_target target;
    bt_place *values;     /* by value */
    bt_place *workspaces; /* by node */
    BT_ARRAY(bt_buffer) buffers;
    size_t pause; /* the first backward node of a pipeline stage; otherwise the number of nodes */
    size_t arena_bytes[BT_ARENA_COUNT];
} bt_program;

/* A program with no pause is all BT_BEFORE_PAUSE. */
typedef enum { BT_BEFORE_PAUSE, BT_AFTER_PAUSE, BT_PART_COUNT } bt_part;

typedef struct {
    size_t first, end;
} bt_node_range;

bt_node_range bt_program_part(const bt_program *program, bt_part part);

void bt_program_destroy(bt_program *program); /* with its graph; accepts NULL */

#endif
