/* Largest first, each into the tightest gap among the buffers that are live with it. */
#include "compiler/pack.h"

#include <stdlib.h>

enum { ALIGNMENT = 256 };

static size_t padded_bytes(const bt_buffer *buffer)
{
    return (size_t)bt_round_up((int64_t)buffer->bytes, ALIGNMENT);
}

static int larger_first(const void *left, const void *right)
{
    const bt_buffer *a = *(bt_buffer *const *)left, *b = *(bt_buffer *const *)right;
    if (a->bytes != b->bytes)
        return a->bytes > b->bytes ? -1 : 1;
    return (a > b) - (a < b);
}

static size_t tightest_gap(bt_buffer *const *by_offset, size_t count, const bt_buffer *buffer)
{
    size_t end = 0, best_offset = 0, best_gap = SIZE_MAX;
    for (size_t i = 0; i < count; i++) {
        const bt_buffer *other = by_offset[i];
        if (other->arena != buffer->arena || other->last < buffer->first ||
            buffer->last < other->first)
            continue;
        if (other->offset >= end + buffer->bytes && other->offset - end < best_gap) {
            best_gap = other->offset - end;
            best_offset = end;
        }
        end = BT_MAX(end, other->offset + padded_bytes(other));
    }
    return best_gap == SIZE_MAX ? end : best_offset;
}

bool bt_pack_buffers(bt_program *program)
{
    size_t count = program->buffers.count;
    bt_buffer **order = calloc(count + 1, sizeof *order);
    if (!order)
        return false;
    for (size_t i = 0; i < count; i++)
        order[i] = &program->buffers.items[i];
    qsort(order, count, sizeof *order, larger_first);

    /* The front of `order` holds the placed buffers, sorted by offset. */
    for (size_t placed = 0; placed < count; placed++) {
        bt_buffer *buffer = order[placed];
        bool outlives_pause =
            (size_t)buffer->first < program->pause && (size_t)buffer->last >= program->pause;
        buffer->arena = outlives_pause ? BT_ARENA_KEPT : BT_ARENA_SCRATCH;
        buffer->offset = tightest_gap(order, placed, buffer);
        size_t *arena_bytes = &program->arena_bytes[buffer->arena];
        *arena_bytes = BT_MAX(*arena_bytes, buffer->offset + padded_bytes(buffer));
        size_t slot = placed;
        for (; slot > 0 && order[slot - 1]->offset > buffer->offset; slot--)
            order[slot] = order[slot - 1];
        order[slot] = buffer;
    }
    free(order);
    return true;
}
