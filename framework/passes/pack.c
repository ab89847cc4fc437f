/* Packs buffers into an arena by best fit: largest first, each into the tightest gap among the
 * buffers that are live with it. A pipeline's stash has an order of its own.
 *
 * A segment tree over the nodes says which bytes are taken during a lifetime. Neighbouring ranges
 * merge, so a deep model's saved activations count as a few ranges and packing stays near
 * linear. */
#include "passes/pack.h"

#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 256 };

typedef struct {
    size_t first, end;
} byte_range;

typedef BT_ARRAY(byte_range) range_set; /* sorted, and no two touch */

typedef struct {
    range_set throughout; /* of the buffers whose lifetimes this segment helps to tile */
    range_set within;     /* of those, and of all below it */
} segment;

typedef struct {
    segment *tree;
    int32_t span;
    range_set taken; /* during the lifetime of the buffer in hand */
    bool failed;
} packing;

static void insert(packing *p, range_set *set, byte_range range)
{
    size_t low = 0;
    for (size_t high = set->count; low < high;) {
        size_t middle = (low + high) / 2;
        if (set->items[middle].end < range.first)
            low = middle + 1;
        else
            high = middle;
    }
    size_t end = low;
    for (; end < set->count && set->items[end].first <= range.end; end++)
        range = (byte_range){BT_MIN(range.first, set->items[end].first),
                             BT_MAX(range.end, set->items[end].end)};
    if (!BT_RESERVE(*set, set->count + 1)) {
        p->failed = true;
        return;
    }
    memmove(set->items + low + 1, set->items + end, (set->count - end) * sizeof range);
    set->items[low] = range;
    set->count += 1 - (end - low);
}

/* Walks the segments that the lifetime meets: records `placed`, or with NULL collects `taken`. */
static void visit(packing *p, size_t index, int32_t first, int32_t end, const bt_buffer *buffer,
                  const byte_range *placed)
{
    if (buffer->last < first || end <= buffer->first)
        return;
    segment *here = &p->tree[index];
    bool covered = buffer->first <= first && end - 1 <= buffer->last;
    if (placed) {
        insert(p, &here->within, *placed);
        if (covered && end - first > 1)
            insert(p, &here->throughout, *placed);
    } else {
        BT_EACH(range, *(covered ? &here->within : &here->throughout))
            insert(p, &p->taken, *range);
    }
    if (covered)
        return;
    int32_t middle = first + (end - first) / 2;
    visit(p, 2 * index, first, middle, buffer, placed);
    visit(p, 2 * index + 1, middle, end, buffer, placed);
}

/* What lies between the last range and the arena's end so far is a gap too. */
static size_t tightest_gap(const range_set *taken, size_t bytes, size_t arena_bytes)
{
    size_t end = 0, best_offset = 0, best_gap = SIZE_MAX;
    BT_EACH(range, *taken) {
        if (range->first >= end + bytes && range->first - end < best_gap) {
            best_gap = range->first - end;
            best_offset = end;
        }
        end = range->end;
    }
    const bool ends_tighter = arena_bytes >= end + bytes && arena_bytes - end < best_gap;
    return best_gap == SIZE_MAX || ends_tighter ? end : best_offset;
}

typedef struct {
    bt_buffer *buffer;
    int64_t rank; /* the lowest is placed first */
} ranked_buffer;

static size_t end_of(const bt_buffer *buffer)
{
    return buffer->offset + (size_t)bt_round_up((int64_t)buffer->bytes, ALIGNMENT);
}

static bool pack_arena(bt_program *program, bt_arena arena, const ranked_buffer *order)
{
    packing p = {.span = 1};
    while ((size_t)p.span <= program->graph->nodes.count)
        p.span *= 2;
    p.tree = calloc(2 * (size_t)p.span, sizeof *p.tree);
    p.failed = !p.tree;
    for (; order->buffer && !p.failed; order++) {
        bt_buffer *buffer = order->buffer;
        if (buffer->arena != arena)
            continue;
        p.taken.count = 0;
        visit(&p, 1, 0, p.span, buffer, NULL);
        buffer->offset = tightest_gap(&p.taken, buffer->bytes, program->arena_bytes[arena]);
        const size_t end = end_of(buffer);
        visit(&p, 1, 0, p.span, buffer, &(byte_range){buffer->offset, end});
        program->arena_bytes[arena] = BT_MAX(program->arena_bytes[arena], end);
    }
    for (size_t i = 0; p.tree && i < 2 * (size_t)p.span; i++) {
        free(p.tree[i].throughout.items);
        free(p.tree[i].within.items);
    }
    free(p.tree);
    free(p.taken.items);
    return !p.failed;
}

static int by_rank(const void *left, const void *right)
{
    const ranked_buffer *a = left, *b = right;
    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    return (a->buffer > b->buffer) - (a->buffer < b->buffer);
}

/* A stash has its saved activations in the order in which they are freed. What the backward pass
 * then holds for the weight gradients follows them up through that one gap, and wastes nothing. */
static int64_t rank_of(const bt_graph *g, const bt_buffer *buffer)
{
    if (buffer->arena == BT_ARENA_SCRATCH)
        return -(int64_t)buffer->bytes;
    return g->nodes.items[buffer->first].schedule.segment == BT_SEGMENT_FORWARD
               ? buffer->last
               : (int64_t)g->nodes.count + buffer->first;
}

bool bt_pack_buffers(bt_program *program)
{
    size_t count = program->buffers.count;
    ranked_buffer *order = calloc(count + 1, sizeof *order);
    if (!order)
        return false;
    for (size_t i = 0; i < count; i++) {
        bt_buffer *buffer = &program->buffers.items[i];
        const bt_node *nodes = program->graph->nodes.items;
        const bool is_kept =
            nodes[buffer->first].schedule.segment != nodes[buffer->last].schedule.segment;
        buffer->arena = is_kept ? BT_ARENA_KEPT : BT_ARENA_SCRATCH;
        order[i] = (ranked_buffer){buffer, rank_of(program->graph, buffer)};
    }
    qsort(order, count, sizeof *order, by_rank);
    bool packed = true;
    for (bt_arena arena = 0; arena < BT_ARENA_COUNT; arena++)
        packed = packed && pack_arena(program, arena, order);
    free(order);
    return packed;
}

size_t bt_stash_growth(const bt_program *program)
{
    size_t saved = 0;
    BT_EACH(buffer, program->buffers)
        if (buffer->arena == BT_ARENA_KEPT &&
            program->graph->nodes.items[buffer->first].schedule.segment == BT_SEGMENT_FORWARD)
            saved = BT_MAX(saved, end_of(buffer));
    return program->arena_bytes[BT_ARENA_KEPT] - saved;
}
