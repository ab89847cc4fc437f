/* What the primitives' builders share. Their signatures have a letter for each dim. */
#ifndef BT_OPS_PRIMITIVE_H
#define BT_OPS_PRIMITIVE_H

#include "graph/signature.h"
#include "ops/ops.h"

/* A map's operand that is BT_NONE is its number. */
enum { BT_MAP_FUNCTION, BT_MAP_NUMBER, BT_MAP_DETACHED };
enum { BT_REDUCE_KIND };

/* The letters a, b, c... for that many dims. */
bt_term bt_plain_term(const bt_type *type);

/* The index of a dim that may be counted from the end. If x has none such, the graph fails. */
int bt_dim_index(bt_graph *g, bt_value x, int dim, const char *caller);

/* The function of operands that broadcast, in the dtype that they promote to. */
bt_value bt_map(bt_graph *g, bt_function function, bt_value a, bt_value b, bt_value c,
                double number);

/* Copies x, whose dims have the letters `from`, into a tensor of the type, with the letters `to`.
 * That casts, transposes, broadcasts, and adds or drops dims of size 1, whose letter is '1'. */
bt_value bt_rearrange(bt_graph *g, bt_value x, const char *from, const char *to, bt_type type);

/* Sums away each dim of x whose letter is not in `to`, and arranges the rest as that type's. */
bt_value bt_sum_to(bt_graph *g, bt_value x, const char *from, const char *to, bt_shape shape);

/* The gradient rule of every map. */
void bt_map_gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in);

static inline bool bt_is_map(const bt_node *node)
{
    return node->op->gradient == bt_map_gradient;
}

#endif
