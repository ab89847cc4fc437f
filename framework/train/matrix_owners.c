#include "train/matrix_owners.h"

#include <stdlib.h>

typedef struct bt_update_context context;
typedef struct bt_matrix_call call;

/* What a value depends on: a bit for each call of gather_matrix, and these. */
enum {
    GATHERS = BT_BIT(BT_DIVIDED_CALLS) - 1,
    THIS_RANK = BT_BIT(BT_DIVIDED_CALLS),
    SIDE_EFFECTS = BT_BIT(BT_DIVIDED_CALLS + 1), /* a collective, or an op that works in place */
};

static bt_matrix_layout layout_of(const context *c)
{
    return bt_matrix_layout_of(c->store, &c->store->buckets.items[c->bucket]);
}

static bt_value answer(bt_graph *g, const bt_update *update, bool gathers, bt_value in)
{
    context *c = (context *)update->context;
    const bt_bucket *bucket = &c->store->buckets.items[c->bucket];
    if (!bucket->matrix)
        return bt_graph_fail(g, "%s is no matrix: set the optimizer's of_matrices",
                             c->store->parameters.items[bucket->parameter].io.name.text);
    const bt_matrix_layout m = layout_of(c);
    call *known = c->call_count < BT_DIVIDED_CALLS ? &c->calls[c->call_count++] : &(call){0};
    known->gathers = gathers;
    known->in = in;
    if (known->given)
        known->out = gathers ? known->given : bt_matrix_arrive(g, &m, known->given);
    else
        known->out = (gathers ? bt_matrix_gather : bt_matrix_shard)(g, &m, in);
    return known->out;
}

static bt_value gather_matrix(bt_graph *g, const bt_update *update, bt_value shard)
{
    return answer(g, update, true, shard);
}

static bt_value shard_matrix(bt_graph *g, const bt_update *update, bt_value matrix)
{
    return answer(g, update, false, matrix);
}

void bt_update_attach(bt_update *update, context *c)
{
    c->call_count = 0;
    update->context = c;
    update->gather_matrix = gather_matrix;
    update->shard_matrix = shard_matrix;
}

typedef struct {
    const bt_update *shared;
    bt_value first; /* of the values that the trace made */
    unsigned *of_value;
} dependencies;

static unsigned depends_on(const dependencies *d, bt_value value)
{
    if (value >= d->first)
        return d->of_value[value - d->first];
    const bt_update *u = d->shared;
    const bool is_uniform = !value || value == u->lr || value == u->step ||
                            value == u->adamw_rates || value == u->clip_factor;
    return is_uniform ? 0 : THIS_RANK;
}

static void follow_node(const dependencies *d, const context *c, const bt_node *node)
{
    unsigned all = node->op->in_place ? THIS_RANK | SIDE_EFFECTS : 0;
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++)
        all |= depends_on(d, node->in[slot]);
    for (int i = 0; i < c->call_count; i++) {
        const call *each = &c->calls[i];
        if (each->out != node->out[0])
            continue;
        const bool can_move = each->gathers && !(depends_on(d, each->in) & ~THIS_RANK);
        all = can_move ? BT_BIT(i) : THIS_RANK | SIDE_EFFECTS;
    }
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node->out[i])
            d->of_value[node->out[i] - d->first] = all;
}

/* The first trace, which finds the calls and what each needs. */
static void survey(bt_graph *g, const bt_dry_tracer *dry, context *c)
{
    const size_t first_node = g->nodes.count, first_value = g->types.count;
    dry->trace(dry->tracer, c);
    const size_t values = g->types.count - first_value;
    const dependencies d = {dry->shared, (bt_value)first_value,
                            calloc(values + 1, sizeof(unsigned))};
    if (!d.of_value) {
        bt_graph_fail_allocation(g);
        return;
    }
    for (size_t i = 0; i < values; i++)
        d.of_value[i] = THIS_RANK;
    for (size_t i = first_node; i < g->nodes.count; i++)
        follow_node(&d, c, &g->nodes.items[i]);
    for (call *each = c->calls; each < c->calls + c->call_count; each++)
        if (!each->gathers && !(depends_on(&d, each->in) & ~GATHERS))
            each->needs = depends_on(&d, each->in);
    free(d.of_value);
}

/* What all the round's matrices need for a call, or 0 if they differ. */
static unsigned common_needs(const bt_graph *g, const context *round, int count, int index)
{
    const call *first = &round->calls[index];
    for (const context *c = round; c < round + count; c++)
        if (c->calls[index].needs != first->needs ||
            bt_dtype_of(g, c->calls[index].in) != bt_dtype_of(g, first->in))
            return 0;
    return first->needs;
}

/* What a rank with no matrix hands back. */
static bt_value filler(bt_graph *g, const bt_value *gathered, unsigned needs, bt_dtype dtype)
{
    bt_value sum = BT_NONE;
    for (int i = 0; i < BT_DIVIDED_CALLS; i++)
        if (needs & BT_BIT(i))
            sum = sum ? bt_add(g, sum, gathered[i]) : gathered[i];
    return bt_cast(g, sum, dtype);
}

/* `values` is scratch, with an element for each matrix. */
static void divide(bt_graph *g, const bt_dry_tracer *dry, context *round, int count,
                   bt_value *values)
{
    const bt_matrix_layout m = layout_of(round);
    unsigned needs[BT_DIVIDED_CALLS], needed = 0;
    for (int i = 0; i < BT_DIVIDED_CALLS; i++)
        needed |= needs[i] = common_needs(g, round, count, i);

    const int index = bt_matrix_holder_index(&m);
    context own = round[BT_MIN(index, count - 1)];
    bt_value gathered[BT_DIVIDED_CALLS] = {0};
    for (int i = 0; i < BT_DIVIDED_CALLS; i++) {
        if (!(needed & BT_BIT(i)))
            continue;
        for (int each = 0; each < count; each++)
            values[each] = round[each].calls[i].in;
        own.calls[i].given = gathered[i] = bt_matrices_to_owners(g, &m, values, count);
    }
    if (needed && index < count)
        dry->trace(dry->tracer, &own);
    for (int i = 0; i < BT_DIVIDED_CALLS; i++) {
        if (!needs[i])
            continue;
        const bt_value made = own.calls[i].in;
        bt_matrices_from_owners(
            g, &m, index < count ? made : filler(g, gathered, needs[i], bt_dtype_of(g, made)),
            count, values);
        for (int each = 0; each < count; each++)
            round[each].calls[i].given = values[each];
    }
}

/* These nodes differ from rank to rank. Their own phase keeps them out of the update's generated
 * kernels, which would otherwise round differently on ranks that must hold the same bits. */
void bt_divide_matrices(bt_graph *g, const bt_dry_tracer *dry, context *round, int count)
{
    const bt_phase phase = g->origin.phase;
    g->origin.phase = BT_PHASE_RECOMPUTE;
    for (context *c = round; c < round + count; c++)
        survey(g, dry, c);
    bt_value *values = calloc((size_t)count, sizeof *values);
    if (!values)
        bt_graph_fail_allocation(g);
    else if (!bt_graph_failed(g))
        divide(g, dry, round, count, values);
    free(values);
    g->origin.phase = phase;
}
