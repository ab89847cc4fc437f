/* Differentiable primitives, from which any layer can be written. The compiler fuses chains of them
 * into single kernels.
 *
 * Element-wise operands broadcast: their last dims line up, and a dim that is missing, or has size
 * 1 and no role, repeats. Dims that meet must agree in size and role. The result has the widest of
 * the operands' dtypes, where a tensor of rank 0 counts only against integers. A dim is named by
 * its index, from the end if negative. */
#ifndef BLUTRAIN_MATH_H
#define BLUTRAIN_MATH_H

#include <stdbool.h>

#include "blutrain/graph.h"

bt_value bt_constant(bt_graph *g, double value); /* an fp32 scalar */
bt_value bt_full(bt_graph *g, bt_dtype dtype, bt_shape shape, double value);
bt_value bt_cast(bt_graph *g, bt_value x, bt_dtype dtype);

bt_value bt_add(bt_graph *g, bt_value a, bt_value b);
bt_value bt_subtract(bt_graph *g, bt_value a, bt_value b);
bt_value bt_multiply(bt_graph *g, bt_value a, bt_value b);
bt_value bt_divide(bt_graph *g, bt_value a, bt_value b); /* of integers too, it gives reals */
bt_value bt_maximum(bt_graph *g, bt_value a, bt_value b);
bt_value bt_minimum(bt_graph *g, bt_value a, bt_value b);

bt_value bt_plus(bt_graph *g, bt_value x, double number);
bt_value bt_times(bt_graph *g, bt_value x, double number);
bt_value bt_power(bt_graph *g, bt_value x, double exponent);

bt_value bt_abs(bt_graph *g, bt_value x);
bt_value bt_exp(bt_graph *g, bt_value x);
bt_value bt_log_e(bt_graph *g, bt_value x);
bt_value bt_sqrt(bt_graph *g, bt_value x);
bt_value bt_rsqrt(bt_graph *g, bt_value x);
bt_value bt_tanh(bt_graph *g, bt_value x);
bt_value bt_sigmoid(bt_graph *g, bt_value x);
bt_value bt_erf(bt_graph *g, bt_value x);
bt_value bt_sin(bt_graph *g, bt_value x);
bt_value bt_cos(bt_graph *g, bt_value x);

/* These pass no gradient. The comparisons give BT_BOOL. */
bt_value bt_detach(bt_graph *g, bt_value x);
bt_value bt_floor(bt_graph *g, bt_value x);
bt_value bt_sign(bt_graph *g, bt_value x);
bt_value bt_less(bt_graph *g, bt_value a, bt_value b);
bt_value bt_less_equal(bt_graph *g, bt_value a, bt_value b);
bt_value bt_equal(bt_graph *g, bt_value a, bt_value b);

/* torch.where: a where the condition is not 0, and b elsewhere. */
bt_value bt_select(bt_graph *g, bt_value condition, bt_value a, bt_value b);

/* Reductions. With `keep` (keepdim), the dim stays with size 1, so that the result broadcasts
 * against x. Sums of reals are fp32, and those of integers BT_I64. Equal maxima share the
 * gradient. */
bt_value bt_sum(bt_graph *g, bt_value x, int dim, bool keep);
bt_value bt_mean(bt_graph *g, bt_value x, int dim, bool keep);
bt_value bt_max(bt_graph *g, bt_value x, int dim, bool keep);
bt_value bt_argmax(bt_graph *g, bt_value x, int dim); /* BT_I32: the first among equals */
bt_value bt_sum_all(bt_graph *g, bt_value x);

bt_value bt_broadcast(bt_graph *g, bt_value x, bt_shape shape);
bt_value bt_transpose(bt_graph *g, bt_value x, int dim, int other);

/* The same elements in the same order. Only the unchanged dims at either end can still be
 * sharded. */
bt_value bt_reshape(bt_graph *g, bt_value x, bt_shape shape);

/* bt_cut splits a dim into its first `size` indices and the rest. bt_concatenate reverses that. */
typedef struct {
    bt_value first, rest;
} bt_parts;
bt_parts bt_cut(bt_graph *g, bt_value x, int dim, int64_t size);
bt_value bt_concatenate(bt_graph *g, bt_value a, bt_value b, int dim);
bt_value bt_slice(bt_graph *g, bt_value x, int dim, int64_t start, int64_t end);

bt_value bt_indices(bt_graph *g, bt_dim dim); /* 0, 1, 2... as BT_I32 */

/* bt_take is index_select: the slices of a real x that a vector of ids names along the dim. bt_pick
 * is gather: one element along the dim for each id, where the ids have the other dims of x. An id
 * that is out of range gives zeros. */
bt_value bt_take(bt_graph *g, bt_value x, int dim, bt_value ids);
bt_value bt_pick(bt_graph *g, bt_value x, int dim, bt_value ids);

/* Batched matmul of [..., m, k] and [..., k, n], with the same leading dims. Either may be
 * transposed. */
typedef enum { BT_PLAIN, BT_FIRST_TRANSPOSED, BT_SECOND_TRANSPOSED } bt_transposition;
bt_value bt_matmul(bt_graph *g, bt_value a, bt_value b, bt_transposition transposition);

#endif
