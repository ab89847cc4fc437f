/* SPMD sharding, for data, tensor, sequence and context (Ulysses) parallelism, in one sweep. For
 * each node and axis, the rules in layout.c pick one dim of the op's signature to shard. Operands
 * that have the dim are resharded along it, and the others replicated. An output that has it is
 * sharded too, and one that lacks it is a partial sum. No op is named here. */
#include <stdlib.h>
#include <string.h>

#include "graph/signature.h"
#include "ops/ops.h"
#include "passes/accumulators.h"
#include "passes/layout.h"
#include "passes/parallel.h"

enum { ALL_AXES = BT_BIT(BT_SHARDED_AXES) - 1 };

typedef struct {
    bt_value result;
    bt_layout layout;
    size_t earlier; /* the number of the same value's conversion before it, from 1 */
} conversion;

typedef struct {
    bt_graph *g;
    const bt_mesh *mesh;
    int sequence_blocks;
    bt_graph traced;    /* only its types, as they were */
    bt_layout *layouts; /* by traced value */
    size_t *latest;     /* by traced value: the number of its last conversion, from 1 */
    BT_ARRAY(conversion) conversions;
    bt_graph_io *boundaries[BT_BOUNDARY_COUNT]; /* each may be NULL */
} sharding;

/* How one node is to be sharded. */
typedef struct {
    bt_node node;
    bt_inference signature;
    bt_layout in[BT_MAX_OPERANDS], out[BT_MAX_OUTPUTS];
} partition;

static const bt_shape *whole_shape(const sharding *s, bt_value value)
{
    return &bt_type_of(&s->traced, value)->shape;
}

static bool same_layout(bt_layout a, bt_layout b)
{
    return memcmp(&a, &b, sizeof a) == 0;
}

static void place(const sharding *s, bt_value value, bt_layout layout)
{
    s->layouts[value] = layout;
    bt_shape shape = bt_layout_shape(s->mesh, whole_shape(s, value), layout);
    if (!bt_shape_is_valid(&shape))
        bt_graph_fail(s->g, "%s is too small to give each rank a shard: lower parallel.tensor",
                      bt_type_text(bt_type_of(&s->traced, value)).text);
    s->g->types.items[value].shape = shape;
    /* Context ranks that all-gather keys differ in how many of them their queries see. */
    s->g->has_unequal_shards |=
        s->mesh->ulysses || !bt_layout_is_even(s->mesh, whole_shape(s, value), layout);
}

static bt_value in_layout(sharding *s, bt_value value, bt_layout layout)
{
    if (same_layout(s->layouts[value], layout))
        return value;
    for (size_t number = s->latest[value]; number;) {
        const conversion *known = &s->conversions.items[number - 1];
        if (same_layout(known->layout, layout))
            return known->result;
        number = known->earlier;
    }
    const bt_resharding how = {s->mesh, whole_shape(s, value), s->sequence_blocks};
    bt_value result = bt_reshard(s->g, how, value, s->layouts[value], layout);
    if (BT_PUSH(s->conversions, (conversion){result, layout, s->latest[value]}))
        s->latest[value] = s->conversions.count;
    else
        bt_graph_fail_allocation(s->g);
    return result;
}

/* The dim of a tensor that carries the label, or BT_REPLICATED. */
static int dim_with(const bt_label *labels, bt_label label)
{
    for (int dim = 0; label.letter && dim < BT_MAX_RANK; dim++)
        if (labels[dim].letter == label.letter && labels[dim].position == label.position)
            return dim;
    return BT_REPLICATED;
}

/* Operands first, then outputs. */
static bt_value tensor_of(const partition *p, int index, const bt_label **labels)
{
    bool operand = index < BT_MAX_OPERANDS;
    int output = index - BT_MAX_OPERANDS;
    *labels = operand ? p->signature.operand_labels[index] : p->signature.output_labels[output];
    return operand ? p->node.in[index] : p->node.out[output];
}

static bt_label splittable_label(const sharding *s, const partition *p, bt_role role)
{
    for (int i = 0; i < BT_INPUT_SLOTS; i++) {
        const bt_label *labels;
        const bt_shape *shape = whole_shape(s, tensor_of(p, i, &labels));
        for (int dim = 0; dim < shape->rank; dim++)
            if (shape->dims[dim].role == role && bt_node_may_split(&p->node, labels[dim].letter))
                return labels[dim];
    }
    return (bt_label){0};
}

/* Every context rank computes the whole of what follows from the weights alone, such as a packed
 * adapter: only the tokens' values are exchanged for heads. */
static bool depends_on_tokens(const sharding *s, const partition *p)
{
    for (int i = 0; i < BT_INPUT_SLOTS; i++) {
        const bt_label *labels;
        const bt_value value = tensor_of(p, i, &labels);
        if (bt_shape_find(whole_shape(s, value), BT_ROLE_SEQ) >= 0 ||
            (value && i < BT_MAX_OPERANDS &&
             s->layouts[value].along[BT_AXIS_CONTEXT] != BT_REPLICATED))
            return true;
    }
    return false;
}

static bt_label choose_label(const sharding *s, const partition *p, bt_axis axis)
{
    bt_label label = {0};
    if (s->mesh->sizes[axis] == 1 || (axis == BT_AXIS_CONTEXT && !depends_on_tokens(s, p)))
        return label;
    for (size_t i = 0; i < bt_rule_count && !label.letter; i++)
        if (bt_rules[i].axis == axis)
            label = splittable_label(s, p, bt_rules[i].role);
    return label;
}

/* Under Ulysses, a context rank computes its own heads' part of a per-head parameter's gradient,
 * such as a convolution's. With zeros for the other heads, that is a partial sum like the rest. */
static bool is_gradient_by_heads(const sharding *s, bt_value value, bt_axis axis)
{
    int dim = s->layouts[value].along[axis];
    const bt_shape *whole = whole_shape(s, value);
    return axis == BT_AXIS_CONTEXT && dim >= 0 && whole->dims[dim].role == BT_ROLE_HEADS &&
           bt_shape_find(whole, BT_ROLE_SEQ) < 0;
}

/* The operands whose partial sums the op can carry through to its output. */
static unsigned carried_operands(const sharding *s, const bt_node *node, bt_axis axis)
{
    unsigned present = 0, partial = 0, split = 0;
    for (int i = 0; i < BT_MAX_OPERANDS; i++) {
        int along = node->in[i] ? s->layouts[node->in[i]].along[axis] : BT_REPLICATED;
        present |= node->in[i] ? BT_BIT(i) : 0;
        partial |= along == BT_PARTIAL ? BT_BIT(i) : 0;
        split |= along >= 0 ? BT_BIT(i) : 0;
    }
    if (node->op == &bt_op_add && partial == BT_BIT(0) &&
        is_gradient_by_heads(s, node->in[1], axis))
        return present;
    bool just_one = (partial & (partial - 1)) == 0 && !split;
    return (node->op->linear && partial == present) ||
                   (just_one && (partial & node->op->proportional))
               ? partial
               : 0;
}

/* Whether the op makes a dim that its operands lack and that the tensor axis shards, as a broadcast
 * does. Its small operand is then summed first, so that no rank holds the whole of its output. */
static bool makes_sharded_dim(const sharding *s, const partition *p, bt_axis axis)
{
    bt_label label = axis == BT_AXIS_TENSOR ? choose_label(s, p, axis) : (bt_label){0};
    for (int i = 0; label.letter && i < BT_MAX_OPERANDS; i++)
        if (dim_with(p->signature.operand_labels[i], label) >= 0)
            return false;
    return label.letter;
}

/* For passes/context_parallel.c, which then brings the keys to the queries. */
static void keep_sequence_sharded(partition *p)
{
    for (int i = 0; i < BT_INPUT_SLOTS; i++) {
        const bt_label *labels;
        tensor_of(p, i, &labels);
        const int dim =
            BT_MAX(dim_with(labels, (bt_label){'t', 0}), dim_with(labels, (bt_label){'s', 0}));
        if (i < BT_MAX_OPERANDS)
            p->in[i].along[BT_AXIS_CONTEXT] = dim;
        else
            p->out[i - BT_MAX_OPERANDS].along[BT_AXIS_CONTEXT] = dim < 0 ? BT_PARTIAL : dim;
    }
}

static void partition_axis(const sharding *s, partition *p, bt_axis axis)
{
    const bt_op *op = p->node.op;
    if (axis == BT_AXIS_CONTEXT && s->mesh->ulysses && op->gathers_keys) {
        keep_sequence_sharded(p);
        return;
    }
    unsigned carried = carried_operands(s, &p->node, axis);
    if (carried && makes_sharded_dim(s, p, axis))
        carried = 0;
    bool sums = false;
    bt_label label = carried ? (bt_label){0} : choose_label(s, p, axis);
    unsigned split_operands = 0;
    for (int i = 0; i < BT_MAX_OPERANDS; i++) {
        int dim = dim_with(p->signature.operand_labels[i], label);
        p->in[i].along[axis] = carried & BT_BIT(i) ? BT_PARTIAL : dim;
        split_operands |= dim >= 0 ? BT_BIT(i) : 0;
    }
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        int dim = dim_with(p->signature.output_labels[i], label);
        bool partial = carried || (dim < 0 && (split_operands & ~op->ignores[i]) &&
                                   !(op->combined & BT_BIT(i)));
        p->out[i].along[axis] = partial ? BT_PARTIAL : dim;
        sums |= partial && p->node.out[i];
    }
    for (int i = 0; i < BT_MAX_OPERANDS && sums && bt_mesh_index(s->mesh, axis) > 0; i++)
        if (op->additive & BT_BIT(i))
            p->node.in[i] = BT_NONE;
}

static void resize_attribute(bt_node *node, char letter, int64_t size)
{
    const char *cursor = node->op->attributes;
    bt_attribute_field field;
    for (bt_attribute *value = node->attributes; bt_attribute_next(&cursor, &field); value++)
        if (strcmp(field.kind, "dim") == 0 && field.name[0] == letter)
            value->dim.size = size;
}

static void take_shard_dim(const sharding *s, partition *p, bt_value value, const bt_label *labels,
                           bt_layout layout, int dim)
{
    bt_shard_extent extent = bt_layout_extent(s->mesh, whole_shape(s, value), layout);
    bt_split split = {labels[dim].letter, labels[dim].position, 1, extent.whole.dims[dim].size,
                      .first = extent.starts[dim]};
    for (int later = dim + 1; later < extent.whole.rank && labels[later].letter == split.letter;
         later++)
        split.inner *= extent.whole.dims[later].size;
    while (layout.along[split.axis] != dim)
        split.axis++;
    split.parts = s->mesh->sizes[split.axis];
    resize_attribute(&p->node, split.letter, extent.sizes[dim]);
    if (p->node.op->take_shard && !p->node.op->take_shard(&p->node, &split))
        bt_graph_fail(s->g, "%s cannot be sharded along dim %d: set parallel.%s to 1",
                      p->node.op->name, dim, bt_axis_name((bt_axis)split.axis));
}

/* Tells the node of each sharded dim once, though several tensors and two axes may have it. */
static void take_shard(const sharding *s, partition *p)
{
    bt_label told[BT_MAX_RANK] = {0};
    int told_count = 0;
    for (int i = 0; i < BT_INPUT_SLOTS; i++) {
        const bt_label *labels;
        bt_value value = tensor_of(p, i, &labels);
        bt_layout layout = i < BT_MAX_OPERANDS ? p->in[i] : p->out[i - BT_MAX_OPERANDS];
        for (int axis = 0; value && axis < BT_SHARDED_AXES; axis++) {
            int dim = layout.along[axis];
            if (dim < 0 || dim_with(told, labels[dim]) >= 0)
                continue;
            told[told_count++] = labels[dim];
            take_shard_dim(s, p, value, labels, layout, dim);
        }
    }
}

static bt_layout boundary_layout(const sharding *s, bt_value value)
{
    return bt_layout_by_roles(s->mesh, whole_shape(s, value), ALL_AXES);
}

static void shard_node(sharding *s, const bt_node *node)
{
    bt_graph *g = s->g;
    partition p = {.node = *node};
    g->origin = node->origin;
    bt_signature_infer(&s->traced, &p.node, &p.signature, &g->error);
    /* An accumulator takes the layout of its first contribution. */
    const bt_graph_io *io = bt_graph_io_of(g, node->in[0]);
    if (io && bt_graph_io_is_accumulator(io)) {
        bt_layout layout = s->layouts[node->in[1]];
        if (is_gradient_by_heads(s, node->in[1], BT_AXIS_CONTEXT))
            layout.along[BT_AXIS_CONTEXT] = BT_PARTIAL;
        place(s, node->in[0], layout);
    }

    for (bt_axis axis = 0; axis < (bt_axis)BT_SHARDED_AXES; axis++)
        partition_axis(s, &p, axis);
    take_shard(s, &p);
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        p.node.in[i] = p.node.in[i] ? in_layout(s, p.node.in[i], p.in[i]) : BT_NONE;
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node->out[i])
            place(s, node->out[i], p.out[i]);
    if (p.node.op->partition)
        p.node.op->partition(g, s->mesh, p.node);
    else
        bt_graph_append(g, p.node);

    /* Reshard a pipeline boundary at once, so that an activation is ready when the forward pass
     * ends. */
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++) {
        bt_graph_io *result = s->boundaries[boundary];
        for (int i = 0; result && i < BT_MAX_OUTPUTS; i++)
            if (node->out[i] && result->out == node->out[i])
                result->out = in_layout(s, result->out, boundary_layout(s, result->out));
    }
}

/* Parameters are sharded along the tensor axis, and the batch along the data and context axes. */
static void place_input(const sharding *s, bt_graph_io *io)
{
    const bt_shape *whole = whole_shape(s, io->in);
    unsigned axes = io->kind == BT_IO_BOUNDARY ? ALL_AXES
                    : io->kind == BT_IO_DATA   ? ALL_AXES & ~BT_BIT(BT_AXIS_TENSOR)
                                               : BT_BIT(BT_AXIS_TENSOR);
    bt_layout layout = bt_layout_by_roles(s->mesh, whole, axes);
    place(s, io->in, layout);
    io->extent = bt_layout_extent(s->mesh, whole, layout);
    io->tensor_sharded = layout.along[BT_AXIS_TENSOR] >= 0;
}

/* Checks that an accumulator can be reduced later: the trainer sums the loss over every rank, and
 * the update each gradient over the replicas. */
static void check_accumulator(const sharding *s, bt_graph_io *io)
{
    bt_layout layout = s->layouts[io->out];
    bt_layout stored = bt_layout_by_roles(s->mesh, &io->extent.whole, BT_BIT(BT_AXIS_TENSOR));
    for (bt_axis axis = 0; axis < (bt_axis)BT_SHARDED_AXES; axis++) {
        bool of_parameter = axis == BT_AXIS_TENSOR && io->kind == BT_IO_GRADIENT;
        bool fits = layout.along[axis] == BT_PARTIAL
                        ? stored.along[axis] == BT_REPLICATED
                        : of_parameter && layout.along[axis] == stored.along[axis];
        if (s->mesh->sizes[axis] > 1 && io->out != io->in &&
            (!fits || !same_layout(layout, s->layouts[io->in])))
            bt_graph_fail(s->g, "the ranks cannot reduce %s: set parallel.%s to 1", io->name.text,
                          bt_axis_name(axis));
    }
    io->partial = layout.along[BT_AXIS_TENSOR] == BT_PARTIAL;
}

static void sweep(sharding *s)
{
    bt_graph *g = s->g;
    struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(io, g->ios)
        if (io->in)
            place_input(s, io);
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++)
        s->boundaries[boundary] = bt_graph_io_find(g, bt_boundary_name(boundary), BT_IO_BOUNDARY);
    for (size_t i = 0; i < nodes.count && !bt_graph_failed(g); i++)
        shard_node(s, &nodes.items[i]);
    g->origin = outside;
    BT_EACH(io, g->ios)
        if (bt_graph_io_is_accumulator(io) && !bt_graph_failed(g))
            check_accumulator(s, io);
    bt_graph_recycle_nodes(g, nodes);
}

void bt_shard(bt_graph *g, const bt_mesh *mesh, int sequence_blocks)
{
    sharding s = {g, mesh, sequence_blocks, .layouts = calloc(g->types.count, sizeof(bt_layout)),
                  .latest = calloc(g->types.count, sizeof(size_t))};
    if (s.layouts && s.latest && BT_RESERVE(s.traced.types, g->types.count)) {
        s.traced.types.count = g->types.count;
        memcpy(s.traced.types.items, g->types.items, g->types.count * sizeof(bt_type));
        sweep(&s);
    } else {
        bt_graph_fail_allocation(g);
    }
    free(s.layouts);
    free(s.latest);
    free(s.traced.types.items);
    free(s.conversions.items);
}
