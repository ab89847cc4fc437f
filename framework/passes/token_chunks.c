/* Cuts tensor parallelism's all-gathers and reduce-scatters, and the token-wise nodes between them,
 * into chunks of tokens. The scheduler can then run one chunk's GEMMs during another's collectives.
 *
 * A chunk is a run of memory, so nothing is copied. It is some of the micro-batch's sequences, or
 * one of the blocks of a sequence that the tensor ranks shard a block at a time. */
#include <stdlib.h>

#include "graph/signature.h"
#include "graph/usage.h"
#include "ops/collective.h"
#include "ops/parts.h"
#include "passes/parallel.h"

/* Smaller GEMMs would leave too many SMs idle. */
enum { CHUNK_TOKENS = 2048 };

typedef struct {
    bt_value parts[BT_PARTS_MAX];
    bool is_made_in_parts, is_pending;
} chunked_value;

typedef struct {
    bt_graph *g;
    int chunks;
    bool in_backward;
    bt_node_list nodes;
    bt_usage *usage;
    chunked_value *values;
    BT_ARRAY(const bt_node *) pending; /* they go out together, a chunk at a time */
} chunking;

static bool has_tokens(const bt_shape *shape)
{
    return shape->rank > 2 && shape->dims[0].role == BT_ROLE_BATCH &&
           shape->dims[1].role == BT_ROLE_SEQ;
}

/* As dropout's mask does. */
static bool depends_on_offset(const bt_node *node, bt_label label)
{
    bt_node told = *node;
    const bt_split split = {label.letter,  label.position, 1, INT32_MAX,
                            INT32_MAX - 2, BT_AXIS_TENSOR, 2};
    bool differs = node->op->take_shard && !node->op->take_shard(&told, &split);
    for (size_t i = 0; i < BT_COUNT(told.attributes); i++)
        differs |= told.attributes[i].integer != node->attributes[i].integer;
    return differs;
}

static bool must_keep_order(bt_graph *g, const bt_node *node)
{
    bt_node copy = *node;
    bt_inference signature;
    if (!node->op->take_shard || bt_signature_infer(g, &copy, &signature, &g->error) != BT_OK)
        return false;
    const int dim = bt_shape_find(&bt_type_of(g, node->in[0])->shape, BT_ROLE_SEQ);
    return dim >= 0 && depends_on_offset(node, signature.operand_labels[0][dim]);
}

static int64_t greatest_common_divisor(int64_t a, int64_t b)
{
    return b ? greatest_common_divisor(b, a % b) : a;
}

bt_token_chunks bt_choose_token_chunks(bt_graph *g, const bt_mesh *mesh)
{
    const bt_shape tokens = bt_shape_of(g, g->labels);
    const int *sizes = mesh->sizes;
    if (!mesh->overlap || sizes[BT_AXIS_TENSOR] == 1 || tokens.rank != 2)
        return (bt_token_chunks){1, 1};
    const int64_t rows = tokens.dims[0].size / sizes[BT_AXIS_DATA],
                  length = tokens.dims[1].size / sizes[BT_AXIS_CONTEXT];
    const int64_t wanted = rows * length >= (int64_t)BT_PARTS_MAX * CHUNK_TOKENS ? BT_PARTS_MAX : 2;
    int64_t blocks = greatest_common_divisor(wanted / greatest_common_divisor(rows, wanted),
                                             length / sizes[BT_AXIS_TENSOR]);
    BT_EACH(node, g->nodes)
        if (blocks > 1 && must_keep_order(g, node))
            blocks = 1;
    BT_EACH(io, g->ios)
        if (bt_graph_io_is_parameter(io) && bt_shape_find(&io->extent.whole, BT_ROLE_SEQ) >= 0)
            blocks = 1;
    return (bt_token_chunks){(int)greatest_common_divisor(rows * blocks, wanted), (int)blocks};
}

/* The attribute that counts the runs of a collective along the sequence, or 0. */
static int runs_attribute(const chunking *c, const bt_node *node)
{
    bt_axis axis;
    if (!bt_node_is_collective(node, &axis) || axis != BT_AXIS_TENSOR)
        return 0;
    const bt_shape in = bt_shape_of(c->g, node->in[0]), out = bt_shape_of(c->g, node->out[0]);
    const int attribute = node->op == &bt_op_all_gather       ? BT_GATHERED_ROWS
                          : node->op == &bt_op_reduce_scatter ? BT_SCATTERED_ROWS
                                                              : 0;
    return has_tokens(&in) && in.dims[1].size != out.dims[1].size &&
                   node->attributes[attribute].integer % c->chunks == 0
               ? attribute
               : 0;
}

static bool same_label(bt_label a, bt_label b)
{
    return a.letter == b.letter && a.position == b.position;
}

/* What a GEMM's op saves for its backward pass may be in an order of its own, as the experts' is.
 */
static bool is_saved_by_gemm(const chunking *c, bt_value value)
{
    if (!value || c->usage[value].producer < 0)
        return false;
    const bt_op *op = c->nodes.items[c->usage[value].producer].op;
    return op->flops && op->auxiliary & BT_BIT(c->usage[value].output);
}

/* Whether each token's results depend on that token's operands alone. Then `by_token` has a bit for
 * each slot that holds tokens. */
static bool is_token_wise(const chunking *c, const bt_node *node, unsigned *by_token)
{
    const bt_shape first = bt_shape_of(c->g, node->out[0]);
    bt_node copy = *node;
    bt_inference signature;
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++)
        if (is_saved_by_gemm(c, node->in[slot]) ||
            (slot < BT_MAX_OUTPUTS && is_saved_by_gemm(c, node->out[slot])))
            return false;
    if (node->op->communicates || !has_tokens(&first) ||
        first.dims[0].size * first.dims[1].size % c->chunks ||
        bt_signature_infer(c->g, &copy, &signature, &c->g->error) != BT_OK)
        return false;
    const bt_label batch = signature.output_labels[0][0], sequence = signature.output_labels[0][1];
    if (!bt_node_may_split(node, batch.letter) || !bt_node_may_split(node, sequence.letter) ||
        depends_on_offset(node, sequence))
        return false;
    *by_token = 0;
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        const bool is_output = slot >= BT_MAX_OPERANDS;
        const bt_label *labels = is_output ? signature.output_labels[slot - BT_MAX_OPERANDS]
                                           : signature.operand_labels[slot];
        const bool leads = same_label(labels[0], batch) && same_label(labels[1], sequence);
        if (is_output && node->out[slot - BT_MAX_OPERANDS] && !leads)
            return false;
        for (int dim = 0; dim < BT_MAX_RANK && !leads; dim++)
            if (same_label(labels[dim], batch) || same_label(labels[dim], sequence))
                return false;
        *by_token |= leads && node->in[slot] ? BT_BIT(slot) : 0;
    }
    return *by_token != 0;
}

static bool in_chunked_phase(const chunking *c, const bt_node *node)
{
    return c->in_backward || node->origin.phase != BT_PHASE_BACKWARD;
}

static const bt_node *first_reader(const chunking *c, const bt_node *node)
{
    return &c->nodes.items[c->usage[node->out[0]].first_use];
}

static bool is_chunked(const chunking *c, const bt_node *node, unsigned *by_token)
{
    *by_token = BT_BIT(0);
    if (!in_chunked_phase(c, node))
        return false;
    if (runs_attribute(c, node))
        return node->op == &bt_op_reduce_scatter || in_chunked_phase(c, first_reader(c, node));
    bool follows = runs_attribute(c, first_reader(c, node)) == BT_SCATTERED_ROWS && node->op->flops;
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        const int32_t producer = c->usage[node->in[slot]].producer;
        follows |= c->values[node->in[slot]].is_made_in_parts &&
                   c->nodes.items[producer].origin.phase == node->origin.phase;
    }
    return follows && is_token_wise(c, node, by_token);
}

static bt_value new_part(const chunking *c, bt_value whole)
{
    bt_type type = *bt_type_of(c->g, whole);
    type.shape.dims[1].size = type.shape.dims[0].size * type.shape.dims[1].size / c->chunks;
    type.shape.dims[0].size = 1;
    return bt_value_create(c->g, type);
}

static bt_value part_of(const chunking *c, bt_value whole, int chunk)
{
    bt_value *part = &c->values[whole].parts[chunk];
    if (!*part)
        bt_append_part(c->g, whole, chunk, *part = new_part(c, whole));
    return *part;
}

static void append_chunk(const chunking *c, bt_node node, int chunk)
{
    unsigned by_token = BT_BIT(0);
    const int runs = runs_attribute(c, &node);
    if (runs)
        node.attributes[runs].integer /= c->chunks;
    else
        is_token_wise(c, &node, &by_token);
    c->g->origin = node.origin;
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++)
        if (by_token & BT_BIT(slot))
            node.in[slot] = part_of(c, node.in[slot], chunk);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node.out[i]) {
            bt_value *part = &c->values[node.out[i]].parts[chunk];
            node.out[i] = *part = new_part(c, node.out[i]);
        }
    bt_graph_append(c->g, node);
}

/* A join waits for every chunk, so it is put off until something reads the whole. */
static void join(const chunking *c, bt_value whole)
{
    chunked_value *value = &c->values[whole];
    if (!value->is_pending)
        return;
    c->g->origin = c->nodes.items[c->usage[whole].producer].origin;
    bt_append_join(c->g, value->parts, whole);
    value->is_pending = false;
}

static void flush(chunking *c)
{
    for (int chunk = 0; chunk < c->chunks; chunk++)
        for (size_t i = 0; i < c->pending.count; i++)
            append_chunk(c, *c->pending.items[i], chunk);
    c->pending.count = 0;
}

static bool reads_unflushed(const chunking *c, const bt_node *node)
{
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++)
        if (c->values[node->in[slot]].is_pending && !c->values[node->in[slot]].parts[0])
            return true;
    return false;
}

/* What a later phase reads whole is joined in its own, which may be another segment. */
static void end_phase(chunking *c, const bt_node *first, const bt_node *end)
{
    flush(c);
    for (const bt_node *node = first; node < end; node++)
        for (int i = 0; i < BT_MAX_OUTPUTS; i++)
            join(c, node->out[i]);
}

static void sweep(chunking *c)
{
    const bt_node *phase_start = c->nodes.items;
    BT_EACH(node, c->nodes) {
        if (phase_start->origin.phase == BT_PHASE_FORWARD &&
            node->origin.phase != BT_PHASE_FORWARD) {
            end_phase(c, phase_start, node);
            phase_start = node;
        }
        unsigned by_token;
        if (is_chunked(c, node, &by_token)) {
            if (!BT_PUSH(c->pending, node))
                bt_graph_fail_allocation(c->g);
            for (int i = 0; i < BT_MAX_OUTPUTS; i++)
                c->values[node->out[i]].is_made_in_parts = c->values[node->out[i]].is_pending =
                    node->out[i];
            if (node->op == &bt_op_all_gather)
                flush(c);
            continue;
        }
        if (reads_unflushed(c, node) || (node->op->communicates && !bt_node_gathers_weights(node)))
            flush(c);
        for (int slot = 0; slot < BT_INPUT_SLOTS; slot++)
            join(c, node->in[slot]);
        bt_graph_keep(c->g, node);
    }
    end_phase(c, phase_start, c->nodes.items + c->nodes.count);
}

void bt_chunk_tokens(bt_graph *g, int chunks, bool in_backward)
{
    chunking c = {g, chunks, in_backward, .usage = bt_usage_find(g),
                  .values = calloc(g->types.count, sizeof *c.values)};
    if (c.usage && c.values) {
        const struct bt_origin outside = g->origin;
        c.nodes = bt_graph_take_nodes(g);
        sweep(&c);
        g->origin = outside;
        bt_prune(g);
    } else {
        bt_graph_fail_allocation(g);
    }
    bt_graph_recycle_nodes(g, c.nodes);
    free(c.pending.items);
    free(c.usage);
    free(c.values);
}
