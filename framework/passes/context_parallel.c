/* Context parallelism past the KV heads. Attention is left sharded by the sequence, and this pass
 * gives each rank its keys.
 *
 * Groups of ranks first exchange the sequence for heads, as far as the heads go (Ulysses). The
 * ranks that then have the same heads all-gather their keys and values, in the backward pass again,
 * so that none are saved. Under a causal mask later queries cost more, so each rank swaps the
 * second half of its queries with the rank at the other end of the sequence. */
#include <stdlib.h>

#include "graph/signature.h"
#include "ops/attention.h"
#include "ops/collective.h"
#include "passes/parallel.h"

enum { SEQUENCE_DIM = 1, MEMBER_DIM = 3, HALVES = 2 };

/* What a value of the rank's own tokens becomes for attention. */
typedef struct {
    bt_value by_heads, halves[HALVES];
    bt_value keys, values; /* of a packed QKV tensor */
} exchanged;

typedef struct {
    bt_graph *g;
    const bt_mesh *mesh;
    exchanged *values;
    int halves; /* of the node in hand: 1 where all queries cost the same */
} context_pass;

/* Which dims of a tensor are its heads, and its queries or keys. */
typedef struct {
    int heads, queries, keys;
} dims;

static int dim_of(const bt_label *labels, char letter)
{
    for (int dim = 0; dim < BT_MAX_RANK; dim++)
        if (labels[dim].letter == letter)
            return dim;
    return BT_NO_DIM;
}

static dims dims_of(const bt_label *labels)
{
    return (dims){dim_of(labels, 'h'), dim_of(labels, 't'), dim_of(labels, 's')};
}

/* Cuts one dim among the axis's ranks, and joins another. Either may be BT_NO_DIM. */
static bt_value reshard(const context_pass *p, const bt_op *op, bt_axis axis, bt_value x, int cut,
                        int joined)
{
    const int parts = bt_mesh_size(p->mesh, axis);
    bt_shape shape = bt_shape_of(p->g, x);
    if (cut != BT_NO_DIM && shape.dims[cut].size % parts != 0)
        return bt_graph_fail(
            p->g, "%d context ranks cannot share the heads of %s: change parallel.context", parts,
            bt_type_text(bt_type_of(p->g, x)).text);
    if (cut != BT_NO_DIM)
        shape.dims[cut].size /= parts;
    if (joined != BT_NO_DIM)
        shape.dims[joined].size *= parts;
    return bt_communicate(p->g, p->mesh, (bt_collective){op, axis, cut, .gathered = joined}, x,
                          shape);
}

static bt_value by_heads(const context_pass *p, bt_value x, dims d)
{
    const int sequence = BT_MAX(d.queries, d.keys);
    bt_value *known = &p->values[x].by_heads;
    if (!*known && d.heads == BT_NO_DIM && sequence == BT_NO_DIM)
        *known = x;
    if (!*known)
        *known = reshard(p,
                         d.heads == BT_NO_DIM    ? &bt_op_all_gather
                         : sequence == BT_NO_DIM ? &bt_op_own_part
                                                 : &bt_op_all_to_all,
                         BT_AXIS_ULYSSES, x, d.heads, sequence);
    return *known;
}

/* A gradient that has only heads, as the sinks' has, becomes a partial sum with zeros for the rest.
 */
static bt_value by_tokens(const context_pass *p, bt_value x, dims d)
{
    const int sequence = BT_MAX(d.queries, d.keys);
    if (sequence != BT_NO_DIM)
        return reshard(p, &bt_op_all_to_all, BT_AXIS_ULYSSES, x, sequence, d.heads);
    const int own = bt_mesh_index(p->mesh, BT_AXIS_ULYSSES);
    const bt_shape shape = bt_shape_of(p->g, x);
    for (int rank = 0; rank < bt_mesh_size(p->mesh, BT_AXIS_ULYSSES); rank++) {
        const bt_value zeros = bt_full(p->g, bt_dtype_of(p->g, x), shape, 0);
        if (rank != own)
            x = bt_concatenate(p->g, rank < own ? zeros : x, rank < own ? x : zeros, d.heads);
    }
    return x;
}

static bt_value swapped(const context_pass *p, bt_value x)
{
    return reshard(p, &bt_op_swap, BT_AXIS_KV_GATHER, x, BT_NO_DIM, BT_NO_DIM);
}

static void balance(const context_pass *p, bt_value x, int dim, bt_value halves[HALVES])
{
    halves[0] = halves[1] = x;
    if (dim == BT_NO_DIM || p->halves == 1)
        return;
    const bt_parts parts = bt_cut(p->g, x, dim, bt_shape_of(p->g, x).dims[dim].size / 2);
    halves[0] = parts.first;
    halves[1] = swapped(p, parts.rest);
}

static bt_value all_keys(const context_pass *p, bt_value own)
{
    return reshard(p, &bt_op_all_gather, BT_AXIS_KV_GATHER, own, BT_NO_DIM, SEQUENCE_DIM);
}

/* The keys go first, since nothing that the backward pass computes holds them up. */
static void gather_keys(const context_pass *p, const bt_node *node, const bt_inference *signature,
                        bt_node *halves)
{
    exchanged *packed = &p->values[node->in[BT_ATTENTION_Q]];
    if (!node->in[BT_ATTENTION_K] && !packed->keys) {
        const bt_qkv split =
            bt_split_qkv(p->g, by_heads(p, node->in[BT_ATTENTION_Q],
                                        dims_of(signature->operand_labels[BT_ATTENTION_Q])));
        packed->by_heads = split.q;
        packed->keys = split.k;
        packed->values = split.v;
    }
    for (int i = BT_ATTENTION_K; i <= BT_ATTENTION_V; i++)
        halves[0].in[i] = halves[1].in[i] = all_keys(
            p, node->in[i] ? by_heads(p, node->in[i], dims_of(signature->operand_labels[i]))
               : i == BT_ATTENTION_K ? packed->keys
                                     : packed->values);
}

static void take_queries(const context_pass *p, const bt_node *node, const bt_inference *signature,
                         bt_node *halves)
{
    for (int i = 0; i < BT_MAX_OPERANDS; i++) {
        const dims d = dims_of(signature->operand_labels[i]);
        bt_value *known = p->values[node->in[i]].halves;
        if (!node->in[i] || d.keys != BT_NO_DIM)
            continue;
        /* Layers share the positions, and a layer with a window takes them whole. */
        bt_value own[HALVES];
        known = i == BT_ATTENTION_POSITIONS && p->halves == 1 ? memset(own, 0, sizeof own) : known;
        if (!known[0])
            balance(p, by_heads(p, node->in[i], d), d.queries, known);
        for (int half = 0; half < HALVES; half++)
            halves[half].in[i] = known[half];
    }
}

static void attend(const context_pass *p, bt_node *node, int half)
{
    const bt_shape queries = bt_shape_of(p->g, node->in[BT_ATTENTION_Q]);
    const int ranks = bt_mesh_size(p->mesh, BT_AXIS_KV_GATHER),
              own = bt_mesh_index(p->mesh, BT_AXIS_KV_GATHER);
    const int64_t block = half ? 2 * (ranks - 1 - own) + 1 : p->halves * own;
    const int64_t first_head = bt_mesh_index(p->mesh, BT_AXIS_ULYSSES) * queries.dims[2].size;
    node->attributes[BT_ATTENTION_LATER_KEYS].integer =
        ((int64_t)p->halves * ranks - 1 - block) * queries.dims[SEQUENCE_DIM].size;
    node->op = node->op->gradient ? &bt_op_attention_unpacked : &bt_op_attention_unpacked_backward;
    node->op->take_shard(node, &(bt_split){'h', .first = first_head});
    *node = bt_emit(p->g, *node);
}

/* An output for the rank's own tokens and the heads that it has after Ulysses. */
static bt_value merged(const context_pass *p, const bt_node *halves, int output, dims d)
{
    const bt_value first = halves[0].out[output], second = halves[1].out[output];
    if (d.queries != BT_NO_DIM)
        return p->halves == 1 ? first : bt_concatenate(p->g, first, swapped(p, second), d.queries);
    const bt_value sum = p->halves == 1 ? first : bt_add(p->g, first, second);
    return d.keys == BT_NO_DIM
               ? sum
               : reshard(p, &bt_op_reduce_scatter, BT_AXIS_KV_GATHER, sum, d.keys, BT_NO_DIM);
}

static void give_results(const context_pass *p, const bt_node *node, bt_node *halves)
{
    bt_graph *g = p->g;
    bt_inference signature;
    bt_value results[BT_MAX_OUTPUTS] = {0};
    if (bt_graph_failed(g) || bt_signature_infer(g, &halves[0], &signature, &g->error) != BT_OK)
        return;
    for (int i = 0; i < signature.outputs; i++)
        results[i] = merged(p, halves, i, dims_of(signature.output_labels[i]));
    if (!node->in[BT_ATTENTION_K] && !node->op->gradient)
        results[0] = bt_concatenate(
            g, results[0],
            bt_concatenate(g, results[BT_ATTENTION_DK], results[BT_ATTENTION_DV], MEMBER_DIM),
            MEMBER_DIM);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++) {
        if (!node->out[i])
            continue;
        const bt_value result = by_tokens(p, results[i], dims_of(signature.output_labels[i]));
        bt_graph_append(g, bt_copy_node(g, result, node->out[i]));
        for (int half = 0; half < p->halves && node->op->gradient; half++)
            p->values[node->out[i]].halves[half] = halves[half].out[i];
    }
}

static void rewrite(context_pass *p, bt_node node)
{
    bt_inference signature;
    p->g->origin = node.origin;
    if (bt_signature_infer(p->g, &node, &signature, &p->g->error) != BT_OK)
        return;
    const int64_t tokens = bt_node_extent(&node, 't');
    if (node.in[BT_ATTENTION_K] && bt_node_extent(&node, 's') != tokens)
        bt_graph_fail(p->g, "context parallelism past the KV heads needs a key for each query: "
                            "lower parallel.context");
    const bool is_uneven = node.attributes[BT_ATTENTION_CAUSAL].integer &&
                           !node.attributes[BT_ATTENTION_WINDOW].integer;
    p->halves = is_uneven && tokens * p->mesh->ulysses % HALVES == 0 ? HALVES : 1;
    bt_node halves[HALVES] = {node, node};
    gather_keys(p, &node, &signature, halves);
    take_queries(p, &node, &signature, halves);
    for (int half = 0; half < p->halves && !bt_graph_failed(p->g); half++)
        attend(p, &halves[half], half);
    give_results(p, &node, halves);
}

void bt_gather_keys(bt_graph *g, const bt_mesh *mesh)
{
    context_pass p = {g, mesh, .values = calloc(g->types.count, sizeof *p.values)};
    if (!p.values) {
        bt_graph_fail_allocation(g);
        return;
    }
    const struct bt_origin outside = g->origin;
    bt_node_list nodes = bt_graph_take_nodes(g);
    BT_EACH(node, nodes) {
        if (node->op->gathers_keys && !bt_graph_failed(g))
            rewrite(&p, *node);
        else
            bt_graph_keep(g, node);
    }
    g->origin = outside;
    bt_graph_recycle_nodes(g, nodes);
    free(p.values);
    bt_prune(g);
}
