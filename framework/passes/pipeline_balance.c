#include "passes/pipeline_balance.h"

#include <math.h>
#include <stdlib.h>

#include "passes/cost.h"

static int trained_blocks_of(const bt_graph *g)
{
    return g->frozen_model.head ? g->frozen_model.first_block : g->blocks;
}

int bt_block_of_node(const bt_graph *g, const bt_node *node)
{
    const bool frozen = node->origin.in_frozen_model;
    const int first = frozen ? trained_blocks_of(g) : 0;
    const int end = frozen ? g->blocks : trained_blocks_of(g);
    const int block = BT_MAX(BT_MIN(node->origin.blocks_begun, end) - 1, first);
    /* Under LoRA a reference's block reads the weights of the trained block in its place. */
    return g->blocks == 2 * first ? block - first : block;
}

static double batch_bytes(const bt_graph *g, const bt_node *node)
{
    double bytes = 0;
    for (int i = 0; i < BT_INPUT_SLOTS + BT_MAX_OUTPUTS; i++) {
        const bt_type *type =
            bt_type_of(g, i < BT_INPUT_SLOTS ? node->in[i] : node->out[i - BT_INPUT_SLOTS]);
        bytes += bt_shape_find(&type->shape, BT_ROLE_BATCH) >= 0 ? (double)bt_type_bytes(type) : 0;
    }
    return bytes;
}

/* Only work on the batch counts, so that the cut is the same for any micro-batch. */
bool bt_stage_cut_measure(const bt_graph *g, bt_stage_cut *cut)
{
    *cut = (bt_stage_cut){g->blocks, trained_blocks_of(g), 1,
                          .loads = calloc((size_t)g->blocks + 1, sizeof *cut->loads)};
    BT_EACH(node, g->nodes) {
        if (!cut->loads)
            return false;
        struct bt_block_load *load = &cut->loads[bt_block_of_node(g, node)];
        const double bytes = batch_bytes(g, node);
        load->seconds += bt_nominal_seconds(
            g, bytes > 0 && node->op->flops ? bt_node_cost(g, node) : (bt_cost){.bytes = bytes});
        for (int i = 0;
             i < BT_MAX_OPERANDS && node->in[i] && node->origin.phase == BT_PHASE_FORWARD; i++) {
            const bt_graph_io *io = bt_graph_io_of(g, node->in[i]);
            if (io && io->kind == BT_IO_WEIGHT)
                load->parameters += (double)bt_shape_elements(&io->extent.whole);
        }
    }
    return cut->loads;
}

bool bt_stage_cut_copy(const bt_stage_cut *cut, bt_stage_cut *copy)
{
    const size_t bytes = ((size_t)cut->blocks + 1) * sizeof *cut->loads;
    *copy = *cut;
    return (copy->loads = malloc(bytes)) && memcpy(copy->loads, cut->loads, bytes);
}

typedef struct {
    double squares;
    int start; /* of the last chunk */
} prefix;

/* Minimises the sum of the chunks' squared costs, by dynamic programming. Among equals, the later
 * chunks get more, as they have fewer micro-batches in flight. */
static bool balance(struct bt_block_load *loads, int blocks, int chunks)
{
    const size_t width = (size_t)blocks + 1;
    const int longest = 4 * (int)bt_ceil_div(blocks, chunks);
    if (chunks == 1) {
        for (int block = 0; block < blocks; block++)
            loads[block].chunk = 0;
        return true;
    }
    prefix *best = calloc(((size_t)chunks + 1) * width, sizeof *best);
    if (!best)
        return false;
    for (int end = 1; end <= blocks; end++)
        best[end].squares = INFINITY;
    for (int chunk = 1; chunk <= chunks; chunk++) {
        const prefix *before = best + (size_t)(chunk - 1) * width;
        for (int end = chunk; end <= blocks; end++) {
            prefix *own = best + (size_t)chunk * width + end;
            double seconds = 0;
            own->squares = INFINITY;
            for (int start = end - 1; start >= BT_MAX(chunk - 1, end - longest); start--) {
                seconds += loads[start].seconds;
                const double squares = before[start].squares + seconds * seconds;
                if (squares <= own->squares * (1 + 1e-9))
                    *own = (prefix){squares, start};
            }
        }
    }
    for (int chunk = chunks, end = blocks; chunk > 0; chunk--)
        for (const int start = best[(size_t)chunk * width + (size_t)end].start; end > start;)
            loads[--end].chunk = chunk - 1;
    free(best);
    return true;
}

/* Gives chunk `to` a block more and chunk `from` one fewer. Those in between move along. */
static void move_block(bt_stage_cut *cut, int from, int to)
{
    struct bt_block_load *loads = cut->loads;
    const int step = to > from ? 1 : -1, first = step > 0 ? 0 : cut->trained_blocks - 1;
    for (int block = first; block + step >= 0 && block + step < cut->trained_blocks; block += step)
        if (loads[block + step].chunk != loads[block].chunk &&
            (loads[block].chunk - from) * step >= 0 && (to - loads[block].chunk) * step > 0)
            loads[block].chunk += step;
}

/* Fills in each stage's seconds, and returns the sum of their squares. */
static double add_up_stages(const bt_stage_cut *cut, const bt_mesh *mesh, double *stages)
{
    double squares = 0;
    memset(stages, 0, (size_t)mesh->sizes[BT_AXIS_PIPELINE] * sizeof *stages);
    for (const struct bt_block_load *load = cut->loads; load < cut->loads + cut->blocks; load++)
        stages[bt_mesh_stage_of_chunk(mesh, load->chunk)] += load->seconds;
    for (int stage = 0; stage < mesh->sizes[BT_AXIS_PIPELINE]; stage++)
        squares += stages[stage] * stages[stage];
    return squares;
}

int bt_chunk_blocks(const bt_stage_cut *cut, int chunk)
{
    int blocks = 0;
    for (int block = 0; block < cut->trained_blocks; block++)
        blocks += cut->loads[block].chunk == chunk;
    return blocks;
}

/* Equal chunks make unequal stages where the head outweighs a chunk. So this moves a block from the
 * busiest stage's longest chunk to the idlest stage's cheapest, if that helps. */
static bool even_out_stages(bt_stage_cut *cut, const bt_mesh *mesh, double *stages)
{
    const double before = add_up_stages(cut, mesh, stages);
    int busiest = 0, idlest = 0;
    for (int stage = 0; stage < mesh->sizes[BT_AXIS_PIPELINE]; stage++) {
        busiest = stages[stage] > stages[busiest] * (1 + 1e-9) ? stage : busiest;
        idlest = stages[stage] < stages[idlest] * (1 + 1e-9) ? stage : idlest;
    }
    int from = bt_mesh_chunk(mesh, busiest, 0), to = bt_mesh_chunk(mesh, idlest, 0);
    for (int v = 1; v < mesh->interleave; v++) {
        const int giver = bt_mesh_chunk(mesh, busiest, v), taker = bt_mesh_chunk(mesh, idlest, v);
        from = bt_chunk_blocks(cut, giver) > bt_chunk_blocks(cut, from) ? giver : from;
        to = bt_chunk_seconds(cut, taker) < bt_chunk_seconds(cut, to) * (1 + 1e-9) ? taker : to;
    }
    if (bt_chunk_blocks(cut, from) < 2)
        return false;
    move_block(cut, from, to);
    if (add_up_stages(cut, mesh, stages) < before * (1 - 1e-6))
        return true;
    move_block(cut, to, from);
    return false;
}

bool bt_stage_cut_balance(bt_stage_cut *cut, const bt_mesh *mesh)
{
    const int frozen = cut->blocks - cut->trained_blocks,
              chunks = cut->chunks = bt_mesh_chunks(mesh);
    if (cut->trained_blocks < chunks || (frozen > 0 && frozen < chunks))
        return true;
    double *stages = calloc((size_t)mesh->sizes[BT_AXIS_PIPELINE], sizeof *stages);
    const bool balanced =
        stages && balance(cut->loads, cut->trained_blocks, chunks) &&
        (frozen == 0 || balance(cut->loads + cut->trained_blocks, frozen, chunks));
    while (balanced && mesh->interleave > 1 && even_out_stages(cut, mesh, stages))
        continue;
    free(stages);
    return balanced;
}

double bt_chunk_seconds(const bt_stage_cut *cut, int chunk)
{
    double seconds = 0;
    for (int block = 0; block < BT_MAX(cut->blocks, 1); block++)
        seconds += cut->loads[block].chunk == chunk ? cut->loads[block].seconds : 0;
    return seconds;
}

enum { WORK, PARAMETERS, ACTIVATIONS, MEASURES };

/* A chunk has about as many micro-batches in flight as there are chunks from it on. */
static void measure_stage(const bt_stage_cut *cut, const bt_mesh *mesh, int stage, double *measures)
{
    memset(measures, 0, MEASURES * sizeof *measures);
    for (const struct bt_block_load *load = cut->loads; load < cut->loads + cut->blocks; load++) {
        if (bt_mesh_stage_of_chunk(mesh, load->chunk) != stage)
            continue;
        measures[WORK] += load->seconds;
        measures[PARAMETERS] += load->parameters;
        measures[ACTIVATIONS] +=
            load < cut->loads + cut->trained_blocks ? cut->chunks - load->chunk : 0;
    }
}

bool bt_stage_stands_out(const bt_stage_cut *cut, const bt_mesh *mesh, int stage)
{
    const int stages = mesh->sizes[BT_AXIS_PIPELINE];
    if (stage <= 1 || stage == stages - 1)
        return true;
    double own[MEASURES], other[MEASURES];
    unsigned leads = BT_BIT(MEASURES) - 1;
    measure_stage(cut, mesh, stage, own);
    for (int rival = 0; rival < stages && leads; rival++) {
        measure_stage(cut, mesh, rival, other);
        for (int i = 0; i < MEASURES; i++)
            if (other[i] > own[i] * (rival < stage ? 1 - 1e-9 : 1 + 1e-9))
                leads &= ~BT_BIT(i);
    }
    return leads;
}
