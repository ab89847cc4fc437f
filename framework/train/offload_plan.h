/* Where and when offloaded state is staged on the device. The update program is the same with and
 * without offload: only the addresses of its inputs differ.
 *
 * Most state passes through a ring in the scratch arena, whose activations are dead by then. What
 * the update needs first and last has a ring of its own, so that it can be fetched under the
 * backward pass, and written back under the next forward pass. */
#ifndef BT_TRAIN_OFFLOAD_PLAN_H
#define BT_TRAIN_OFFLOAD_PLAN_H

#include "state/store.h"

/* One slot of one bucket. */
typedef struct {
    size_t bucket;
    bt_slot slot;
    size_t bytes;
    int32_t first, last; /* of the update's nodes that use it */
    size_t position;     /* in the ring, counting on from lap to lap */
    size_t follows;      /* how many of the ring's items must be written back to make room for it */
} bt_staged;

typedef struct {
    BT_ARRAY(bt_staged) items; /* by `first` */
    size_t bytes;
} bt_staging_ring;

enum { BT_RING_OWN, BT_RING_IN_ARENA, BT_RING_COUNT };

typedef struct {
    bt_staging_ring rings[BT_RING_COUNT];
    size_t arena_offset;
    size_t exposed_bytes; /* that are fetched during the update */
} bt_offload_plan;

/* Raises `arena_bytes` if the scratch arena is too small for its ring. `prefetch` is the share of
 * the state that the other ring may hold. The caller releases the plan either way. */
bt_status bt_offload_plan_create(const bt_store *store, const bt_program *update, double prefetch,
                                 size_t *arena_bytes, bt_offload_plan *plan, bt_error *err);
void bt_offload_plan_release(bt_offload_plan *plan);

#endif
