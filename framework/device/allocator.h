/* The caching allocator: the sole source of a device's memory.
 *
 * It takes large segments from the back end, cuts blocks from them by best fit, and merges
 * freed neighbours. A freed block can be reused at once, because a device has one stream. */
#ifndef BT_DEVICE_ALLOCATOR_H
#define BT_DEVICE_ALLOCATOR_H

#include <stdbool.h>
#include <stddef.h>

#include "base/array.h"

typedef struct {
    char *address;
    size_t bytes;
    bool used;
    bool small; /* small blocks keep to their own segments, so that they pin no large one */
    bool starts_segment; /* a segment's blocks follow each other in address order */
} bt_memory_block;

typedef struct {
    size_t used, reserved, peak_reserved; /* bytes */
    size_t segments_taken;
} bt_allocator_statistics;

/* Initialise it with the two functions and, for memory checkers, `exact`. */
typedef struct {
    void *(*take_segment)(size_t bytes);
    void (*return_segment)(void *segment);
    bool exact; /* each request gets a segment of just its size, returned when it is freed */
    BT_ARRAY(bt_memory_block) blocks;
    bt_allocator_statistics statistics;
} bt_allocator;

/* 256-byte aligned. NULL when memory runs out even after the cache has been returned. */
void *bt_allocator_take(bt_allocator *allocator, size_t bytes);
void bt_allocator_free(bt_allocator *allocator, void *memory);

/* Returns the segments that are wholly free. */
void bt_allocator_trim(bt_allocator *allocator);

/* Returns every segment, used or not. */
void bt_allocator_destroy(bt_allocator *allocator);

#endif
