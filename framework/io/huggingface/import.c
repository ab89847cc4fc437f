#include "io/huggingface/import.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/log.h"
#include "io/huggingface/folder.h"
#include "io/huggingface/names.h"
#include "io/huggingface/stored.h"
#include "state/model.h"

/* Every family calls its embedding and its output head so. */
enum { EMBEDDING, HEAD };
static const char *const tied_names[] = {[EMBEDDING] = "tokens.weight", [HEAD] = "head.weight"};

struct bt_pretrained {
    bt_path folder;
    const bt_spec_model *config;
    const bt_family *family;
    bt_hf_folder contents;
    bt_hf_tensor tied[2];
    BT_ARRAY(bt_safetensors) files;
    json_t *tensors; /* by name without prefix: the header's entry, with its "file" added */
    bt_hf_tensors mapped;
    bt_unpacked unpacked;
};

/* The Hub's cache holds a config alone where the weights have not been fetched yet. */
bool bt_pretrained_is_config_alone(const char *path)
{
    return bt_file_exists(path) || (bt_folder_count(path) == 1 &&
                                    bt_file_exists(bt_path_format("%s/config.json", path).text) &&
                                    fnmatch("*/models--*/snapshots/*", path, 0) != 0);
}

static bt_status add_file(bt_pretrained *p, const char *name, bt_error *err)
{
    bt_path path = bt_path_format("%s/%s", p->folder.text, name);
    BT_EACH(known, p->files)
        if (strcmp(known->path.text, path.text) == 0)
            return BT_OK;
    if (!BT_RESERVE(p->files, p->files.count + 1))
        return BT_OUT_OF_MEMORY(err);
    json_int_t index = (json_int_t)p->files.count++;
    BT_TRY(err, bt_safetensors_open(path.text, &p->files.items[index], err));
    const char *tensor;
    json_t *entry;
    json_object_foreach(p->files.items[index].header, tensor, entry) {
        const char *own =
            strcmp(tensor, "__metadata__") == 0 ? NULL : bt_hf_folder_take(&p->contents, tensor);
        if (!own)
            continue;
        if (json_object_get(p->tensors, bt_without_prefix(p->family, own)) ||
            json_object_set_new(entry, "file", json_integer(index)) != 0 ||
            json_object_set(p->tensors, bt_without_prefix(p->family, own), entry) != 0)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "%s: %.100s is malformed, or is there twice: fetch "
                           "the model again",
                           path.text, tensor);
    }
    return BT_OK;
}

static bt_status add_shards(bt_pretrained *p, const char *path, json_t *index, bt_error *err)
{
    const char *tensor;
    json_t *file;
    json_object_foreach(json_object_get(index, "weight_map"), tensor, file) {
        if (!json_is_string(file) || strchr(json_string_value(file), '/'))
            return BT_FAIL(err, BT_BAD_INPUT, "%s: %.100s must name a file beside it", path,
                           tensor);
        BT_TRY(err, add_file(p, json_string_value(file), err));
    }
    return BT_OK;
}

static bt_status add_files(bt_pretrained *p, const char *folder, bt_error *err)
{
    if (bt_file_exists(bt_path_format("%s/model.safetensors", folder).text))
        return add_file(p, "model.safetensors", err);
    bt_path path = bt_path_format("%s/model.safetensors.index.json", folder);
    if (!bt_file_exists(path.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has no model.safetensors, nor an index of them: fetch the weights with "
                       "`hf download`, or convert a pytorch_model.bin with transformers' "
                       "save_pretrained; for fresh weights, name the config.json itself",
                       folder);
    json_t *index;
    BT_TRY(err, bt_json_read(path.text, &index, err));
    bt_status status = add_shards(p, path.text, index, err);
    json_decref(index);
    return status;
}

bt_status bt_pretrained_open(const char *folder, const bt_spec_model *config, bt_pretrained **out,
                             bt_error *err)
{
    bt_pretrained *p = *out = calloc(1, sizeof *p);
    if (!p || !(p->tensors = json_object()))
        return BT_OUT_OF_MEMORY(err);
    p->folder = bt_path_format("%s", folder);
    p->config = config;
    p->family = config->family;
    for (int i = EMBEDDING; i <= HEAD; i++) {
        BT_TRY(err,
               bt_hf_tensors_of(p->config, false, tied_names[i],
                                &BT_DIMS({1, BT_ROLE_NONE}, {1, BT_ROLE_NONE}), &p->mapped, err));
        p->tied[i] = p->mapped.items[0];
    }
    BT_TRY(err, bt_hf_folder_read(folder, bt_model_size(config, "num_hidden_layers"), &p->contents,
                                  err));
    BT_TRY(err, add_files(p, folder, err));
    if (*p->contents.left_out.text)
        bt_log(BT_LOG_INFO, "%s: only the text model is read, so these are left out: %s", folder,
               p->contents.left_out.text);
    return BT_OK;
}

void bt_pretrained_close(bt_pretrained *files)
{
    if (!files)
        return;
    BT_EACH(file, files->files)
        bt_safetensors_close(file);
    free(files->files.items);
    free(files->mapped.items);
    free(files->unpacked.items);
    json_decref(files->tensors);
    free(files);
}

static bool is_tied(const bt_spec_model *model)
{
    return json_is_true(bt_config_find(model->config.fields, "tie_word_embeddings"));
}

static json_t *entry_named(const bt_pretrained *p, const char *name)
{
    return json_object_get(p->tensors, bt_without_prefix(p->family, name));
}

/* A tied model's files may hold its embedding under either name. */
static json_t *find_entry(const bt_pretrained *p, const char *name)
{
    json_t *entry = entry_named(p, name);
    for (int i = EMBEDDING; !entry && is_tied(p->config) && i <= HEAD; i++)
        if (strcmp(name, p->tied[i].name) == 0)
            entry = entry_named(p, p->tied[!i].name);
    return entry;
}

/* With a larger vocabulary than the files', an embedding or a head has only its first rows there.
 */
static bool has_added_rows(const bt_pretrained *p, const char *parameter, const bt_shape *shape)
{
    int64_t stored = bt_model_size(p->config, "vocab_size");
    return (strcmp(parameter, tied_names[EMBEDDING]) == 0 ||
            strcmp(parameter, tied_names[HEAD]) == 0) &&
           shape->rank == 2 && stored > 0 && shape->dims[0].size > stored;
}

static bt_shape stored_shape(const bt_pretrained *p, const char *parameter, const bt_shape *shape)
{
    bt_shape stored = *shape;
    if (has_added_rows(p, parameter, shape))
        stored.dims[0].size = bt_model_size(p->config, "vocab_size");
    return stored;
}

/* Leaves the parameter's tensors in the list, as these files name them. */
static bt_status list_tensors(bt_pretrained *p, const char *parameter, const bt_shape *shape,
                              bt_error *err)
{
    const bt_shape stored = stored_shape(p, parameter, shape);
    BT_TRY(err, bt_hf_tensors_of(p->config, true, parameter, &stored, &p->mapped, err));
    if (p->mapped.count > 0 && entry_named(p, p->mapped.items[0].name))
        return BT_OK;
    return bt_hf_tensors_of(p->config, false, parameter, &stored, &p->mapped, err);
}

static bt_status find(const bt_pretrained *p, const char *name, const bt_shape *shape, bool packed,
                      bt_stored_tensor *out, bt_error *err)
{
    static const char *const types[] = {[BT_STORED_F32] = "F32",
                                        [BT_STORED_F16] = "F16",
                                        [BT_STORED_BF16] = "BF16",
                                        [BT_STORED_F8] = "F8_E4M3",
                                        [BT_STORED_U8] = "U8"};
    json_t *entry = find_entry(p, name), *wanted = bt_shape_json(shape);
    bool fits = json_equal(wanted, json_object_get(entry, "shape"));
    json_decref(wanted);
    if (!fits)
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "%s has no tensor %s of type %s: check its config.json%s, and the model keys "
            "that the spec sets",
            p->folder.text, name, bt_type_text(&(bt_type){BT_F32, *shape}).text,
            strstr(name, ".bias") ? " for keys such as attention_bias" : "");
    const char *dtype = "";
    json_int_t begin = -1, end = 0, index = json_integer_value(json_object_get(entry, "file"));
    json_unpack(entry, "{ss s[II]}", "dtype", &dtype, "data_offsets", &begin, &end);
    *out = (bt_stored_tensor){&p->files.items[index], .entry = entry,
                              .type = packed ? BT_STORED_U8 : BT_STORED_F32};
    while (strcmp(dtype, types[out->type]) != 0)
        if (++out->type >= BT_STORED_U8)
            return BT_FAIL(err, BT_BAD_INPUT, "%s: %s is stored as '%.20s': use %s",
                           out->file->path.text, name, dtype,
                           packed ? "U8" : "F32, F16, BF16 or F8_E4M3");
    out->bytes = (size_t)(bt_shape_elements(shape) * bt_stored_bytes(out->type));
    if (begin < 0 || end < begin || (size_t)(end - begin) != out->bytes ||
        (size_t)end > out->file->mapping.size - out->file->data_offset)
        return BT_FAIL(err, BT_BAD_INPUT, "%s is cut short or damaged at %s: fetch it again",
                       out->file->path.text, name);
    out->numbers = out->file->mapping.bytes + out->file->data_offset + begin;
    return BT_OK;
}

static bool is_packed(const bt_pretrained *p, const bt_hf_tensor *tensor)
{
    return bt_hf_tensor_can_pack(tensor) && find_entry(p, bt_hf_tensor_packed(tensor, false).name);
}

/* The codes and then the scales of one in MXFP4 or fp8. Otherwise both are the tensor itself. */
static bt_status find_parts(const bt_pretrained *p, const bt_hf_tensor *tensor,
                            bt_stored_tensor parts[2], bt_error *err)
{
    bool packed = is_packed(p, tensor);
    for (int i = 0; i < 2; i++) {
        bt_hf_tensor part = packed ? bt_hf_tensor_packed(tensor, i) : *tensor;
        BT_TRY(err, find(p, part.name, &part.shape, packed, &parts[i], err));
    }
    if (parts[0].type != BT_STORED_F8)
        return BT_OK;
    bt_shape blocks = tensor->shape;
    if (blocks.rank < 2)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s: only a matrix can be in fp8, and %s is none: use BF16", p->folder.text,
                       tensor->name);
    for (int i = 0; i < 2; i++) {
        int64_t *size = &blocks.dims[blocks.rank - 2 + i].size;
        *size = (*size - 1) / p->contents.fp8_block[i] + 1;
    }
    return find(p, bt_path_format("%s_scale_inv", tensor->name).text, &blocks, false, &parts[1],
                err);
}

static bt_status check_tie(bt_pretrained *p, const bt_shape *shape, bt_error *err)
{
    bt_stored_tensor table, head;
    BT_TRY(err, find(p, p->tied[EMBEDDING].name, shape, false, &table, err));
    BT_TRY(err, find(p, p->tied[HEAD].name, shape, false, &head, err));
    if (table.entry != head.entry &&
        (table.type != head.type || memcmp(table.numbers, head.numbers, head.bytes) != 0))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s: %s differs from the embedding: set "
                       "tie_word_embeddings in its config.json to false",
                       p->folder.text, p->tied[HEAD].name);
    json_object_set(head.entry, "used", json_true());
    return BT_OK;
}

static bt_status check_parameters(bt_pretrained *p, const bt_graph *g, bool tied, bt_error *err)
{
    const char *name;
    json_t *entry;
    json_object_foreach(p->tensors, name, entry)
        json_object_del(entry, "used");
    BT_EACH(io, g->ios) {
        if (!bt_graph_io_is_parameter(io) || io->adapter)
            continue;
        BT_TRY(err, list_tensors(p, io->name.text, &io->extent.whole, err));
        BT_EACH(tensor, p->mapped) {
            bt_stored_tensor parts[2];
            BT_TRY(err, find_parts(p, tensor, parts, err));
            json_object_set(parts[0].entry, "used", json_true());
            json_object_set(parts[1].entry, "used", json_true());
        }
        const bt_shape stored = stored_shape(p, io->name.text, &io->extent.whole);
        if (tied && strcmp(io->name.text, tied_names[EMBEDDING]) == 0)
            BT_TRY(err, check_tie(p, &stored, err));
    }
    return BT_OK;
}

/* transformers saves a layer of size 0 too, as with no shared experts. */
static bool is_empty(const json_t *entry)
{
    const json_t *offsets = json_object_get(entry, "data_offsets");
    return json_equal(json_array_get(offsets, 0), json_array_get(offsets, 1));
}

bt_status bt_pretrained_check(bt_pretrained *files, const bt_spec_model *model, bt_error *err)
{
    /* A vocabulary that is still `auto` will be no smaller than the files', so the job checks them
     * once it is settled. */
    if (bt_model_size(model, "vocab_size") == BT_SPEC_AUTO)
        return BT_OK;
    const char *ignored = files->family->ignored_tensors;
    bt_graph *g;
    bt_status status = bt_trace_parameters(model, &g, err);
    if (status == BT_OK)
        status = check_parameters(files, g, is_tied(model), err);
    bt_graph_destroy(g);
    BT_TRY(err, status);
    const char *name;
    json_t *entry;
    json_object_foreach(files->tensors, name, entry)
        if (!json_object_get(entry, "used") && !is_empty(entry) &&
            (!ignored || fnmatch(ignored, name, FNM_EXTMATCH) != 0))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "%s holds %.100s, for which the model has no place: check its "
                           "config.json, and the model keys that the spec sets",
                           files->folder.text, name);
    return BT_OK;
}

/* It is not where the tensor is another rank's expert, for one. */
static bool is_wanted(const bt_hf_tensor *tensor, const bt_piece *wanted)
{
    const bt_run_of_elements run = bt_piece_run_from(wanted, tensor->first_row * tensor->columns);
    return run.count > 0 &&
           run.in_whole <
               (tensor->first_row + tensor->groups * tensor->group_rows) * tensor->columns;
}

bt_status bt_pretrained_read(bt_pretrained *files, const char *parameter, const bt_piece *wanted,
                             float *numbers, bt_error *err)
{
    BT_TRY(err, list_tensors(files, parameter, &wanted->extent.whole, err));
    BT_EACH(tensor, files->mapped) {
        bt_stored_tensor parts[2];
        bool has_added = has_added_rows(files, parameter, &wanted->extent.whole);
        if (!has_added && !is_wanted(tensor, wanted))
            continue;
        BT_TRY(err, find_parts(files, tensor, parts, err));
        if (parts[0].type >= BT_STORED_F8)
            BT_TRY(err, bt_stored_unpack(tensor, parts, files->contents.fp8_block, &files->unpacked,
                                         err));
        bt_stored_copy_rows(tensor, &parts[0], wanted, numbers);
        if (has_added)
            BT_TRY(err, bt_stored_fill_added_rows(tensor, &parts[0], wanted, numbers, err));
        bt_file_forget(&parts[0].file->mapping);
    }
    return BT_OK;
}

bool bt_pretrained_is_mxfp4(bt_pretrained *files, const char *parameter, const bt_shape *shape)
{
    bt_error ignored;
    bool packed = list_tensors(files, parameter, shape, &ignored) == BT_OK;
    BT_EACH(tensor, files->mapped)
        packed &= is_packed(files, tensor);
    return packed;
}
