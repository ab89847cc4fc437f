#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#include "base/activity.h"
#include "io/checkpoint/checkpoint.h"
#include "io/checkpoint/manifest.h"
#include "io/checkpoint/snapshot.h"

struct bt_saver {
    bt_checkpoint_source source;
    const bt_store *store;
    bt_world *world;
    BT_ARRAY(bt_named_tensor) shard;
    json_t *own_tensors; /* what the manifest is to say of them */
    bt_snapshot *snapshot;
    size_t host_room;
    bt_path staging;
    bt_position position;
    json_t *fields;
    bt_file_digest digest; /* of this rank's file */
    bool awaits_checksums;
    bt_checksums checksums;
};

typedef struct {
    const bt_saver *saver;
    const char *staging;
    json_t *files, *tensors; /* this rank's file, and then on the first rank everyone's */
    char *listing, *spec_text, *manifest_text;
} writing;

static const char rank_prefix[] = BT_RANK_FILE_PREFIX;

static bt_name rank_file(int rank)
{
    bt_name name;
    snprintf(name.text, sizeof name.text, "%s%05d.safetensors", rank_prefix, rank);
    return name;
}

static bt_status list_file(const writing *w, const char *name, bt_file_digest digest, bt_error *err)
{
    json_t *entry = json_pack("{s:I, s:s}", "bytes", (json_int_t)digest.bytes, "xxh3",
                              bt_hex_of(digest.checksum).text);
    return json_object_set_new(w->files, name, entry) == 0 ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* The spec, and whatever the tokenizer saved. */
static bt_status list_small_files(const writing *w, bt_error *err)
{
    bt_names_list names = {0};
    bt_status status = bt_folder_list(w->staging, &names, err);
    BT_EACH(name, names) {
        if (status != BT_OK || **name == '.' || !strncmp(*name, rank_prefix, strlen(rank_prefix)))
            continue;
        bt_file_digest digest;
        status = bt_file_digest_of(bt_path_format("%s/%s", w->staging, *name).text, &digest, err);
        if (status == BT_OK)
            status = list_file(w, *name, digest, err);
    }
    bt_names_list_release(&names);
    /* These are the run's own files, which a later attempt may have fenced off. */
    return status == BT_BAD_INPUT ? (err->status = BT_FAILED) : status;
}

/* Whether this rank writes the parameter. Replicas that hold the same piece divide the buckets
 * round-robin. */
static bool writes(const bt_store *store, const bt_parameter *parameter)
{
    const bt_bucket *bucket = &store->buckets.items[parameter->bucket];
    size_t groups = (size_t)bt_mesh_size(&store->mesh, BT_AXIS_REPLICATE);
    size_t writer =
        parameter->bucket / groups % (size_t)bt_mesh_size(&store->mesh, bucket->replicas);
    return parameter->bucket % groups == (size_t)bt_mesh_index(&store->mesh, BT_AXIS_REPLICATE) &&
           !parameter->io.in_base && bt_bucket_is_original(store, bucket) &&
           bt_parameter_piece(store, parameter).count > 0 &&
           (bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER) ||
            writer == (size_t)bt_mesh_index(&store->mesh, bucket->replicas));
}

static bt_status add_to_shard(bt_saver *s, const bt_parameter *parameter, bt_slot slot,
                              bt_error *err)
{
    bt_piece piece = bt_parameter_piece(s->store, parameter);
    bt_named_tensor stored = bt_stored_tensor(s->store, parameter, slot);
    json_t *entry = json_pack("{s:o, s:[o]}", "shape", bt_shape_json(&piece.extent.whole), "pieces",
                              bt_piece_json(&piece, rank_file(s->world->rank).text));
    bool added =
        json_object_set_new(s->own_tensors, stored.name, entry) == 0 && BT_PUSH(s->shard, stored);
    return added ? BT_OK : BT_OUT_OF_MEMORY(err);
}

/* Leaves in `listing` what the manifest is to say of this rank's file. */
static bt_status finish_shard(writing *w, bt_error *err)
{
    BT_TRY(err, list_file(w, rank_file(w->saver->world->rank).text, w->saver->digest, err));
    json_t *both = json_pack("[O, O]", w->files, w->saver->own_tensors);
    w->listing = json_dumps(both, JSON_COMPACT);
    json_decref(both);
    return w->listing && w->tensors ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status merge_listing(void *context, const char *listing, bt_error *err)
{
    const writing *w = context;
    json_t *both = json_loads(listing, 0, NULL), *entry;
    int failures = json_object_update(w->files, json_array_get(both, 0)) != 0;
    const char *name;
    json_object_foreach(json_array_get(both, 1), name, entry) {
        json_t *pieces = json_object_get(json_object_get(w->tensors, name), "pieces");
        failures += 0 != (pieces ? json_array_extend(pieces, json_object_get(entry, "pieces"))
                                 : json_object_set(w->tensors, name, entry));
    }
    json_decref(both);
    return failures ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

static bt_status write_text(const writing *w, const char *name, const char *text, bt_error *err)
{
    return bt_file_replace(bt_path_format("%s/%s", w->staging, name).text, text, strlen(text), err);
}

static bt_status write_manifest(writing *w, bt_error *err)
{
    BT_TRY(err, list_small_files(w, err));
    bt_position position = w->saver->position;
    json_t *manifest =
        json_pack("{s:s, s:i, s:I, s:I, s:s, s:O, s:O}", "format", BT_CHECKPOINT_FORMAT, "version",
                  BT_CHECKPOINT_VERSION, "step", (json_int_t)position.step, "samples",
                  (json_int_t)position.samples, "data_fingerprint",
                  bt_hex_of(w->saver->source.data_fingerprint).text, "files", w->files, "tensors",
                  w->tensors);
    if (json_object_update(manifest, w->saver->fields) == 0)
        w->manifest_text = json_dumps(manifest, JSON_SORT_KEYS);
    json_decref(manifest);
    if (!w->manifest_text)
        return BT_OUT_OF_MEMORY(err);
    bt_hex checksum = bt_hex_of(XXH3_64bits(w->manifest_text, strlen(w->manifest_text)));
    BT_TRY(err, write_text(w, BT_MANIFEST_FILE, w->manifest_text, err));
    return write_text(w, BT_MANIFEST_CHECKSUM_FILE, checksum.text, err);
}

static bt_status publish(writing *w, const char *folder, bt_error *err)
{
    BT_TRY(err, bt_spec_format(w->saver->source.spec, &w->spec_text, err));
    BT_TRY(err, write_text(w, "spec.yaml", w->spec_text, err));
    if (w->saver->source.tokenizer)
        BT_TRY(err, bt_tokenizer_save(w->saver->source.tokenizer, w->staging, err));
    if (w->saver->source.encoding)
        BT_TRY(err, bt_encoding_save(w->saver->source.encoding, w->staging, err));
    BT_TRY(err, write_manifest(w, err));
    BT_TRY(err, bt_file_move(w->staging, folder, err));
    bt_path parent = bt_path_format("%s", folder);
    return bt_folder_sync(dirname(parent.text), err);
}

/* Checksums come after the copy, so that a bit that flipped before it was saved shows in them. */
bt_status bt_saver_await_copy(bt_saver *saver, bt_error *err)
{
    bt_snapshot_await_copy(saver->snapshot);
    if (!saver->awaits_checksums)
        return BT_OK;
    saver->awaits_checksums = false;
    bt_activity_note("taking checksums");
    return bt_checksums_take(saver->store, saver->source.checksum_scratch, &saver->checksums, err);
}

static bt_status saver_init(bt_saver *s, bt_error *err)
{
    BT_EACH(parameter, s->store->parameters)
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
            if (bt_slot_is_stored(s->store, parameter, slot) && writes(s->store, parameter))
                BT_TRY(err, add_to_shard(s, parameter, slot, err));
    BT_TRY(err, bt_snapshot_create(s->source.checksum_scratch->device, s->shard.items,
                                   s->shard.count, s->store->offloads, &s->snapshot, err));
    /* Half of the free memory, so that the page cache has room too. */
    s->host_room = bt_cpu_backend.free_bytes() / 2 / (size_t)s->world->node_size;
    return BT_OK;
}

bt_status bt_saver_create(bt_checkpoint_source source, bt_saver **out, bt_error *err)
{
    *out = NULL;
    bt_saver *saver = calloc(1, sizeof *saver);
    if (!saver)
        return BT_OUT_OF_MEMORY(err);
    *saver = (bt_saver){source, source.store, source.world, .own_tensors = json_object()};
    if (saver_init(saver, err) != BT_OK) {
        bt_saver_destroy(saver);
        return err->status;
    }
    *out = saver;
    return BT_OK;
}

void bt_saver_destroy(bt_saver *saver)
{
    if (!saver)
        return;
    bt_snapshot_destroy(saver->snapshot);
    free(saver->shard.items);
    json_decref(saver->own_tensors);
    json_decref(saver->fields);
    free(saver);
}

void bt_saver_prepare(bt_saver *saver)
{
    bt_snapshot_prepare(saver->snapshot, saver->host_room);
}

/* Creates the staging folder without its parents: if they have gone, the path is no longer this
 * run's. */
static bt_status make_staging(const bt_saver *saver, bt_error *err)
{
    if (!saver->fields)
        return BT_OUT_OF_MEMORY(err);
    if (saver->world->rank == 0 && mkdir(saver->staging.text, 0777) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot create the folder %s: %m", saver->staging.text);
    return BT_OK;
}

bt_status bt_saver_begin(bt_saver *saver, const char *staging, json_t *fields, bt_error *err)
{
    bt_world *world = saver->world;
    json_decref(saver->fields);
    saver->fields = fields;
    saver->staging = bt_path_format("%s", staging);
    saver->position = *saver->source.position;
    bt_status status = bt_store_await_offloaded(saver->store, err);
    BT_TRY(err, bt_world_agree(world, status == BT_OK ? make_staging(saver, err) : status, err));
    if (!bt_folder_exists(staging))
        bt_path_refresh(staging);
    saver->awaits_checksums = true;
    bt_path file = bt_path_format("%s/%s", staging, rank_file(world->rank).text);
    if (bt_world_agree(world, bt_snapshot_start(saver->snapshot, file.text, err), err) == BT_OK)
        return BT_OK;
    bt_saver_discard(saver);
    return err->status;
}

bool bt_saver_is_writing(const bt_saver *saver)
{
    return !bt_snapshot_has_ended(saver->snapshot);
}

bt_status bt_saver_await(bt_saver *saver, bool *is_finite, bt_checksums *checksums, bt_error *err)
{
    bt_status status = bt_snapshot_finish(saver->snapshot, &saver->digest, err);
    bool has_nan = status == BT_BAD_INPUT;
    if (status == BT_OK || has_nan)
        status = bt_saver_await_copy(saver, err);
    BT_TRY(err, bt_world_agree(saver->world, status, err));
    *is_finite = bt_world_sum(saver->world, has_nan) == 0;
    *checksums = saver->checksums;
    return BT_OK;
}

void bt_saver_discard(bt_saver *saver)
{
    (void)bt_snapshot_finish(saver->snapshot, &saver->digest, &(bt_error){0});
    saver->awaits_checksums = false;
    bt_world_sum(saver->world, 0); /* a barrier, after which no rank writes there */
    if (saver->world->rank == 0)
        bt_folder_remove(saver->staging.text, &(bt_error){0});
}

static bt_status finish_together(writing *w, const char *folder, bt_error *err)
{
    bt_world *world = w->saver->world;
    BT_TRY(err, bt_world_agree(world, finish_shard(w, err), err));
    bt_status status = bt_world_collect(world, w->listing, merge_listing, w, err);
    return bt_world_agree(
        world, world->rank == 0 && status == BT_OK ? publish(w, folder, err) : status, err);
}

bt_status bt_saver_publish(bt_saver *saver, const char *folder, bt_error *err)
{
    writing w = {saver, saver->staging.text, json_object(), .tensors = json_object()};
    bt_status status = finish_together(&w, folder, err);
    free(w.listing);
    json_decref(w.files);
    json_decref(w.tensors);
    free(w.spec_text);
    free(w.manifest_text);
    return status;
}
