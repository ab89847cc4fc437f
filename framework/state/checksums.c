#include "state/checksums.h"

#include <string.h>
#include <xxhash.h>

enum { COMPUTE_COPY = 1, ZERO_SHARDED = 2, TENSOR_SHARDED = 4, EXPERT_SHARDED = 8, TIED = 16 };

static bool is_checked(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    return slot != BT_SLOT_GRADIENT && bt_bucket_has(store, bucket, slot);
}

static bool is_shard(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    return bt_bucket_is_sharded(store, bucket, slot) || bt_bucket_is_gathered(store, bucket, slot);
}

static int class_of(const bt_store *store, const bt_bucket *bucket, bt_slot slot)
{
    return (slot == BT_SLOT_COMPUTE && !bt_bucket_is_split(store, bucket) ? COMPUTE_COPY : 0) |
           (is_shard(store, bucket, slot) ? ZERO_SHARDED : 0) |
           (bucket->tensor_sharded ? TENSOR_SHARDED : 0) |
           (bucket->replicas == BT_AXIS_EXPERT_REPLICAS ? EXPERT_SHARDED : 0) |
           (bucket->tied ? TIED : 0);
}

static uint64_t key_of(const bt_store *store, const bt_parameter *parameter, bt_slot slot,
                       uint64_t seed)
{
    const bt_bucket *bucket = &store->buckets.items[parameter->bucket];
    const bt_graph_io *io = &parameter->io;
    const int64_t facts[] = {
        slot, parameter->first,
        is_shard(store, bucket, slot) ? bt_mesh_index(&store->mesh, bucket->replicas) : 0};
    size_t extent_bytes = (size_t)io->extent.whole.rank * sizeof *io->extent.starts;
    uint64_t key = XXH3_64bits_withSeed(io->name.text, strlen(io->name.text), seed);
    key = XXH3_64bits_withSeed(io->extent.starts, extent_bytes, key);
    key = XXH3_64bits_withSeed(io->extent.sizes, extent_bytes, key);
    return XXH3_64bits_withSeed(facts, sizeof facts, key);
}

bt_status bt_checksums_take(const bt_store *store, const bt_tensor *scratch, bt_checksums *out,
                            bt_error *err)
{
    const char *model = scratch->device->info.name;
    uint64_t seed = XXH3_64bits(model, strlen(model));
    *out = (bt_checksums){0};
    BT_TRY(err, bt_store_await_offloaded(store, err));
    BT_TRY(err, bt_tensor_write(scratch, out->sums, err));
    for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++) {
        BT_EACH(bucket, store->buckets) {
            if (!is_checked(store, bucket, slot))
                continue;
            bt_tensor view = bt_bucket_own_view(store, bucket, slot);
            bt_tensor sum = bt_tensor_view(scratch, class_of(store, bucket, slot), BT_SCALAR);
            BT_TRY(err, bt_tensor_checksum(&view, &sum, err));
        }
        BT_EACH(parameter, store->parameters) {
            const bt_bucket *bucket = &store->buckets.items[parameter->bucket];
            if (is_checked(store, bucket, slot))
                out->keys[class_of(store, bucket, slot)] += key_of(store, parameter, slot, seed);
        }
    }
    return bt_tensor_read(scratch, out->sums, err);
}

bool bt_checksums_are_outvoted(const bt_checksums *own, const bt_checksums *all, int ranks)
{
    for (int kind = 0; kind < BT_CHECKSUM_CLASSES; kind++) {
        int lead = 0;
        for (int rank = 0; rank < ranks; rank++)
            if (all[rank].keys[kind] == own->keys[kind])
                lead += all[rank].sums[kind] == own->sums[kind] ? 1 : -1;
        if (lead <= 0)
            return true;
    }
    return false;
}

bool bt_checksums_differ(const bt_checksums *a, const bt_checksums *b, bool of_compute_copy)
{
    for (int kind = 0; kind < BT_CHECKSUM_CLASSES; kind++)
        if ((bool)(kind & COMPUTE_COPY) == of_compute_copy && a->sums[kind] != b->sums[kind])
            return true;
    return false;
}

bt_status bt_checksums_add_local_gradients(const bt_store *store, const bt_tensor *sum,
                                           bt_error *err)
{
    BT_EACH(bucket, store->buckets) {
        if (bucket->matrix || !bt_bucket_has(store, bucket, BT_SLOT_GRADIENT))
            continue;
        bt_tensor view = bt_bucket_view(store, bucket, BT_SLOT_GRADIENT);
        BT_TRY(err, bt_tensor_checksum(&view, sum, err));
    }
    return BT_OK;
}
