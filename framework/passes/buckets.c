/* Gathers the replicas' collectives into buckets, one for each block, and fixes their order.
 *
 * A bucket of weights is all-gathered one bucket ahead. A bucket of gradients is reduced once the
 * next has begun, and what takes its results waits until that one is complete. All ranks must agree
 * on the order, so nothing here depends on the size of a rank's own shard. */
#include <stdlib.h>

#include "graph/usage.h"
#include "ops/collective.h"
#include "passes/parallel.h"

typedef enum { ELSE, GATHER, REDUCTION, FOLLOWER } role;

typedef struct {
    size_t first, last; /* its members' places in the graph */
    double bytes;
} bucket;

typedef struct {
    role role;
    size_t bucket; /* among those of its role; a follower's is its reduction's */
    double place;  /* in the new order */
    bt_axis axis;
    size_t node;
} entry;

typedef struct {
    bt_graph *g;
    const bt_mesh *mesh;
    double budget;
    bt_usage *usage;
    entry *entries;
    BT_ARRAY(bucket) buckets[FOLLOWER];
} bucketing;

bool bt_node_gathers_weights(const bt_node *node)
{
    bt_axis axis;
    return bt_node_is_collective(node, &axis) && bt_axis_is_of_replicas(axis) &&
           (node->op == &bt_op_all_gather || node->op == &bt_op_all_gather_in_place);
}

/* A collective's matrix in bf16, as if tensor and expert ranks shared it evenly. */
static double nominal_bytes(const bucketing *b, const bt_graph_io *const *matrices,
                            const bt_node *node, bt_axis axis)
{
    const bt_graph_io *io = matrices[node->in[0]] ? matrices[node->in[0]] : matrices[node->out[0]];
    const double parts =
        b->mesh->sizes[BT_AXIS_TENSOR] * (axis == BT_AXIS_EXPERT_REPLICAS ? b->mesh->expert : 1);
    return io ? 2 * (double)bt_shape_elements(&io->extent.whole) / parts : 0;
}

/* By value: the weight that it is, or whose gradient it goes into. */
static void find_matrices(const bt_graph *g, const bt_graph_io **matrices)
{
    BT_EACH(io, g->ios)
        if (io->kind == BT_IO_WEIGHT || io->kind == BT_IO_GRADIENT)
            matrices[io->kind == BT_IO_WEIGHT ? io->in : io->out] =
                bt_graph_io_find(g, io->name.text, BT_IO_WEIGHT);
    for (size_t index = g->nodes.count; index-- > 0;) {
        const bt_node *node = &g->nodes.items[index];
        for (int i = 0; i < BT_INPUT_SLOTS && !node->op->flops; i++)
            if (node->in[i] && !matrices[node->in[i]])
                matrices[node->in[i]] = matrices[node->out[0]];
    }
}

static bool same_block(const bt_node *a, const bt_node *b)
{
    return a->origin.block == b->origin.block && a->origin.blocks_begun == b->origin.blocks_begun &&
           (a->origin.phase == BT_PHASE_FORWARD) == (b->origin.phase == BT_PHASE_FORWARD);
}

static void add_to_bucket(bucketing *b, entry *e, double bytes)
{
    const bt_node *nodes = b->g->nodes.items;
    const size_t count = b->buckets[e->role].count;
    bucket *open = count ? &b->buckets[e->role].items[count - 1] : NULL;
    if (open && same_block(&nodes[open->first], &nodes[e->node]) &&
        open->bytes + bytes <= b->budget)
        *open = (bucket){open->first, e->node, open->bytes + bytes};
    else if (!BT_PUSH(b->buckets[e->role], (bucket){e->node, e->node, bytes}))
        bt_graph_fail_allocation(b->g);
    e->bucket = b->buckets[e->role].count - 1;
}

static void classify(bucketing *b, const bt_graph_io *const *matrices, bt_node_range range)
{
    for (size_t index = range.first; index < range.end; index++) {
        const bt_node *node = &b->g->nodes.items[index];
        entry *e = &b->entries[index];
        *e = (entry){ELSE, .place = (double)index, .node = index};
        const bool is_collective = bt_node_is_collective(node, &e->axis);
        e->axis = is_collective ? e->axis : 0;
        for (int i = 0; i < BT_INPUT_SLOTS; i++) {
            const int32_t producer = node->in[i] ? b->usage[node->in[i]].producer : -1;
            if (producer >= (int32_t)range.first && b->entries[producer].role >= REDUCTION) {
                e->role = FOLLOWER;
                e->bucket = BT_MAX(e->bucket, b->entries[producer].bucket);
            }
        }
        if (e->role == FOLLOWER || !is_collective ||
            (!bt_axis_is_of_replicas(e->axis) && e->axis != BT_AXIS_REPLICATE))
            continue;
        e->role = bt_node_gathers_weights(node) ? GATHER : REDUCTION;
        add_to_bucket(b, e, nominal_bytes(b, matrices, node, e->axis));
    }
}

/* A reduction forces its GEMMs, which the scheduler would keep to hide other collectives. One that
 * works in place costs no memory, so it waits for the next block. */
static size_t next_bucket(const bucketing *b, size_t own)
{
    const bucket *all = b->buckets[REDUCTION].items;
    const bt_node *nodes = b->g->nodes.items, *first = &nodes[all[own].first];
    size_t next = own + 1;
    while (next < b->buckets[REDUCTION].count && first->schedule.only_in &&
           same_block(first, &nodes[all[next].first]))
        next++;
    return next;
}

static double place_of(const bucketing *b, const entry *e, bt_node_range range)
{
    const bucket *all = b->buckets[BT_MIN(e->role, REDUCTION)].items;
    if (e->role == GATHER)
        return (double)all[e->bucket - (e->bucket > 0)].first + (e->bucket ? 0.25 : 0);
    const size_t next = next_bucket(b, e->bucket);
    if (next == b->buckets[REDUCTION].count)
        return e->role == REDUCTION ? (double)all[next - 1].last + 0.5 : (double)range.end;
    return e->role == REDUCTION ? (double)all[next].first : (double)all[next].last + 0.25;
}

static int by_place(const void *left, const void *right)
{
    const entry *a = left, *b = right;
    if (a->place != b->place)
        return a->place < b->place ? -1 : 1;
    return a->axis != b->axis ? (int)a->axis - (int)b->axis
                              : (a->node > b->node) - (a->node < b->node);
}

static void order_segment(bucketing *b, const bt_graph_io *const *matrices, bt_node_range range)
{
    b->buckets[GATHER].count = b->buckets[REDUCTION].count = 0;
    classify(b, matrices, range);
    if (bt_graph_failed(b->g))
        return;
    for (entry *e = b->entries + range.first; e < b->entries + range.end; e++)
        e->place = e->role == ELSE ? e->place : place_of(b, e, range);
    qsort(b->entries + range.first, range.end - range.first, sizeof *b->entries, by_place);
}

static void rearrange(const bucketing *b)
{
    bt_node_list nodes = bt_graph_take_nodes(b->g);
    for (const entry *e = b->entries; e < b->entries + nodes.count; e++) {
        bt_node *node = &nodes.items[e->node];
        const bt_node *next = e + 1 < b->entries + nodes.count ? &nodes.items[e[1].node] : NULL;
        node->schedule.with_next = next && e->role != ELSE && node->op->communicates &&
                                   e[1].place == e->place && e[1].bucket == e->bucket &&
                                   e[1].axis == e->axis && next->op == node->op &&
                                   next->schedule.segment == node->schedule.segment;
        bt_graph_keep(b->g, node);
    }
    bt_graph_recycle_nodes(b->g, nodes);
}

void bt_form_buckets(bt_graph *g, const bt_mesh *mesh, double budget)
{
    bucketing b = {g, mesh, budget, bt_usage_find(g),
                   .entries = calloc(g->nodes.count + 1, sizeof(entry))};
    const bt_graph_io **matrices = calloc(g->types.count, sizeof(bt_graph_io *));
    if (b.usage && b.entries && matrices) {
        find_matrices(g, matrices);
        for (bt_segment_id segment = 0; segment < BT_SEGMENT_COUNT; segment++)
            order_segment(&b, matrices, bt_segment_nodes(g, segment));
    } else {
        bt_graph_fail_allocation(g);
    }
    if (!bt_graph_failed(g))
        rearrange(&b);
    free(matrices);
    free(b.usage);
    free(b.entries);
    free(b.buckets[GATHER].items);
    free(b.buckets[REDUCTION].items);
}
