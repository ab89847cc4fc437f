/* Selective activation checkpointing to a memory target: chooses the saved activations that take
 * least time to recompute for their bytes. */
#ifndef BT_PASSES_RECOMPUTE_CHOICE_H
#define BT_PASSES_RECOMPUTE_CHOICE_H

#include "comm/mesh.h"
#include "graph/graph.h"

/* Returns a flag for each value to recompute, so as to free `share` of the saved bytes, or as many
 * as can be. A block's inputs stay saved. The caller frees the array;
 * NULL fails the graph. */
bool *bt_choose_recomputed(bt_graph *g, const bt_mesh *mesh, double share);

#endif
