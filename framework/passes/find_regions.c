/* Finds the fusion regions. Element-wise nodes and reductions are deferred until their result is
 * needed outside any region. A region is then grown around that need: back over the deferred nodes,
 * and on over later nodes that touch the same large tensors. Per-column values and scalars are
 * recomputed in each region. */
#include <stdlib.h>
#include <string.h>

#include "codegen/region.h"
#include "graph/usage.h"
#include "passes/passes.h"

enum {
    LOOK_AHEAD = 256,    /* nodes */
    FLAT_COLUMNS = 2048, /* the widest row into which a region with no rows of its own is cut */
    WORTH_A_KERNEL = 1 << 14, /* elements, for a lone primitive, whose own kernel is slow */
};

typedef struct {
    bt_demand demand;
    bool done;
    bool terminal;        /* no region can take in all of its users */
    bt_value replaces;    /* the input whose memory its result ends up in */
    int32_t first_reader; /* of that input */
    /* While a region is grown. */
    bool needed, fits, kept;
    bt_tensor_span span;
} entry;

typedef struct {
    int64_t elements, columns;
    bt_role last_role;
} space;

typedef struct {
    bt_graph *g;
    bt_target target;
    bt_node_list nodes;
    bt_usage *usage;
    entry *entries;
    int32_t first, end; /* every node that is not done and may join is between these */
    bt_member members[BT_STEPS_MAX];
    bt_region region;
} finder;

static bool reads(const bt_node *node, bt_value value)
{
    for (int slot = 0; value && slot < BT_INPUT_SLOTS; slot++)
        if (node->in[slot] == value)
            return true;
    return false;
}

/* Whether the first must run before the second. */
static bool precedes(const finder *f, int32_t earlier, int32_t later)
{
    const bt_node *node = &f->nodes.items[earlier];
    return reads(&f->nodes.items[later], node->out[0]) || reads(node, f->entries[later].replaces);
}

static bt_member member_at(const finder *f, int32_t index)
{
    return (bt_member){&f->nodes.items[index], &f->entries[index].demand, f->entries[index].span,
                       false};
}

static bool is_repeated(const entry *e)
{
    return e->span == BT_PER_COLUMN || e->span == BT_PER_KERNEL;
}

static void mark_needed(finder *f, int32_t wanted)
{
    for (int32_t i = f->first; i < f->end; i++)
        f->entries[i].needed = i == wanted;
    for (int32_t i = wanted; i >= f->first; i--)
        for (int32_t j = f->first; f->entries[i].needed && j < i; j++)
            f->entries[j].needed |= !f->entries[j].done && precedes(f, j, i);
}

static bool can_take_span(const finder *f, int32_t index, space s)
{
    const entry *e = &f->entries[index];
    const int64_t elements[] = {[BT_PER_ELEMENT] = s.elements,
                                [BT_PER_KERNEL] = 1,
                                [BT_PER_COLUMN] = s.columns,
                                [BT_PER_ROW] = s.columns ? s.elements / s.columns : 0};
    bool whole = e->span == BT_PER_ELEMENT;
    if (e->demand.elements != elements[e->span] || (e->replaces && !whole) ||
        (e->demand.columns && (!whole || e->demand.columns != s.columns)) ||
        (e->span == BT_PER_COLUMN && e->demand.last_role != s.last_role))
        return false;
    bt_member member = member_at(f, index);
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        int32_t producer = member.node->in[slot] ? f->usage[member.node->in[slot]].producer : -1;
        if (producer < 0 || f->entries[producer].done)
            continue;
        bt_member made = member_at(f, producer);
        if (!f->entries[producer].fits || made.demand->result == BT_PER_COLUMN ||
            bt_member_result_span(&made) != bt_member_operand_span(&member, slot))
            return false;
    }
    return true;
}

/* A node that overwrites an input joins only together with every reader that is still to run. */
static bool is_held_back(const finder *f, int32_t index)
{
    const entry *own = &f->entries[index];
    for (int32_t i = BT_MAX(f->first, own->first_reader); own->replaces && i < index; i++) {
        const entry *e = &f->entries[i];
        if (!e->done && reads(&f->nodes.items[i], own->replaces) && (!e->fits || is_repeated(e)))
            return true;
    }
    return false;
}

static void mark_fitting(finder *f, space s, int32_t wanted)
{
    for (int32_t i = f->first; i < f->end; i++) {
        entry *e = &f->entries[i];
        bool in_reach =
            i <= wanted || f->nodes.items[i].origin.phase == f->nodes.items[wanted].origin.phase;
        bool may_join = !e->done && e->demand.elements && in_reach && !is_held_back(f, i);
        e->fits = e->kept = false;
        for (bt_tensor_span span = 0; may_join && !e->fits && span <= BT_PER_ROW; span++) {
            e->span = span;
            e->fits = can_take_span(f, i, s);
        }
    }
}

/* Whether it, or a node that it would bring along, has a large tensor in common with the region. */
static bool touches_region(const finder *f, int32_t index, bool *seen)
{
    const bt_member member = member_at(f, index);
    seen[index - f->first] = true;
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        bt_value value = member.node->in[slot];
        bt_tensor_span span = bt_member_operand_span(&member, slot);
        if (!value || span == BT_PER_COLUMN || span == BT_PER_KERNEL)
            continue;
        int32_t producer = f->usage[value].producer;
        if (producer >= 0 && !f->entries[producer].done &&
            (f->entries[producer].kept ||
             (!seen[producer - f->first] && touches_region(f, producer, seen))))
            return true;
        for (int32_t i = f->first; i < f->end && span == BT_PER_ELEMENT; i++)
            if (f->entries[i].kept && reads(&f->nodes.items[i], value))
                return true;
    }
    return false;
}

static void keep(finder *f, int32_t index)
{
    f->entries[index].kept = true;
    for (int32_t i = f->first; i < index; i++)
        if (!f->entries[i].done && !f->entries[i].kept && precedes(f, i, index))
            keep(f, i);
}

/* False if nothing that is needed fits the space. */
static bool grow(finder *f, space s, int32_t wanted)
{
    bool helps = false;
    mark_fitting(f, s, wanted);
    for (int32_t i = f->first; i <= wanted; i++) {
        if (f->entries[i].needed && f->entries[i].fits && !is_repeated(&f->entries[i])) {
            keep(f, i);
            helps = true;
        }
    }
    bool *seen = malloc((size_t)(f->end - f->first));
    for (int32_t i = wanted + 1; helps && seen && i < f->end; i++) {
        const entry *e = &f->entries[i];
        if (!e->terminal || !e->fits || e->kept || is_repeated(e))
            continue;
        memset(seen, 0, (size_t)(f->end - f->first));
        if (touches_region(f, i, seen))
            keep(f, i);
    }
    free(seen);
    return helps;
}

/* The rows and columns that a needed node of this size asks for, or else the first that any does.
 */
static space space_of(const finder *f, int32_t anchor)
{
    const bt_demand *own = &f->entries[anchor].demand;
    space s = {own->elements, own->columns, own->last_role};
    for (int pass = 0; pass < 2; pass++) {
        for (int32_t i = f->first; i < f->end && !s.columns; i++) {
            const entry *e = &f->entries[i];
            if (!e->done && e->demand.elements == s.elements && (e->needed || (pass && i > anchor)))
                s.columns = e->demand.columns;
        }
    }
    return s;
}

static bool is_exported(const finder *f, int32_t index)
{
    bt_value value = f->nodes.items[index].out[0];
    int32_t uses_within = 0;
    for (int32_t i = index + 1; i < f->end; i++)
        for (int slot = 0; f->entries[i].kept && slot < BT_INPUT_SLOTS; slot++)
            uses_within += f->nodes.items[i].in[slot] == value;
    return !is_repeated(&f->entries[index]) && uses_within < f->usage[value].uses;
}

/* Drops the last members until one kernel can take the rest. Returns how many are left. */
static int fill_region(finder *f, space s)
{
    for (;;) {
        int count = 0;
        bool has_rows = false;
        for (int32_t i = f->first; i < f->end; i++) {
            f->entries[i].kept &= count < BT_STEPS_MAX;
            if (!f->entries[i].kept)
                continue;
            f->members[count++] = member_at(f, i);
            has_rows |= f->entries[i].demand.columns || f->entries[i].span >= BT_PER_COLUMN;
        }
        for (int m = 0; m < count; m++)
            f->members[m].exported = is_exported(f, (int32_t)(f->members[m].node - f->nodes.items));
        f->region.columns = has_rows ? s.columns : BT_MIN(s.elements & -s.elements, FLAT_COLUMNS);
        f->region.rows = s.elements / f->region.columns;
        if (bt_region_fill(&f->region, f->g, f->members, count))
            return count;
        f->entries[f->members[count - 1].node - f->nodes.items].kept = false;
    }
}

static void append_alone(finder *f, int32_t index)
{
    bt_graph_keep(f->g, &f->nodes.items[index]);
    f->entries[index].done = true;
}

static bool has_fast_kernel(const bt_member *member)
{
    return !member->node->form.signature[0] || member->demand->elements < WORTH_A_KERNEL;
}

static void append_region(finder *f, int32_t wanted)
{
    int32_t earliest = wanted, largest = wanted;
    mark_needed(f, wanted);
    for (int32_t i = wanted; i >= f->first; i--) {
        if (!f->entries[i].needed)
            continue;
        earliest = i;
        if (f->entries[i].demand.elements >= f->entries[largest].demand.elements)
            largest = i;
    }
    space s = space_of(f, largest);
    if (!grow(f, s, wanted)) {
        s = space_of(f, earliest);
        grow(f, s, wanted);
    }
    int count = fill_region(f, s);
    if (f->region.output_count == 0 || (count == 1 && has_fast_kernel(&f->members[0]))) {
        append_alone(f, f->region.output_count ? (int32_t)(f->members[0].node - f->nodes.items)
                                               : earliest);
        return;
    }
    f->g->origin = f->nodes.items[wanted].origin;
    bt_region_append(f->g, &f->region, f->target);
    for (int32_t i = f->first; i < f->end; i++)
        f->entries[i].done |= f->entries[i].kept && !is_repeated(&f->entries[i]);
}

static void run_now(finder *f, int32_t index)
{
    while (!f->entries[index].done && !bt_graph_failed(f->g))
        append_region(f, index);
}

static void find_terminals(finder *f)
{
    for (size_t i = 0; i < f->nodes.count; i++) {
        const bt_node *node = &f->nodes.items[i];
        f->entries[i].demand = bt_demand_of(f->g, node);
        f->entries[i].terminal = f->entries[i].demand.result == BT_PER_COLUMN;
        for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
            int32_t producer = node->in[slot] ? f->usage[node->in[slot]].producer : -1;
            if (producer >= 0)
                f->entries[producer].terminal |=
                    !f->entries[i].demand.elements ||
                    f->nodes.items[producer].origin.phase != node->origin.phase;
        }
    }
    BT_EACH(io, f->g->ios) {
        int32_t producer = io->out ? f->usage[io->out].producer : -1;
        if (producer >= 0) {
            f->entries[producer].terminal = true;
            f->entries[producer].replaces = io->in;
            f->entries[producer].first_reader = f->usage[io->in].first_use;
        }
    }
}

/* Whether the node may write over an input that the reader has yet to read. */
static bool endangers(const finder *f, const bt_node *node, const bt_node *reader)
{
    for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
        const bt_graph_io *io =
            reads(reader, node->in[slot]) ? bt_graph_io_of(f->g, node->in[slot]) : NULL;
        if (io && io->out)
            return true;
    }
    return false;
}

static void sweep(finder *f)
{
    const int32_t count = (int32_t)f->nodes.count;
    for (int32_t index = 0; index < count && !bt_graph_failed(f->g); index++) {
        f->end = BT_MIN(count, index + LOOK_AHEAD);
        /* A value that regions recompute is never done, and would keep the window growing. If no
         * one reads the node that is appended for it, pruning takes that out. */
        for (; f->first < index && (f->entries[f->first].done || f->first < index - LOOK_AHEAD);
             f->first++)
            if (!f->entries[f->first].done)
                append_alone(f, f->first);
        if (f->entries[index].demand.elements) {
            if (f->entries[index].terminal)
                run_now(f, index);
            continue;
        }
        for (int32_t i = f->first; i < index; i++)
            if (!f->entries[i].done && endangers(f, &f->nodes.items[index], &f->nodes.items[i]))
                run_now(f, i);
        append_alone(f, index);
    }
}

void bt_find_regions(bt_graph *g, bt_target target)
{
    finder *f = calloc(1, sizeof *f);
    if (f)
        *f = (finder){g, target, .usage = bt_usage_find(g),
                      .entries = calloc(g->nodes.count + 1, sizeof *f->entries)};
    if (f && f->usage && f->entries) {
        struct bt_origin outside = g->origin;
        f->nodes = bt_graph_take_nodes(g);
        find_terminals(f);
        sweep(f);
        g->origin = outside;
        bt_graph_recycle_nodes(g, f->nodes);
    } else {
        bt_graph_fail_allocation(g);
    }
    if (f) {
        free(f->usage);
        free(f->entries);
    }
    free(f);
}
