/* The verifier and the printer, which follow every pass. */
#ifndef BT_GRAPH_INSPECT_H
#define BT_GRAPH_INSPECT_H

#include <stdio.h>

#include "graph/graph.h"

/* Fails the graph unless each value is made once, before its uses, with its signature's type. */
void bt_graph_verify(bt_graph *g);

void bt_graph_print(const bt_graph *g, FILE *file);

#endif
