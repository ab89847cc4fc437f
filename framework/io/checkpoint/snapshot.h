/* Writes a rank's tensors to a file from a thread, while training goes on.
 *
 * Only an update changes the tensors, so the thread copies them to the host during the next step's
 * forward and backward passes. Until the host's memory is prepared, or where there is too little
 * of it, the thread writes straight from the device, and the next update waits for the disk.
 * Offloaded state is always written so, since a copy would double the host's memory. */
#ifndef BT_IO_CHECKPOINT_SNAPSHOT_H
#define BT_IO_CHECKPOINT_SNAPSHOT_H

#include "io/safetensors.h"

typedef struct bt_snapshot bt_snapshot;

/* The tensors and their device are borrowed. */
bt_status bt_snapshot_create(bt_device *device, const bt_named_tensor *tensors, size_t count,
                             bool is_offloaded, bt_snapshot **out, bt_error *err);
void bt_snapshot_destroy(bt_snapshot *snapshot); /* waits for the thread; accepts NULL */

/* Begins to allocate and pin the host's memory, which takes seconds, unless that needs over `room`
 * bytes. Only the first call counts. */
void bt_snapshot_prepare(bt_snapshot *snapshot, size_t room);

bt_status bt_snapshot_start(bt_snapshot *snapshot, const char *path, bt_error *err);

/* Once it returns, the tensors may change. */
void bt_snapshot_await_copy(bt_snapshot *snapshot);

/* bt_snapshot_has_ended tells whether bt_snapshot_finish would return at once. */
bool bt_snapshot_has_ended(const bt_snapshot *snapshot);
bt_status bt_snapshot_finish(bt_snapshot *snapshot, bt_file_digest *digest, bt_error *err);

#endif
