#include "io/checkpoint/manifest.h"

#include <inttypes.h>
#include <stdio.h>
#include <xxhash.h>

#include "base/activity.h"
#include "base/mapped_reads.h"

bool bt_slot_is_stored(const bt_store *store, const bt_parameter *parameter, bt_slot slot)
{
    const bt_bucket *bucket = &store->buckets.items[parameter->bucket];
    return slot == bt_bucket_primary_slot(store, bucket) ||
           (slot >= BT_SLOT_STATE && bt_bucket_has(store, bucket, slot));
}

bt_named_tensor bt_stored_tensor(const bt_store *store, const bt_parameter *parameter, bt_slot slot)
{
    const bt_bucket *bucket = &store->buckets.items[parameter->bucket];
    const bt_optimizer *optimizer = bt_bucket_optimizer(store, bucket);
    const char *name = parameter->io.name.text;
    bt_named_tensor named = {.tensor = bt_piece_view(store, parameter, slot)};
    if (slot < BT_SLOT_STATE && bt_bucket_is_split(store, bucket))
        named.remainder = bt_bucket_view(store, bucket, BT_SLOT_REMAINDER);
    if (slot < BT_SLOT_STATE)
        snprintf(named.name, sizeof named.name, "weights/%s", name);
    else
        snprintf(named.name, sizeof named.name, "%s.%s/%s", optimizer->name,
                 optimizer->state[slot - BT_SLOT_STATE], name);
    return named;
}

json_t *bt_piece_json(const bt_piece *piece, const char *file)
{
    bt_shape shape = bt_shard_extent_shape(&piece->extent), start = {.rank = shape.rank};
    for (int dim = 0; dim < shape.rank; dim++)
        start.dims[dim].size = piece->extent.starts[dim];
    return json_pack("{s:s, s:o, s:o, s:I, s:I}", "file", file, "start", bt_shape_json(&start),
                     "shape", bt_shape_json(&shape), "first", (json_int_t)piece->first, "count",
                     (json_int_t)piece->count);
}

bool bt_piece_from_json(json_t *entry, const bt_shape *whole, bt_piece *piece, const char **file)
{
    json_t *starts, *sizes;
    json_int_t first, count;
    if (json_unpack(entry, "{s:s, s:o, s:o, s:I, s:I}", "file", file, "start", &starts, "shape",
                    &sizes, "first", &first, "count", &count) != 0)
        return false;
    *piece = (bt_piece){bt_shard_extent_whole(*whole), first, count};
    for (int dim = 0; dim < whole->rank; dim++) {
        int64_t start = json_integer_value(json_array_get(starts, (size_t)dim));
        int64_t size = json_integer_value(json_array_get(sizes, (size_t)dim));
        if (start < 0 || size < 1 || start > whole->dims[dim].size - size)
            return false;
        piece->extent.starts[dim] = start;
        piece->extent.sizes[dim] = size;
    }
    bt_shape shape = bt_shard_extent_shape(&piece->extent);
    return first >= 0 && count > 0 && first <= bt_shape_elements(&shape) - count;
}

bt_hex bt_hex_of(uint64_t number)
{
    bt_hex hex;
    snprintf(hex.text, sizeof hex.text, "%016" PRIx64, number);
    return hex;
}

typedef struct {
    bt_mapping mapping;
    uint64_t checksum;
} hashing;

static void hash_mapping(void *context)
{
    hashing *h = context;
    h->checksum = XXH3_64bits(h->mapping.bytes, h->mapping.size);
}

bt_status bt_file_digest_of(const char *path, bt_file_digest *digest, bt_error *err)
{
    bt_activity_note("verifying a checkpoint");
    hashing h = {0};
    BT_TRY(err, bt_file_map(path, &h.mapping, err));
    bool was_readable = bt_read_mapped(hash_mapping, &h);
    *digest = (bt_file_digest){h.mapping.size, h.checksum};
    bt_file_unmap(&h.mapping);
    return was_readable ? BT_OK : BT_FAIL(err, BT_FAILED, "cannot read %s: an I/O error", path);
}
