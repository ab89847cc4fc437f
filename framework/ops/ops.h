/* The ops' descriptors, and the builders that only the framework uses. */
#ifndef BT_OPS_OPS_H
#define BT_OPS_OPS_H

#include "blutrain/ops.h"
#include "graph/graph.h"
#include "ops/call.h"

#define BT_OP(name) extern const bt_op bt_op_##name;
#include "ops/ops.def"
#undef BT_OP

/* x times an fp32 scalar, for gradient rules. */
bt_value bt_scale(bt_graph *g, bt_value x, bt_value factor);

/* Adds a term to the accumulator whose graph input is `input`. */
void bt_accumulate(bt_graph *g, bt_value input, bt_value term);

/* If the value is a parameter, marks it as a linear layer's weight, whose last `contracted` dims
 * are inputs. */
void bt_note_matrix(bt_graph *g, bt_value weight, int contracted);

/* x where the labels are not masked, and 0 elsewhere. */
bt_value bt_where_labelled(bt_graph *g, bt_value labels, bt_value x);

/* The i32 [batch, seq] input that holds the length of each token's document, and 0 for padding. A
 * graph has it only once something asks. */
bt_value bt_document_lengths(bt_graph *g);
#define BT_DOCUMENT_LENGTHS "document_lengths"

/* Zeros in the place of x. */
bt_value bt_clear(bt_graph *g, bt_value x);

/* Turns a forward node of `rope` into one that first norms the queries and keys of `qkv`. False if
 * the node does not rotate exactly those. */
bool bt_rope_take_qk_norm(const bt_graph *g, bt_node *rope, bt_value qkv, bt_value query_weight,
                          bt_value key_weight, double epsilon);

/* Whether it is a node of `norm` that is an RMS norm, and then its epsilon. */
bool bt_node_is_rms_norm(const bt_node *node, double *epsilon);

/* What the kernels call an activation. */
bt_activate bt_activate_of(bt_activation activation);

/* Where a node of `linear`'s family keeps its operands. Fusion moves them between these ops. */
enum { BT_LINEAR_X, BT_LINEAR_WEIGHT, BT_LINEAR_BIAS, BT_LINEAR_SAVED = BT_LINEAR_BIAS };
enum { BT_LINEAR_SCALES = BT_LINEAR_BIAS + 1 };     /* in fp8, the first two operands' scales */
enum { BT_LINEAR_LOW_RANK = BT_LINEAR_SCALES + 2 }; /* the two operands of a term such as LoRA's */
enum { BT_LINEAR_CONTRACTED, BT_LINEAR_FUNCTION };

/* A node of `head_loss` may have its head in fp8 too, and then that copy's scale. */
enum { BT_HEAD_LOSS_HEAD = 1, BT_HEAD_LOSS_FP8 = 4 };

/* A node of `generated` has a bit for each operand that each output may overwrite. */
enum { BT_GENERATED_KERNEL, BT_GENERATED_REUSES };
#define BT_REUSE_BIT(output, operand) ((int64_t)1 << ((output)*BT_GENERATED_INPUTS + (operand)))

/* The prefix of the names of bt_metric's accumulators. */
#define BT_METRIC_PREFIX "metric/"

typedef struct {
    int64_t before, after;
} bt_padding;

/* x with that many `rows` of zeros along `dim`, and `columns` of zeros along its last dim. */
bt_value bt_pad(bt_graph *g, bt_value x, int dim, bt_padding rows, bt_padding columns);

/* For a pass to append: a node that copies one value into another of the same sizes. */
bt_node bt_copy_node(const bt_graph *g, bt_value from, bt_value to);

/* The matrix of that type, from its NF4 words. */
bt_value bt_nf4_unpack(bt_graph *g, bt_value words, bt_type type);

#endif
