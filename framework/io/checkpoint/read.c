#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "io/checkpoint/checkpoint.h"
#include "io/checkpoint/frozen.h"
#include "io/checkpoint/manifest.h"
#include "io/checkpoint/verify.h"
#include "kernels/mxfp4.h"
#include "kernels/nf4.h"

static bt_path path_in(const bt_checkpoint *checkpoint, const char *name)
{
    return bt_path_format("%s/%s", checkpoint->folder.text, name);
}

static bt_status check_manifest_checksum(bt_checkpoint *checkpoint, bt_error *err)
{
    bt_path path = path_in(checkpoint, BT_MANIFEST_FILE);
    bt_path stored_path = path_in(checkpoint, BT_MANIFEST_CHECKSUM_FILE);
    bt_file_digest digest;
    bt_mapping stored;
    BT_TRY(err, bt_verify_present(checkpoint, path.text, err));
    BT_TRY(err, bt_verify_present(checkpoint, stored_path.text, err));
    BT_TRY(err, bt_file_digest_of(path.text, &digest, err));
    BT_TRY(err, bt_file_map(stored_path.text, &stored, err));
    checkpoint->manifest_checksum = digest.checksum;
    bt_hex actual = bt_hex_of(digest.checksum);
    size_t length = strlen(actual.text);
    bool same = stored.size >= length && memcmp(stored.bytes, actual.text, length) == 0;
    bt_file_unmap(&stored);
    return same ? BT_OK : BT_DAMAGE(checkpoint, err, "%s fails its checksum", path.text);
}

static bt_status parse_manifest(bt_checkpoint *checkpoint, const char *path, bt_error *err)
{
    bt_mapping file;
    BT_TRY(err, bt_file_map(path, &file, err));
    errno = 0;
    checkpoint->manifest = json_loadb((const char *)file.bytes, file.size, 0, NULL);
    bool lacks_memory = errno == ENOMEM;
    bt_file_unmap(&file);
    return lacks_memory ? BT_OUT_OF_MEMORY(err) : BT_OK;
}

static bt_status read_manifest(bt_checkpoint *checkpoint, bt_error *err)
{
    bt_path path = path_in(checkpoint, BT_MANIFEST_FILE);
    BT_TRY(err, check_manifest_checksum(checkpoint, err));
    BT_TRY(err, parse_manifest(checkpoint, path.text, err));
    const json_t *manifest = checkpoint->manifest;
    json_int_t version = json_integer_value(json_object_get(manifest, "version"));
    if (version > BT_CHECKPOINT_VERSION)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has format version %lld, and this release reads up to %d: upgrade",
                       path.text, version, BT_CHECKPOINT_VERSION);
    const char *format, *fingerprint, *run_id = "0";
    json_int_t step, samples, tokens = -1;
    errno = 0;
    if (json_unpack(checkpoint->manifest, "{s:s, s:I, s:I, s:s, s:{}, s:{}, s?s, s?I}", "format",
                    &format, "step", &step, "samples", &samples, "data_fingerprint", &fingerprint,
                    "files", "tensors", "run_id", &run_id, "tokens", &tokens) != 0 ||
        strcmp(format, BT_CHECKPOINT_FORMAT) != 0 || step < 0 || samples < 0)
        return errno == ENOMEM
                   ? BT_OUT_OF_MEMORY(err)
                   : BT_DAMAGE(checkpoint, err, "%s is not a checkpoint's manifest", path.text);
    checkpoint->position = (bt_position){step, samples, tokens};
    checkpoint->data_fingerprint = strtoull(fingerprint, NULL, 16);
    checkpoint->run_id = strtoull(run_id, NULL, 16);
    return BT_OK;
}

/* A spec that passes its checksum and is still refused has a key or value of a later release. */
static bt_status read_spec(bt_checkpoint *checkpoint, bt_error *err)
{
    bt_path path = path_in(checkpoint, "spec.yaml");
    bt_status status = bt_spec_load_stored(path.text, &checkpoint->spec, err);
    if (status == BT_BAD_INPUT) {
        const json_t *files = json_object_get(checkpoint->manifest, "files");
        BT_TRY(err,
               bt_verify_file(checkpoint, "spec.yaml", json_object_get(files, "spec.yaml"), err));
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "%s; the checkpoint is whole, so a later release may have written it: upgrade",
            err->message);
    }
    BT_TRY(err, status);
    bt_position *position = &checkpoint->position;
    if (position->tokens < 0)
        position->tokens = position->samples * checkpoint->spec->data.sequence;
    return BT_OK;
}

static bt_status open_pretrained(bt_checkpoint *checkpoint, bt_error *err)
{
    if (!(checkpoint->manifest = json_object()))
        return BT_OUT_OF_MEMORY(err);
    const char *folder = checkpoint->folder.text;
    BT_TRY(err, bt_spec_load_pretrained(folder, &checkpoint->spec, err));
    BT_TRY(err, bt_pretrained_open(folder, &checkpoint->spec->model, &checkpoint->pretrained, err));
    return bt_pretrained_check(checkpoint->pretrained, &checkpoint->spec->model, err);
}

bt_status bt_checkpoint_open_manifest(const char *folder, bt_checkpoint *checkpoint, bt_error *err)
{
    *checkpoint = (bt_checkpoint){.folder = bt_path_format("%s", folder)};
    return read_manifest(checkpoint, err);
}

static bt_status open_folder(const char *folder, bool verify, const bt_world *helpers,
                             bt_checkpoint *checkpoint, bt_error *err)
{
    *checkpoint = (bt_checkpoint){.folder = bt_path_format("%s", folder)};
    bt_path_refresh(folder);
    bt_path_kind config, spec;
    BT_TRY(err, bt_path_probe(path_in(checkpoint, "config.json").text, &config, err));
    BT_TRY(err, bt_path_probe(path_in(checkpoint, "spec.yaml").text, &spec, err));
    if (config == BT_PATH_FILE && spec == BT_PATH_MISSING)
        return open_pretrained(checkpoint, err);
    BT_TRY(err, read_manifest(checkpoint, err));
    if (verify)
        BT_TRY(err, bt_verify_files(checkpoint, helpers, err));
    BT_TRY(err, read_spec(checkpoint, err));
    if (!bt_frozen_record(checkpoint, "base"))
        return BT_OK;
    if (!(checkpoint->base = calloc(1, sizeof *checkpoint->base)))
        return BT_OUT_OF_MEMORY(err);
    return bt_frozen_open(checkpoint, "base", verify, helpers, checkpoint->base, err);
}

bt_status bt_checkpoint_open(const char *folder, bool verify, bt_checkpoint *checkpoint,
                             bt_error *err)
{
    return open_folder(folder, verify, NULL, checkpoint, err);
}

bt_status bt_checkpoint_open_verified(const char *folder, const bt_world *helpers,
                                      bt_checkpoint *checkpoint, bt_error *err)
{
    return open_folder(folder, true, helpers, checkpoint, err);
}

bt_status bt_checkpoint_share(bt_world *world, bt_checkpoint *checkpoint, bt_error *err)
{
    bt_path folder = checkpoint->folder;
    uint64_t checksum = checkpoint->manifest_checksum;
    bt_world_broadcast(world, 0, &folder, sizeof folder);
    bt_world_broadcast(world, 0, &checksum, sizeof checksum);
    bt_status status = BT_OK;
    if (world->rank > 0 && folder.text[0])
        status = bt_checkpoint_open(folder.text, false, checkpoint, err);
    if (checkpoint->is_damaged || (status == BT_OK && checkpoint->manifest_checksum != checksum))
        status =
            BT_FAIL(err, BT_FAILED,
                    "this host does not see %s as the first rank does: is it on shared storage?",
                    folder.text);
    return bt_world_agree(world, status, err);
}

void bt_checkpoint_close(bt_checkpoint *checkpoint)
{
    if (checkpoint->base)
        bt_checkpoint_close(checkpoint->base);
    free(checkpoint->base);
    json_decref(checkpoint->manifest);
    bt_pretrained_close(checkpoint->pretrained);
    bt_spec_destroy(checkpoint->spec);
    *checkpoint = (bt_checkpoint){0};
}

static bt_status open_file(bt_checkpoint_reader *l, const bt_checkpoint *from, const char *name,
                           const bt_safetensors **out, bt_error *err)
{
    bt_path path = path_in(from, name);
    BT_EACH(file, l->files) {
        *out = file;
        if (strcmp(file->path.text, path.text) == 0)
            return BT_OK;
    }
    if (!json_object_get(json_object_get(from->manifest, "files"), name))
        return BT_FAIL(err, BT_BAD_INPUT, "the manifest has no checksum for %s", path.text);
    if (!BT_RESERVE(l->files, l->files.count + 1))
        return BT_OUT_OF_MEMORY(err);
    bt_safetensors *file = &l->files.items[l->files.count++];
    *out = file;
    return bt_safetensors_open(path.text, file, err);
}

static bool may_overlap(const bt_piece *a, const bt_piece *b)
{
    return bt_piece_run_from(a, bt_piece_run_from(b, 0).in_whole).count > 0 &&
           bt_piece_run_from(b, bt_piece_run_from(a, 0).in_whole).count > 0;
}

/* Reshards on load: assembles a piece from whichever stored pieces overlap it. */
static bt_status read_piece(bt_checkpoint_reader *l, const bt_checkpoint *from, const char *tensor,
                            const bt_piece *wanted, float *out, bt_error *err)
{
    const bt_shape *whole = &wanted->extent.whole;
    json_t *entry = json_object_get(json_object_get(from->manifest, "tensors"), tensor);
    json_t *shape = bt_shape_json(whole), *listed;
    if (!shape)
        return BT_OUT_OF_MEMORY(err);
    bool same_shape = json_equal(shape, json_object_get(entry, "shape"));
    json_decref(shape);
    if (!same_shape)
        return BT_FAIL(err, BT_BAD_INPUT, "%s has no tensor %s of type %s: is it another model's?",
                       from->folder.text, tensor, bt_type_text(&(bt_type){BT_F32, *whole}).text);

    int64_t filled = 0;
    size_t index;
    json_array_foreach(json_object_get(entry, "pieces"), index, listed) {
        bt_piece stored;
        const char *name;
        if (!bt_piece_from_json(listed, whole, &stored, &name) || !may_overlap(wanted, &stored))
            continue;
        const bt_safetensors *file;
        const void *numbers;
        BT_TRY(err, open_file(l, from, name, &file, err));
        BT_TRY(err, bt_safetensors_find(file, tensor, stored.count, &numbers, err));
        filled += bt_piece_copy(wanted, out, &stored, numbers);
        bt_file_forget(&file->mapping);
    }
    if (filled != wanted->count)
        return BT_FAIL(err, BT_BAD_INPUT, "the pieces of %s in %s do not make up the tensor",
                       tensor, from->folder.text);
    return BT_OK;
}

bt_status bt_checkpoint_read(bt_checkpoint_reader *reader, const char *parameter,
                             const bt_piece *wanted, float *numbers, bt_error *err)
{
    const bt_path tensor = bt_path_format("weights/%s", parameter);
    const bt_checkpoint *from = reader->checkpoint;
    while (from->base && !json_object_get(json_object_get(from->manifest, "tensors"), tensor.text))
        from = from->base;
    if (from->pretrained)
        return bt_pretrained_read(from->pretrained, parameter, wanted, numbers, err);
    return read_piece(reader, from, tensor.text, wanted, numbers, err);
}

void bt_checkpoint_reader_close(bt_checkpoint_reader *reader)
{
    BT_EACH(file, reader->files)
        bt_safetensors_close(file);
    free(reader->files.items);
    free(reader->staging.items);
}

/* The numbers came out of MXFP4, so packing them again changes none. */
static bt_status write_quantized(const bt_tensor *tensor, const float *numbers, int64_t count,
                                 bt_error *err)
{
    uint8_t *packed = calloc(1, bt_type_bytes(&tensor->type));
    if (!packed)
        return BT_OUT_OF_MEMORY(err);
    bt_mxfp4_pack(numbers, count / BT_MXFP4_BLOCK, packed, packed + count / 2);
    bt_status status = bt_tensor_write(tensor, packed, err);
    free(packed);
    return status;
}

/* Under ZeRO 3 the tensor is this rank's part of the words, and the last part has room to spare. */
static bt_status write_nf4(const bt_store *store, const bt_bucket *bucket, const bt_tensor *tensor,
                           const float *numbers, int64_t count, bt_error *err)
{
    const bool is_sharded = bt_bucket_is_sharded(store, bucket, BT_SLOT_QUANTIZED);
    const size_t parts = is_sharded ? (size_t)bt_mesh_size(&store->mesh, bucket->replicas) : 1;
    const size_t index = is_sharded ? (size_t)bt_mesh_index(&store->mesh, bucket->replicas) : 0;
    uint8_t *packed = calloc(parts, bt_type_bytes(&tensor->type));
    if (!packed)
        return BT_OUT_OF_MEMORY(err);
    bt_nf4_pack(numbers, count / BT_NF4_BLOCK, packed);
    bt_status status = bt_tensor_write(tensor, packed + index * bt_type_bytes(&tensor->type), err);
    free(packed);
    return status;
}

static bt_status load_piece(bt_checkpoint_reader *l, const bt_store *store,
                            const bt_parameter *parameter, bt_slot slot, bt_error *err)
{
    bt_activity_note("loading a checkpoint");
    bt_piece piece = bt_parameter_piece(store, parameter);
    bt_named_tensor target = bt_stored_tensor(store, parameter, slot);
    if (!piece.count)
        return BT_OK;
    if (!BT_RESERVE(l->staging, (size_t)piece.count))
        return BT_OUT_OF_MEMORY(err);
    float *numbers = l->staging.items;
    BT_TRY(err,
           slot < BT_SLOT_STATE
               ? bt_checkpoint_read(l, bt_name_within_model(&parameter->io), &piece, numbers, err)
               : read_piece(l, l->checkpoint, target.name, &piece, numbers, err));
    if (slot == BT_SLOT_QUANTIZED && parameter->io.nf4)
        return write_nf4(store, &store->buckets.items[parameter->bucket], &target.tensor, numbers,
                         piece.count, err);
    return slot == BT_SLOT_QUANTIZED ? write_quantized(&target.tensor, numbers, piece.count, err)
                                     : bt_piece_write(store, parameter, slot, numbers, err);
}

/* A parameter that a group no longer freezes starts with an optimizer state of zeros. */
static bool was_frozen(const bt_checkpoint *checkpoint, const bt_parameter *parameter)
{
    const bt_spec_group *group =
        bt_group_of_parameter(checkpoint->spec->optimizer.groups, parameter->io.name.text);
    return group && group->frozen;
}

static bt_status load(const bt_checkpoint *checkpoint, const bt_store *store, bool of_frozen_model,
                      bool with_optimizer, bt_error *err)
{
    bt_checkpoint_reader l = {.checkpoint = checkpoint};
    bt_status status = BT_OK;
    BT_EACH(parameter, store->parameters)
        for (bt_slot slot = 0; slot < BT_SLOT_COUNT && status == BT_OK; slot++)
            if (parameter->io.of_frozen_model == of_frozen_model &&
                bt_slot_is_stored(store, parameter, slot) &&
                (slot < BT_SLOT_STATE || (with_optimizer && !was_frozen(checkpoint, parameter))) &&
                (!parameter->io.adapter || checkpoint->spec->model.lora_rank))
                status = load_piece(&l, store, parameter, slot, err);
    bt_checkpoint_reader_close(&l);
    return status;
}

bt_status bt_checkpoint_load(const bt_checkpoint *checkpoint, const bt_store *store,
                             bool with_optimizer, bt_error *err)
{
    return load(checkpoint, store, false, with_optimizer, err);
}

bt_status bt_checkpoint_load_frozen(const bt_checkpoint *checkpoint, const bt_store *store,
                                    bt_error *err)
{
    return load(checkpoint, store, true, false, err);
}
