/* A bump allocator for many small objects that are freed together. */
#ifndef BT_BASE_ARENA_H
#define BT_BASE_ARENA_H

#include <stddef.h>

/* Start it as {0}. */
typedef struct {
    struct bt_bump_block *blocks; /* the newest first */
    char *next, *end;
    size_t used; /* bytes, since it was last reset */
} bt_bump_arena;

/* Uninitialised and aligned for any scalar; NULL when memory runs out. */
void *bt_bump_allocate(bt_bump_arena *arena, size_t bytes);

void bt_bump_reset(bt_bump_arena *arena); /* frees every object, and keeps a block for reuse */
void bt_bump_release(bt_bump_arena *arena);

#endif
