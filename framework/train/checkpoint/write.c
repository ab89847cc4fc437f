#include <dirent.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "train/checkpoint/checkpoint.h"
#include "train/checkpoint/manifest.h"

typedef struct {
    const bt_checkpoint_source *source;
    const bt_weights *weights;
    bt_world *world;
    const char *staging;
    BT_ARRAY(bt_named_tensor) share;
    bt_file_digest *digests; /* of each rank's file */
    json_t *files, *tensors;
    char *spec_text, *manifest_text;
} writing;

static const char rank_prefix[] = "rank-";

static bt_name rank_file(int rank)
{
    bt_name name;
    snprintf(name.text, sizeof name.text, "%s%05d.safetensors", rank_prefix, rank);
    return name;
}

/* Every rank holds every tensor, so they share the writing by position. */
static int writer_of(const writing *w, const bt_parameter *parameter)
{
    return (int)((double)parameter->first / (double)w->weights->elements * w->world->size);
}

static bt_status write_share(writing *w, bt_file_digest *digest, bt_error *err)
{
    BT_EACH(parameter, w->weights->parameters)
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
            if (bt_slot_is_stored(w->weights, slot) && writer_of(w, parameter) == w->world->rank &&
                !BT_PUSH(w->share, bt_stored_tensor(w->weights, parameter, slot)))
                return BT_OUT_OF_MEMORY(err);
    bt_path path = bt_path_format("%s/%s", w->staging, rank_file(w->world->rank).text);
    return bt_safetensors_write(path.text, w->share.items, w->share.count, digest, err);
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
    DIR *folder = opendir(w->staging);
    if (!folder)
        return BT_FAIL(err, BT_FAILED, "cannot read %s: %m", w->staging);
    bt_status status = BT_OK;
    for (const struct dirent *entry; status == BT_OK && (entry = readdir(folder));) {
        const char *name = entry->d_name;
        if (name[0] == '.' || strncmp(name, rank_prefix, strlen(rank_prefix)) == 0)
            continue;
        bt_file_digest digest;
        status = bt_file_digest_of(bt_path_format("%s/%s", w->staging, name).text, &digest, err);
        if (status == BT_OK)
            status = list_file(w, name, digest, err);
    }
    closedir(folder);
    return status;
}

static bt_status list_tensor(const writing *w, const bt_parameter *parameter, bt_slot slot,
                             bt_error *err)
{
    const bt_shape *shape = &parameter->shape, origin = {.rank = shape->rank};
    json_t *entry = json_pack("{s:o, s:[{s:s, s:o, s:o}]}", "shape", bt_shape_json(shape), "pieces",
                              "file", rank_file(writer_of(w, parameter)).text, "start",
                              bt_shape_json(&origin), "shape", bt_shape_json(shape));
    bt_named_tensor stored = bt_stored_tensor(w->weights, parameter, slot);
    return json_object_set_new(w->tensors, stored.name, entry) == 0 ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status write_text(const writing *w, const char *name, const char *text, bt_error *err)
{
    return bt_file_replace(bt_path_format("%s/%s", w->staging, name).text, text, strlen(text), err);
}

static bt_status write_manifest(writing *w, bt_error *err)
{
    BT_TRY(err, list_small_files(w, err));
    for (int rank = 0; rank < w->world->size; rank++)
        BT_TRY(err, list_file(w, rank_file(rank).text, w->digests[rank], err));
    BT_EACH(parameter, w->weights->parameters)
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT; slot++)
            if (bt_slot_is_stored(w->weights, slot))
                BT_TRY(err, list_tensor(w, parameter, slot, err));

    bt_position position = w->source->trainer->position;
    json_t *manifest = json_pack("{s:s, s:i, s:I, s:I, s:s, s:O, s:O}", "format",
                                 BT_CHECKPOINT_FORMAT, "version", BT_CHECKPOINT_VERSION, "step",
                                 (json_int_t)position.step, "samples", (json_int_t)position.samples,
                                 "data_fingerprint", bt_hex_of(w->source->data_fingerprint).text,
                                 "files", w->files, "tensors", w->tensors);
    w->manifest_text = json_dumps(manifest, JSON_INDENT(1) | JSON_SORT_KEYS);
    json_decref(manifest);
    if (!w->manifest_text)
        return BT_OUT_OF_MEMORY(err);
    bt_hex checksum = bt_hex_of(XXH3_64bits(w->manifest_text, strlen(w->manifest_text)));
    BT_TRY(err, write_text(w, BT_MANIFEST_FILE, w->manifest_text, err));
    return write_text(w, BT_MANIFEST_CHECKSUM_FILE, checksum.text, err);
}

static bt_status publish(writing *w, const char *folder, bt_error *err)
{
    BT_TRY(err, bt_spec_format(w->source->trainer->spec, &w->spec_text, err));
    BT_TRY(err, write_text(w, "spec.yaml", w->spec_text, err));
    if (w->source->tokenizer)
        BT_TRY(err, bt_tokenizer_save(w->source->tokenizer, w->staging, err));
    BT_TRY(err, write_manifest(w, err));
    if (rename(w->staging, folder) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot move %s to %s: %m", w->staging, folder);
    bt_path parent = bt_path_format("%s", folder);
    return bt_folder_sync(dirname(parent.text), err);
}

static bt_status write_together(writing *w, const char *folder, bt_error *err)
{
    bool first = w->world->rank == 0;
    if (!w->digests || !w->files || !w->tensors)
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, bt_world_agree(w->world, first ? bt_folder_create(w->staging, err) : BT_OK, err));
    bt_file_digest digest = {0};
    BT_TRY(err, bt_world_agree(w->world, write_share(w, &digest, err), err));
    bt_world_gather(w->world, &digest, w->digests, sizeof digest);
    return bt_world_agree(w->world, first ? publish(w, folder, err) : BT_OK, err);
}

bt_status bt_checkpoint_write(const bt_checkpoint_source *source, const char *staging,
                              const char *folder, bt_error *err)
{
    bt_world *world = source->trainer->world;
    writing w = {
        .source = source,
        .weights = &source->trainer->plan.weights,
        .world = world,
        .staging = staging,
        .digests = calloc((size_t)world->size, sizeof *w.digests),
        .files = json_object(),
        .tensors = json_object(),
    };
    bt_status status = write_together(&w, folder, err);
    bt_error ignored;
    if (status != BT_OK && world->rank == 0)
        bt_folder_remove(staging, &ignored);
    free(w.share.items);
    free(w.digests);
    json_decref(w.files);
    json_decref(w.tensors);
    free(w.spec_text);
    free(w.manifest_text);
    return status;
}
