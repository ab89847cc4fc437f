/* A compiled graph: its nodes are the instructions, and each value has a place in memory.
 * Making one needs no device, so a step's memory is known before anything is allocated. */
#ifndef BT_RUNTIME_PROGRAM_H
#define BT_RUNTIME_PROGRAM_H

#include "graph/graph.h"

/* Saved activations outlive their segment, while other micro-batches run. They have an arena apart
 * from the scratch that all programs share. */
typedef enum { BT_ARENA_SCRATCH, BT_ARENA_KEPT, BT_ARENA_COUNT } bt_arena;

/* A range of an arena, which is live from node `first` to node `last`. */
typedef struct {
    bt_arena arena;
    size_t bytes, offset;
    int32_t first, last;
} bt_buffer;

typedef struct {
    enum { BT_NOWHERE, BT_IN_IO, BT_IN_BUFFER, BT_ON_HOST } where;
    size_t index;  /* of the input or output, or of the buffer */
    size_t offset; /* in bytes: within that, or within the program's host memory */
} bt_place;

typedef struct {
    bt_graph *graph;
    bt_target target;
    bt_place *values;     /* by value */
    bt_place *workspaces; /* by node */
    BT_ARRAY(bt_buffer) buffers;
    size_t arena_bytes[BT_ARENA_COUNT], host_bytes;
} bt_program;

typedef struct {
    size_t first, end;
} bt_node_range;

bt_node_range bt_segment_nodes(const bt_graph *g, bt_segment_id segment);

void bt_program_destroy(bt_program *program); /* with its graph; accepts NULL */

#endif
