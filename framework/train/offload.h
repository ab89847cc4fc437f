/* Streams offloaded state through the device while the update runs, by its plan. Fetches and
 * write-backs each have a stream, so both directions of the bus and the kernels work at once. A CPU
 * has no streams, and makes the same copies in the order in which a GPU queues them. */
#ifndef BT_TRAIN_OFFLOAD_H
#define BT_TRAIN_OFFLOAD_H

#include "train/offload_plan.h"

typedef struct bt_offload bt_offload;

/* Binds the update's offloaded inputs to their staging memory, and has it make the copies as it
 * runs. All is borrowed, and the store is allocated. The caller destroys *out either way. */
bt_status bt_offload_create(const bt_offload_plan *plan, const bt_store *store, void *scratch_arena,
                            bt_executable *update, bt_offload **out, bt_error *err);
void bt_offload_destroy(bt_offload *offload); /* accepts NULL */

/* Begins the fetches that need not wait for the work on the device's stream. */
bt_status bt_offload_prefetch(bt_offload *offload, bt_error *err);

/* Call these around each run of the update. Work that is queued after `end` may use the arena, and
 * bt_store_await_offloaded() waits for the write-backs that are left. */
bt_status bt_offload_begin(bt_offload *offload, bt_error *err);
bt_status bt_offload_end(bt_offload *offload, bt_error *err);

#endif
