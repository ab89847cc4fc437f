/* Cuts the graph for pipeline parallelism. A model chunk (a virtual stage) is a run of blocks,
 * forward and backward. What precedes the first block goes with it, and what follows a block goes
 * with that block. An objective's frozen model is cut in the same way, and its activations travel
 * in one tensor with the trained model's. */
#include <stdio.h>
#include <stdlib.h>

#include "graph/usage.h"
#include "passes/accumulators.h"
#include "passes/parallel.h"

typedef struct {
    int first, last; /* the chunks that read a value; `last` is -1 if none does */
    bool here;
} readers;

typedef struct {
    bt_graph *g;
    const bt_stage_cut *cut;
    int chunk, chunks;
    bt_node_list nodes;
    bt_usage *usage;
    int *accumulators;
    readers *readers; /* by value */
    bt_value boundaries[BT_BOUNDARY_COUNT], frozen_boundaries[BT_BOUNDARY_COUNT];
} cutting;

const char *bt_boundary_name(bt_boundary boundary)
{
    static const char *const names[] = {"activation.in", "activation.out", "gradient.in",
                                        "gradient.out"};
    return names[boundary];
}

static int chunk_of(const cutting *c, const bt_node *node)
{
    return c->cut->loads[bt_block_of_node(c->g, node)].chunk;
}

static void note_crossing(cutting *c, bt_value value, const bt_node *producer, int reader)
{
    const int sender = chunk_of(c, producer);
    if (sender == reader || (sender != c->chunk && reader != c->chunk))
        return;
    bt_boundary boundary = sender < reader ? BT_ACTIVATION_IN : BT_GRADIENT_IN;
    bt_value *known = (producer->origin.in_frozen_model ? c->frozen_boundaries : c->boundaries) +
                      boundary + (sender == c->chunk);
    if (abs(sender - reader) != 1 || (*known && *known != value))
        bt_graph_fail(c->g, "a pipeline needs each block to send one tensor to the next, and no "
                            "more: set parallel.pipeline to 1");
    *known = value;
}

static void find_readers(cutting *c)
{
    for (size_t value = 0; value < c->g->types.count; value++)
        c->readers[value] = (readers){c->chunks, -1, false};
    BT_EACH(node, c->nodes) {
        int reader = chunk_of(c, node);
        for (int i = 0; i < BT_INPUT_SLOTS; i++) {
            bt_value value = node->in[i];
            readers *r = &c->readers[value];
            *r = (readers){BT_MIN(r->first, reader), BT_MAX(r->last, reader),
                           r->here || reader == c->chunk};
            int32_t producer = c->usage[value].producer;
            if (value && producer != BT_BEFORE_GRAPH && c->accumulators[value] == BT_NO_IO)
                note_crossing(c, value, &c->nodes.items[producer], reader);
        }
    }
}

static void split_incoming(cutting *c)
{
    bt_graph *g = c->g;
    const bt_value own = c->boundaries[BT_ACTIVATION_IN],
                   frozen = c->frozen_boundaries[BT_ACTIVATION_IN];
    if (!frozen || bt_graph_failed(g))
        return;
    bt_type both = *bt_type_of(g, own);
    bt_dim *width = &both.shape.dims[both.shape.rank - 1];
    const int64_t own_width = width->size;
    width->size += bt_shape_of(g, frozen).dims[both.shape.rank - 1].size;
    c->boundaries[BT_ACTIVATION_IN] = bt_value_create(g, both);
    if (bt_cut(g, c->boundaries[BT_ACTIVATION_IN], -1, own_width).first) {
        g->nodes.items[g->nodes.count - 1].out[0] = own;
        g->nodes.items[g->nodes.count - 1].out[1] = frozen;
    }
}

static void join_outgoing(cutting *c)
{
    bt_value *own = &c->boundaries[BT_ACTIVATION_OUT],
             *frozen = &c->frozen_boundaries[BT_ACTIVATION_OUT];
    if (*frozen)
        *own = bt_concatenate(c->g, *own, *frozen, -1);
    *frozen = BT_NONE;
}

/* Each chunk adds to its own copy of an accumulator, so the chain of additions is rejoined without
 * the other chunks' links. */
static void keep_nodes(cutting *c)
{
    split_incoming(c);
    BT_EACH(io, c->g->ios)
        if (bt_graph_io_is_accumulator(io))
            io->out = io->in;
    BT_EACH(original, c->nodes) {
        bt_node node = *original;
        if (chunk_of(c, &node) != c->chunk)
            continue;
        if (node.origin.phase != BT_PHASE_FORWARD)
            join_outgoing(c);
        int accumulator = c->accumulators[node.out[0]];
        if (accumulator != BT_NO_IO) {
            node.in[0] = c->g->ios.items[accumulator].out;
            c->g->ios.items[accumulator].out = node.out[0];
        }
        bt_graph_keep(c->g, &node);
    }
    join_outgoing(c);
}

static void keep_ios(const cutting *c)
{
    size_t kept = 0;
    BT_EACH(io, c->g->ios) {
        readers r = c->readers[io->in];
        if (bt_graph_io_is_accumulator(io) ? io->out == io->in : !r.here)
            continue;
        io->tied = bt_graph_io_is_parameter(io) && r.first != r.last;
        if (io->tied && (r.first != 0 || r.last != c->chunks - 1 ||
                         (c->chunk != r.first && c->chunk != r.last)))
            bt_graph_fail(c->g,
                          "only the first and last stage can share a weight, as with %s: set "
                          "parallel.pipeline to 1",
                          io->name.text);
        c->g->ios.items[kept++] = *io;
    }
    c->g->ios.count = kept;
}

static void add_boundaries(const cutting *c)
{
    for (bt_boundary boundary = 0; boundary < BT_BOUNDARY_COUNT; boundary++) {
        bt_graph_io io = {.kind = BT_IO_BOUNDARY};
        snprintf(io.name.text, sizeof io.name.text, "%s", bt_boundary_name(boundary));
        bool incoming = boundary == BT_ACTIVATION_IN || boundary == BT_GRADIENT_IN;
        *(incoming ? &io.in : &io.out) = c->boundaries[boundary];
        if (c->boundaries[boundary] && !BT_PUSH(c->g->ios, io))
            bt_graph_fail_allocation(c->g);
    }
}

void bt_cut_chunk(bt_graph *g, const bt_stage_cut *cut, int chunk)
{
    const int frozen = cut->blocks - cut->trained_blocks;
    const int fewest = g->frozen_model.head ? BT_MIN(frozen, cut->trained_blocks) : cut->blocks;
    if (fewest < cut->chunks)
        bt_graph_fail(g, "%d blocks are too few for %d pipeline chunks: lower parallel.pipeline",
                      fewest, cut->chunks);
    if (g->blocks != cut->blocks)
        bt_graph_fail(g, "a pipeline needs the same blocks in training and in validation: set "
                         "parallel.pipeline to 1");
    cutting c = {g,
                 cut,
                 chunk,
                 cut->chunks,
                 .usage = bt_usage_find(g),
                 .accumulators = bt_accumulators_find(g)};
    c.readers = calloc(g->types.count, sizeof *c.readers);
    if (c.usage && c.accumulators && c.readers) {
        c.nodes = bt_graph_take_nodes(g);
        find_readers(&c);
        keep_nodes(&c);
        keep_ios(&c);
        add_boundaries(&c);
        bt_graph_io_reindex(g);
    } else {
        bt_graph_fail_allocation(g);
    }
    bt_graph_recycle_nodes(g, c.nodes);
    free(c.usage);
    free(c.accumulators);
    free(c.readers);
}
