#include "io/checkpoint/frozen.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/activity.h"
#include "io/checkpoint/manifest.h"
#include "io/checkpoint/verify.h"
#include "state/model.h"

json_t *bt_frozen_record(const bt_checkpoint *checkpoint, const char *role)
{
    return json_object_get(json_object_get(checkpoint->manifest, "frozen"), role);
}

static const char *text_of(const json_t *record, const char *key)
{
    const char *text = json_string_value(json_object_get(record, key));
    return text ? text : "";
}

/* A checkpoint is known by its manifest, which has the checksums of all its files. */
static bt_status check_folder(const char *folder, const json_t *record, bool verify,
                              const bt_world *helpers, bool *is_same, bt_error *err)
{
    const bt_path manifest = bt_path_format("%s/" BT_MANIFEST_FILE, folder);
    const uint64_t wanted = strtoull(text_of(record, "checksum"), NULL, 16);
    bt_file_digest digest = {.checksum = wanted};
    if (bt_file_exists(manifest.text) &&
        bt_file_exists(bt_path_format("%s/spec.yaml", folder).text))
        BT_TRY(err, bt_file_digest_of(manifest.text, &digest, err));
    else if (verify && !bt_verify_weights_together(folder, wanted, helpers))
        BT_TRY(err, bt_weights_checksum(folder, &digest.checksum, err));
    *is_same = digest.checksum == wanted;
    return BT_OK;
}

bt_status bt_frozen_find(const bt_checkpoint *checkpoint, const char *role, bool verify,
                         const bt_world *helpers, bt_path *folder, bt_error *err)
{
    const json_t *record = bt_frozen_record(checkpoint, role);
    bt_path run;
    if (!realpath(bt_path_format("%s/../..", checkpoint->folder.text).text, run.text))
        return BT_FAIL_ERRNO(err, "cannot find the folder of %s: %m", checkpoint->folder.text);
    const bt_path kept =
        bt_path_format("%s/" BT_FROZEN_FOLDER "/%.16s", run.text, text_of(record, "checksum"));
    bt_path_kind kind;
    bt_path_refresh(kept.text);
    BT_TRY(err, bt_path_probe(kept.text, &kind, err));
    *folder = kind == BT_PATH_FOLDER ? kept : bt_path_format("%s", text_of(record, "path"));
    BT_TRY(err, bt_path_probe(folder->text, &kind, err));
    bool is_same = false;
    if (kind == BT_PATH_FOLDER)
        BT_TRY(err, check_folder(folder->text, record, verify, helpers, &is_same, err));
    if (is_same)
        return BT_OK;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%s needs its %s, %s, which %s: restore it, or put it or a link to it at %s",
                   checkpoint->folder.text, role, folder->text,
                   kind == BT_PATH_FOLDER ? "has changed since" : "has gone", kept.text);
}

bt_status bt_frozen_open(const bt_checkpoint *checkpoint, const char *role, bool verify,
                         const bt_world *helpers, bt_checkpoint *out, bt_error *err)
{
    bt_path folder;
    BT_TRY(err, bt_frozen_find(checkpoint, role, verify, helpers, &folder, err));
    if ((verify ? bt_checkpoint_open_verified(folder.text, helpers, out, err)
                : bt_checkpoint_open(folder.text, false, out, err)) != BT_OK)
        return bt_error_prefix(err, "the %s of %s", role, checkpoint->folder.text);
    out->weights_checksum =
        strtoull(text_of(bt_frozen_record(checkpoint, role), "checksum"), NULL, 16);
    return BT_OK;
}

static bt_status add_record(json_t *records, const char *role, const char *folder,
                            uint64_t checksum, bt_error *err)
{
    bt_path path;
    if (!realpath(folder, path.text))
        return BT_FAIL_ERRNO(err, "cannot find %s: %m", folder);
    json_t *record =
        json_pack("{s:s, s:s}", "path", path.text, "checksum", bt_hex_of(checksum).text);
    return json_object_set_new(records, role, record) == 0
               ? BT_OK
               : BT_FAIL(err, BT_FAILED, "cannot record %s: is its name UTF-8?", folder);
}

bt_status bt_frozen_note_folder(const char *folder, const char *role, json_t *records,
                                bt_error *err)
{
    uint64_t checksum;
    BT_TRY(err, bt_weights_checksum(folder, &checksum, err));
    return add_record(records, role, folder, checksum, err);
}

/* A hard link takes no room, and a checkpoint's files never change. */
static bt_status link_or_copy(const bt_checkpoint *model, const char *name, const char *folder,
                              bt_error *err)
{
    const bt_path from = bt_path_format("%s/%s", model->folder.text, name);
    const bt_path to = bt_path_format("%s/%s", folder, name);
    bt_activity_note("keeping a frozen model");
    if (link(from.text, to.text) == 0)
        return BT_OK;
    bt_mapping file;
    BT_TRY(err, bt_file_map(from.text, &file, err));
    bt_status status = bt_file_replace(to.text, file.bytes, file.size, err);
    bt_file_unmap(&file);
    return status;
}

/* Only one attempt at a time holds the run folder, so what is at this path is left over. */
static bt_status new_staging(const char *run, bt_path *staging, bt_error *err)
{
    *staging = bt_path_format("%s/" BT_FROZEN_FOLDER "/.staging", run);
    BT_TRY(err, bt_folder_create(bt_path_format("%s/" BT_FROZEN_FOLDER, run).text, err));
    return bt_folder_remove(staging->text, err);
}

static bt_path kept_path(const char *run, uint64_t checksum)
{
    return bt_path_format("%s/" BT_FROZEN_FOLDER "/%s", run, bt_hex_of(checksum).text);
}

static bt_status publish(const char *run, const bt_path *staging, const bt_path *kept,
                         bt_error *err)
{
    if (bt_folder_exists(kept->text))
        return bt_folder_remove(staging->text, err);
    BT_TRY(err, bt_folder_sync(staging->text, err));
    BT_TRY(err, bt_file_move(staging->text, kept->text, err));
    return bt_folder_sync(bt_path_format("%s/" BT_FROZEN_FOLDER, run).text, err);
}

static bt_status keep_checkpoint(const char *run, bt_checkpoint *model, bt_error *err)
{
    if (model->base && !model->base->pretrained)
        BT_TRY(err, keep_checkpoint(run, model->base, err));
    const bt_path kept = kept_path(run, model->manifest_checksum);
    if (!bt_folder_exists(kept.text)) {
        bt_path staging;
        BT_TRY(err, new_staging(run, &staging, err));
        BT_TRY(err, bt_folder_create(staging.text, err));
        const char *name;
        json_t *entry;
        json_object_foreach(json_object_get(model->manifest, "files"), name, entry)
            BT_TRY(err, link_or_copy(model, name, staging.text, err));
        BT_TRY(err, link_or_copy(model, BT_MANIFEST_FILE, staging.text, err));
        BT_TRY(err, link_or_copy(model, BT_MANIFEST_CHECKSUM_FILE, staging.text, err));
        BT_TRY(err, publish(run, &staging, &kept, err));
    }
    model->folder = kept;
    return BT_OK;
}

bt_status bt_frozen_keep(const char *run, bt_checkpoint *model, const char *role, json_t *records,
                         bt_error *err)
{
    if (!model->pretrained) {
        BT_TRY(err, keep_checkpoint(run, model, err));
        return add_record(records, role, model->folder.text, model->manifest_checksum, err);
    }
    if (!model->weights_checksum)
        BT_TRY(err, bt_weights_checksum(model->folder.text, &model->weights_checksum, err));
    return add_record(records, role, model->folder.text, model->weights_checksum, err);
}

typedef struct {
    bt_spec spec;
    bt_world world;
    bt_position position;
    bt_graph *graph;
    bt_device *device;
    bt_store store;
    bt_tensor checksums;
    bt_saver *saver;
} initial_model;

static bt_status save_initial(initial_model *m, const bt_tokenizer *tokenizer, const char *folder,
                              bt_error *err)
{
    BT_TRY(err, bt_trace_parameters(&m->spec.model, &m->graph, err));
    BT_TRY(err, bt_store_add(&m->store, m->graph, err));
    bt_store_lay_out(&m->store);
    BT_TRY(err, bt_device_open(&bt_cpu_backend, 0, 0, &m->device, err));
    BT_TRY(err, bt_store_allocate(&m->store, m->device, err));
    BT_TRY(err, bt_store_initialise(&m->store, (uint64_t)m->spec.seed, err));
    const bt_type sums = {BT_I64, BT_DIMS({BT_CHECKSUM_CLASSES, BT_ROLE_NONE})};
    BT_TRY(err, bt_tensor_create(m->device, sums, &m->checksums, err));
    const bt_checkpoint_source source = {&m->spec,      &m->store, &m->position,
                                         &m->checksums, &m->world, .tokenizer = tokenizer};
    BT_TRY(err, bt_saver_create(source, &m->saver, err));
    const bt_path unpublished = bt_path_format("%s-part", folder);
    bool is_finite;
    BT_TRY(err, bt_folder_remove(unpublished.text, err));
    BT_TRY(err, bt_saver_begin(m->saver, unpublished.text, json_object(), err));
    BT_TRY(err, bt_saver_await(m->saver, &is_finite, &(bt_checksums){0}, err));
    if (!is_finite)
        return BT_FAIL(err, BT_BAD_INPUT, "the initialisation is not finite: lower model.init_std");
    return bt_saver_publish(m->saver, folder, err);
}

bt_status bt_frozen_keep_initial(const bt_spec *spec, const bt_tokenizer *tokenizer,
                                 bt_path *folder, bt_error *err)
{
    initial_model m = {*spec, BT_WORLD_OF_ONE,
                       .store = bt_store_start(BT_MESH_OF_ONE, BT_PRECISION_FP32)};
    m.spec.model = bt_model_without_adapters(&spec->model);
    bt_path staging;
    bt_status status = new_staging(spec->output, &staging, err);
    if (status == BT_OK)
        status = save_initial(&m, tokenizer, staging.text, err);
    bt_saver_destroy(m.saver);
    bt_tensor_release(&m.checksums);
    bt_store_release(&m.store);
    bt_device_close(m.device);
    bt_graph_destroy(m.graph);
    BT_TRY(err, status);
    bt_file_digest digest;
    BT_TRY(err, bt_file_digest_of(bt_path_format("%s/" BT_MANIFEST_FILE, staging.text).text,
                                  &digest, err));
    *folder = kept_path(spec->output, digest.checksum);
    return publish(spec->output, &staging, folder, err);
}
