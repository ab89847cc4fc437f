#include "train/offload_plan.h"

#include <stdlib.h>

#include "train/update.h"

enum { ALIGNMENT = 256 };

static size_t aligned(size_t bytes)
{
    return (size_t)bt_round_up((int64_t)bytes, ALIGNMENT);
}

typedef struct {
    int32_t first, end; /* both 0 for an input that no node uses */
} node_span;

static void find_spans(const bt_program *update, node_span *by_io)
{
    for (int32_t index = 0; index < (int32_t)update->graph->nodes.count; index++) {
        const bt_node *node = &update->graph->nodes.items[index];
        for (int i = 0; i < BT_INPUT_SLOTS + BT_MAX_OUTPUTS; i++) {
            const bt_value value = i < BT_INPUT_SLOTS ? node->in[i] : node->out[i - BT_INPUT_SLOTS];
            if (!value || update->values[value].where != BT_IN_IO)
                continue;
            node_span *span = &by_io[update->values[value].index];
            *span = (node_span){span->end ? span->first : index, index + 1};
        }
    }
}

static int by_first_use(const void *a, const void *b)
{
    const bt_staged *x = a, *y = b;
    return x->first != y->first     ? x->first - y->first
           : x->bucket != y->bucket ? (int)x->bucket - (int)y->bucket
                                    : (int)x->slot - (int)y->slot;
}

static bool list_offloaded(const bt_store *store, const bt_program *update, bt_staging_ring *all)
{
    const bt_graph *g = update->graph;
    node_span *spans = calloc(g->ios.count + 1, sizeof *spans);
    if (!spans || !BT_RESERVE(all->items, g->ios.count + 1)) {
        free(spans);
        return false;
    }
    find_spans(update, spans);
    for (size_t bucket = 0; bucket < store->buckets.count; bucket++) {
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
            if (!bt_bucket_is_offloaded(store, &store->buckets.items[bucket], slot))
                continue;
            const bt_graph_io *io =
                bt_graph_io_find(g, bt_update_input_name(bucket, slot).text, BT_IO_DATA);
            const node_span span = io ? spans[io - g->ios.items] : (node_span){0};
            if (span.end)
                all->items.items[all->items.count++] =
                    (bt_staged){bucket, slot, bt_type_bytes(bt_graph_io_type(g, io)), span.first,
                                .last = span.end - 1};
        }
    }
    free(spans);
    qsort(all->items.items, all->items.count, sizeof(bt_staged), by_first_use);
    return true;
}

/* Gives each item its place. False if the update would need one before there is room for it. */
static bool wind(bt_staging_ring *ring)
{
    bt_staged *items = ring->items.items;
    size_t position = 0, follows = 0;
    int32_t last_use = -1; /* of those that it follows */
    BT_EACH(item, ring->items) {
        const size_t bytes = aligned(item->bytes);
        if (bytes > ring->bytes)
            return false;
        if (position % ring->bytes + bytes > ring->bytes)
            position += ring->bytes - position % ring->bytes;
        item->position = position;
        position += bytes;
        for (; items[follows].position + ring->bytes < position; follows++)
            last_use = BT_MAX(last_use, items[follows].last);
        item->follows = follows;
        if (last_use >= item->first)
            return false;
    }
    return true;
}

/* Marks the items from one end that fill `room`, passing over any that is larger than all of it.
 * Returns their bytes. From the back, it takes only those that are needed after `*last_use`. */
static size_t choose_own(const bt_staging_ring *all, bool from_back, size_t room, int32_t *last_use,
                         bool *is_own)
{
    size_t taken = 0;
    for (size_t n = 0; n < all->items.count; n++) {
        const size_t i = from_back ? all->items.count - 1 - n : n;
        const bt_staged *item = &all->items.items[i];
        if (aligned(item->bytes) > room)
            continue;
        if (taken + aligned(item->bytes) > room || (from_back && item->first <= *last_use))
            break;
        if (!from_back)
            *last_use = BT_MAX(*last_use, item->last);
        taken += aligned(item->bytes);
        is_own[i] = true;
    }
    return taken;
}

static bool divide(const bt_staging_ring *all, double prefetch, bt_offload_plan *plan)
{
    bool *is_own = calloc(all->items.count + 1, sizeof *is_own), fits = is_own != NULL;
    size_t total = 0;
    BT_EACH(item, all->items)
        total += aligned(item->bytes);
    if (fits) {
        const size_t room = (size_t)(prefetch * (double)total);
        int32_t last_use = -1;
        const size_t early = choose_own(all, false, room, &last_use, is_own);
        const size_t late = choose_own(all, true, room, &last_use, is_own);
        plan->rings[BT_RING_OWN].bytes = BT_MAX(early, late);
        plan->exposed_bytes = total - early;
    }
    for (size_t i = 0; fits && i < all->items.count; i++)
        fits = BT_PUSH(plan->rings[is_own[i] ? BT_RING_OWN : BT_RING_IN_ARENA].items,
                       all->items.items[i]);
    free(is_own);
    return fits;
}

bt_status bt_offload_plan_create(const bt_store *store, const bt_program *update, double prefetch,
                                 size_t *arena_bytes, bt_offload_plan *plan, bt_error *err)
{
    *plan = (bt_offload_plan){.arena_offset = aligned(update->arena_bytes[BT_ARENA_SCRATCH])};
    bt_staging_ring all = {0};
    const bool listed = list_offloaded(store, update, &all) && divide(&all, prefetch, plan);
    free(all.items.items);
    if (!listed)
        return BT_OUT_OF_MEMORY(err);

    bt_staging_ring *in_arena = &plan->rings[BT_RING_IN_ARENA];
    if (*arena_bytes > plan->arena_offset)
        in_arena->bytes = (*arena_bytes - plan->arena_offset) / ALIGNMENT * ALIGNMENT;
    for (bt_staging_ring *ring = plan->rings; ring < plan->rings + BT_RING_COUNT; ring++)
        while (!wind(ring))
            ring->bytes = aligned(ring->bytes + ring->bytes / 16 + 1);
    *arena_bytes = BT_MAX(*arena_bytes, plan->arena_offset + in_arena->bytes);
    return BT_OK;
}

void bt_offload_plan_release(bt_offload_plan *plan)
{
    for (int ring = 0; ring < BT_RING_COUNT; ring++)
        free(plan->rings[ring].items.items);
    *plan = (bt_offload_plan){0};
}
