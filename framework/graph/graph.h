/* The graph: typed values, nodes in execution order, and the graph's inputs and outputs. */
#ifndef BT_GRAPH_GRAPH_H
#define BT_GRAPH_GRAPH_H

#include "base/array.h"
#include "base/error.h"
#include "blutrain/ops.h"
#include "graph/op.h"
#include "kernels/generated.h"
#include "tensor/extent.h"

enum { BT_NAME_MAX = 128, BT_SCOPE_DEPTH_MAX = 16 };

typedef enum {
    BT_PRECISION_FP32,
    BT_PRECISION_TF32,
    BT_PRECISION_BF16,
    BT_PRECISION_FP8
} bt_precision;

typedef struct {
    char text[BT_NAME_MAX];
} bt_name;

typedef enum {
    BT_IO_DATA,
    BT_IO_WEIGHT,
    BT_IO_COEFFICIENTS,
    BT_IO_GRADIENT,
    BT_IO_BOUNDARY, /* an activation or gradient that pipeline stages send and receive */
} bt_graph_io_kind;

/* A graph input or output: memory that outlives a run of the graph. It holds `in` before and `out`
 * after; either may be BT_NONE. That is how state changes although values are immutable. A
 * parameter and its gradient accumulator are two entries with one name. */
typedef struct {
    bt_name name;
    bt_graph_io_kind kind;
    bt_value in, out;
    double mean, init_std;  /* a parameter's initialisation */
    bt_shard_extent extent; /* this rank's shard of the traced tensor */
    int contracted;         /* of a linear layer's weight: how many last dims are input features */
    bool frozen, adapter;   /* a parameter that is not trained, and one that LoRA adds */
    bool in_base;           /* frozen for good: it has one copy, and checkpoints leave it out */
    bool nf4;               /* such a matrix, kept in four bits */
    bool of_frozen_model;   /* of an objective's reference model or teacher */
    bool averaged;          /* a running average, such as batch norm's */
    double sign_rate;       /* above 0, it is no average, but moves by this against its gradient */
    bool tensor_sharded;    /* sharded by tensor parallelism */
    bool partial;           /* a gradient still to be all-reduced over the tensor ranks */
    bool overwritten;       /* a gradient that need not be zero when a step begins */
    bool tied;              /* a tied embedding, held by the first and last stage */
} bt_graph_io;

/* An auxiliary loss, such as MoE's load-balancing loss. Its gradient's seed, 1, is made in its own
 * block, so that it crosses no pipeline boundary. */
typedef struct {
    bt_value term, seed;
} bt_aux_loss;

/* A generated kernel, which `generated` nodes run. The graph owns its MLIR source. */
typedef struct {
    char *source;
    bt_tiling tiling;
} bt_generated;

typedef BT_ARRAY(bt_node) bt_node_list;

struct bt_graph {
    bt_precision precision;
    BT_ARRAY(bt_type) types; /* by value */
    bt_node_list nodes;
    BT_ARRAY(bt_graph_io) ios;
    bt_node_list spare_nodes; /* empty: memory for the next pass */
    struct bt_graph_io_index {
        uint32_t *by_name, *by_input; /* hash tables of an index into `ios`, plus one */
        size_t size;                  /* of each: a power of two, or 0 */
    } io_index;
    BT_ARRAY(bt_name) scopes; /* paths, each ending in a dot; the first is empty */
    BT_ARRAY(bt_generated) generated;
    BT_ARRAY(bt_rope_table) rope_tables; /* which nodes name by index */
    int blocks;
    bool has_unequal_shards; /* so the stage's other ranks may have tensors of other sizes */

    /* The batch's inputs that any layer may read, without the model passing them along. Each may be
     * BT_NONE. */
    bt_value sample_keys;        /* i64[batch] that seed dropout, in training */
    bt_value document_positions; /* i32[batch, seq], for packed sequences */
    bt_value labels, loss_scale; /* in training and validation */
    bt_value loss;               /* in training: the accumulator that auxiliary losses add to */
    bool scales_per_sample;      /* loss_scale is one over the samples, not over the labels */
    BT_ARRAY(bt_aux_loss) aux_losses;
    double logit_cap;         /* from bt_cap_logits, or 0 */
    int64_t logit_rows;       /* the most that the LM head takes at once; 0 leaves it to the op */
    int64_t length_threshold; /* from bt_document_exceeds, or 0 */

    /* An objective's frozen model follows the trained one, and its blocks count on from there. */
    struct {
        int first_block; /* 0 without one */
        bt_value head;
        double logit_cap;
    } frozen_model;

    /* In the optimizer's update, bt_metric adds the sum of a vector times metric_scale, or nothing
     * while that is negative. */
    bool is_update;
    double metric_scale;

    bt_value unit; /* the 1 that seeds the backward pass; rules need not multiply by it */

    struct bt_origin origin; /* given to new nodes */
    struct bt_origin outer[BT_SCOPE_DEPTH_MAX];
    int depth;
    bt_error error; /* the first failure */

    /* Eager mode's callbacks, for each new graph input and each new node. */
    struct bt_observer {
        void (*on_io)(bt_graph *g, const bt_graph_io *io);
        void (*on_node)(bt_graph *g, const bt_node *node);
    } * observer;
};

bt_status bt_graph_create(bt_precision precision, bt_graph **out, bt_error *err);
void bt_graph_destroy(bt_graph *g); /* accepts NULL */

/* Empties the graph, and keeps its observer. */
void bt_graph_clear(bt_graph *g);

/* Copies out the graph's first error, if it has one. */
bt_status bt_graph_status(const bt_graph *g, bt_error *err);
bool bt_graph_failed(const bt_graph *g);
bt_value bt_graph_fail_allocation(bt_graph *g);

/* The dtype of weights and activations. */
bt_dtype bt_precision_dtype(bt_precision precision);
const char *bt_precision_name(bt_precision precision);

const bt_type *bt_type_of(const bt_graph *g, bt_value value);
bt_value bt_value_create(bt_graph *g, bt_type type);

/* Checks of the arguments of public builders. Each fails the graph if the argument is invalid. */
bool bt_type_check(bt_graph *g, const bt_type *type);
bt_value bt_required(bt_graph *g, bt_value value, const char *caller);

/* The bytes of all the node's inputs and outputs. */
double bt_node_bytes(const bt_graph *g, const bt_node *node);

/* Adds a node with that op, inputs and attributes, in the current scope, and returns it with its
 * outputs. They are all BT_NONE if it failed. */
bt_node bt_emit(bt_graph *g, bt_node node);

/* Checks a node that has been changed in place, and fills in its extents again. */
void bt_node_refresh(bt_graph *g, bt_node *node);

/* Like bt_emit, for a node of one output whose type does not follow from its operands. */
bt_value bt_emit_as(bt_graph *g, bt_node node, bt_type type);

/* For passes: they take the nodes out, and append nodes whose outputs and origin are already set.
 * Values keep their numbers, so no pass maps old ones to new. The caller then gives the list
 * back, for the next pass to fill: fresh pages would cost a deep model more than most passes do. */
bt_node_list bt_graph_take_nodes(bt_graph *g);
void bt_graph_recycle_nodes(bt_graph *g, bt_node_list nodes);
void bt_graph_append(bt_graph *g, bt_node node);

/* Makes the last node write `output` in place of its first output, `made`, so that the readers of
 * a node that a pass has replaced need no change. Does nothing if `made` is BT_NONE. */
void bt_graph_redirect(bt_graph *g, bt_value made, bt_value output);
/* Appends a node whose op, attributes and types the pass has not changed, without checking it
 * again. */
void bt_graph_keep(bt_graph *g, const bt_node *node);

/* Both fail the graph if the name is too long. bt_scoped_name prefixes the current scope. */
bt_name bt_name_format(bt_graph *g, const char *format, ...) BT_PRINTF(2);
bt_name bt_scoped_name(bt_graph *g, const char *name);

/* Adds a graph input whose `in` is a new value of that type, and returns the value. */
bt_value bt_graph_io_add(bt_graph *g, bt_graph_io io, bt_type type);
bt_graph_io *bt_graph_io_find(const bt_graph *g, const char *name, bt_graph_io_kind kind);
bt_graph_io *bt_graph_io_of(const bt_graph *g, bt_value in); /* or NULL */
void bt_graph_io_reindex(bt_graph *g); /* after a pass has reordered or changed `ios` */
const bt_type *bt_graph_io_type(const bt_graph *g, const bt_graph_io *io);
bool bt_graph_io_is_parameter(const bt_graph_io *io);
const char *bt_name_within_model(const bt_graph_io *io);        /* without a frozen model's scope */
uint64_t bt_graph_io_key(const bt_graph_io *io, uint64_t seed); /* for its initialisation */

/* The node whose first output is the value, or NULL. It is quick for a recent one. */
const bt_node *bt_latest_producer(const bt_graph *g, bt_value value);

bt_value bt_input(bt_graph *g, const char *name, bt_dtype dtype, bt_shape shape);
void bt_output(bt_graph *g, const char *name, bt_value value);

/* Declares that the memory of `input` ends up holding `value`. */
void bt_overwrite(bt_graph *g, bt_value input, bt_value value);

#endif
