/* Checksums of a rank's weights and optimizer state, computed on its device, which detect silent
 * data corruption.
 *
 * Buckets fall into classes by the axes along which they are sharded. Each class has a key, made of
 * the names and extents of its parameters, so ranks with equal keys must hold equal bits, whatever
 * the layout. The key also has the device's model: another model may round a sum differently. */
#ifndef BT_STATE_CHECKSUMS_H
#define BT_STATE_CHECKSUMS_H

#include "state/store.h"

enum { BT_CHECKSUM_CLASSES = 32 };

typedef struct {
    uint64_t keys[BT_CHECKSUM_CLASSES]; /* 0 for a class with no bucket */
    uint64_t sums[BT_CHECKSUM_CLASSES];
} bt_checksums;

/* `scratch` is an I64 vector with an element for each class. It waits for the device. */
bt_status bt_checksums_take(const bt_store *store, const bt_tensor *scratch, bt_checksums *out,
                            bt_error *err);

/* Does `own` differ from a replica's in `all`, with no majority of those replicas on its side? */
bool bt_checksums_are_outvoted(const bt_checksums *own, const bt_checksums *all, int ranks);

/* Compares one rank's checksums at two times. Under ZeRO a fault in one shard of the master weights
 * reaches every rank's compute copy, so the two are compared apart. */
bool bt_checksums_differ(const bt_checksums *a, const bt_checksums *b, bool of_compute_copy);

/* Queues the addition to `sum` of a checksum of the gradients of norm weights and biases. Until
 * the update all-reduces them they are this rank's own, and every layer bears on them. */
bt_status bt_checksums_add_local_gradients(const bt_store *store, const bt_tensor *sum,
                                           bt_error *err);

#endif
