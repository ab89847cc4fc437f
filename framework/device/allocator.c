#include "device/allocator.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_UNIT = 256, SMALL_LIMIT = 1 << 20, SEGMENT_UNIT = 2 << 20 };

static size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

static bt_memory_block *end_of(const bt_allocator *allocator)
{
    return allocator->blocks.items + allocator->blocks.count;
}

static void remove_block(bt_allocator *allocator, bt_memory_block *block)
{
    memmove(block, block + 1, (size_t)(end_of(allocator) - block - 1) * sizeof *block);
    allocator->blocks.count--;
}

static bt_memory_block *best_fit(const bt_allocator *allocator, size_t bytes, bool small)
{
    bt_memory_block *best = NULL;
    BT_EACH(block, allocator->blocks) {
        bool fits = !block->used && block->small == small && block->bytes >= bytes;
        if (fits && (!best || block->bytes < best->bytes))
            best = block;
    }
    return best;
}

static bt_memory_block *add_segment(bt_allocator *allocator, size_t bytes, bool small)
{
    char *address = allocator->take_segment(bytes);
    if (!address) {
        bt_allocator_trim(allocator);
        address = allocator->take_segment(bytes);
    }
    if (!address)
        return NULL;
    bt_allocator_statistics *statistics = &allocator->statistics;
    statistics->segments_taken++;
    statistics->reserved += bytes;
    statistics->peak_reserved = BT_MAX(statistics->peak_reserved, statistics->reserved);

    bt_memory_block *block = &allocator->blocks.items[allocator->blocks.count++];
    *block = (bt_memory_block){address, bytes, .small = small, .starts_segment = true};
    return block;
}

/* Leaves `bytes` in the block, and makes a free block of the rest. */
static void split(bt_allocator *allocator, bt_memory_block *block, size_t bytes)
{
    if (block->bytes == bytes)
        return;
    memmove(block + 2, block + 1, (size_t)(end_of(allocator) - block - 1) * sizeof *block);
    allocator->blocks.count++;
    block[1] =
        (bt_memory_block){block->address + bytes, block->bytes - bytes, .small = block->small};
    block->bytes = bytes;
}

void *bt_allocator_take(bt_allocator *allocator, size_t bytes)
{
    /* With room for a new segment and its remainder, nothing below can fail half-way. */
    if (bytes > SIZE_MAX / 2 || !BT_RESERVE(allocator->blocks, allocator->blocks.count + 2))
        return NULL;
    bytes = round_up(BT_MAX(bytes, 1), allocator->exact ? 1 : BLOCK_UNIT);
    bool small = bytes <= SMALL_LIMIT;
    bt_memory_block *block = best_fit(allocator, bytes, small);
    if (!block)
        block = add_segment(allocator, round_up(bytes, allocator->exact ? 1 : SEGMENT_UNIT), small);
    if (!block)
        return NULL;
    split(allocator, block, bytes);
    block->used = true;
    allocator->statistics.used += bytes;
    return block->address;
}

static void merge_with_next(bt_allocator *allocator, bt_memory_block *block)
{
    bt_memory_block *next = block + 1;
    if (next == end_of(allocator) || next->starts_segment || next->used || block->used)
        return;
    block->bytes += next->bytes;
    remove_block(allocator, next);
}

void bt_allocator_free(bt_allocator *allocator, void *memory)
{
    BT_EACH(block, allocator->blocks) {
        if (block->address != memory || !block->used)
            continue;
        block->used = false;
        allocator->statistics.used -= block->bytes;
        merge_with_next(allocator, block);
        if (!block->starts_segment)
            merge_with_next(allocator, block - 1);
        break;
    }
    if (allocator->exact)
        bt_allocator_trim(allocator);
}

void bt_allocator_trim(bt_allocator *allocator)
{
    for (size_t i = allocator->blocks.count; i-- > 0;) {
        bt_memory_block *block = &allocator->blocks.items[i];
        bool ends_segment = block + 1 == end_of(allocator) || block[1].starts_segment;
        if (block->used || !block->starts_segment || !ends_segment)
            continue;
        allocator->return_segment(block->address);
        allocator->statistics.reserved -= block->bytes;
        remove_block(allocator, block);
    }
}

void bt_allocator_destroy(bt_allocator *allocator)
{
    BT_EACH(block, allocator->blocks)
        if (block->starts_segment)
            allocator->return_segment(block->address);
    free(allocator->blocks.items);
    *allocator = (bt_allocator){0};
}
