#include "base/arena.h"

#include <stdint.h>
#include <stdlib.h>

#include "base/array.h"

enum { BLOCK_BYTES = 64 << 10, ALIGNMENT = 8 };

struct bt_bump_block {
    struct bt_bump_block *older;
    size_t size;
};

void *bt_bump_allocate(bt_bump_arena *arena, size_t bytes)
{
    if (bytes > SIZE_MAX / 2)
        return NULL;
    bytes = (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    if (!arena->next || bytes > (size_t)(arena->end - arena->next)) {
        size_t size = BT_MAX(bytes, BLOCK_BYTES);
        struct bt_bump_block *block = malloc(sizeof *block + size);
        if (!block)
            return NULL;
        *block = (struct bt_bump_block){arena->blocks, size};
        arena->used += arena->next ? (size_t)(arena->end - arena->next) : 0;
        arena->blocks = block;
        arena->next = (char *)(block + 1);
        arena->end = arena->next + size;
    }
    arena->used += bytes;
    arena->next += bytes;
    return arena->next - bytes;
}

void bt_bump_reset(bt_bump_arena *arena)
{
    struct bt_bump_block *block = arena->blocks;
    while (block && (block->older || block->size > BLOCK_BYTES)) {
        struct bt_bump_block *older = block->older;
        free(block);
        block = older;
    }
    char *start = block ? (char *)(block + 1) : NULL;
    *arena = (bt_bump_arena){block, start, .end = block ? start + block->size : NULL};
}

void bt_bump_release(bt_bump_arena *arena)
{
    bt_bump_reset(arena);
    free(arena->blocks);
    *arena = (bt_bump_arena){0};
}
