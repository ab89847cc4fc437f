/* Decoding sees one token of each sequence at a time, so it is wrong for a model that mixes tokens
 * in an op with no `decode` hook. */
#ifndef BT_PASSES_TOKEN_MIXING_H
#define BT_PASSES_TOKEN_MIXING_H

#include "graph/graph.h"

/* Fails a traced model, naming the op, if its outputs mix along that dim of its inputs. */
void bt_check_token_mixing(bt_graph *g, int dim, bt_dim axis);

#endif
