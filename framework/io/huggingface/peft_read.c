#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "io/huggingface/peft.h"
#include "io/huggingface/peft_tensors.h"
#include "kernels/elements.h"
#include "spec/lora.h"

typedef struct {
    bt_peft_layout layout;
    bt_safetensors file;
    BT_ARRAY(float) whole, piece;
} reader;

typedef struct {
    const unsigned char *bytes;
    bt_dtype dtype;
} stored_numbers;

static bt_status find(const reader *r, const bt_peft_tensor *tensor, stored_numbers *out,
                      bt_error *err)
{
    static const struct {
        const char *name;
        bt_dtype dtype;
    } types[] = {{"F32", BT_F32}, {"BF16", BT_BF16}, {"F16", BT_F16}};
    const bt_safetensors *file = &r->file;
    json_t *entry = json_object_get(file->header, tensor->name),
           *shape = bt_shape_json(&tensor->shape);
    if (!shape)
        return BT_OUT_OF_MEMORY(err);
    const bool fits = json_equal(shape, json_object_get(entry, "shape"));
    json_decref(shape);
    if (!fits)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has no tensor %s of type %s: is it for another model.from, or does the "
                       "spec change its LoRA keys?",
                       file->path.text, tensor->name,
                       bt_type_text(&(bt_type){BT_F32, tensor->shape}).text);
    const char *dtype = "";
    json_int_t begin = -1, end = 0;
    json_unpack(entry, "{ss s[II]}", "dtype", &dtype, "data_offsets", &begin, &end);
    size_t type = 0;
    while (type < BT_COUNT(types) && strcmp(types[type].name, dtype) != 0)
        type++;
    if (type == BT_COUNT(types))
        return BT_FAIL(err, BT_BAD_INPUT, "%s: %s is stored as '%.20s': use F32, F16 or BF16",
                       file->path.text, tensor->name, dtype);
    if (begin < 0 || end < begin ||
        (size_t)(end - begin) != bt_type_bytes(&(bt_type){types[type].dtype, tensor->shape}) ||
        (size_t)end > file->mapping.size - file->data_offset)
        return BT_FAIL(err, BT_BAD_INPUT, "%s is cut short or damaged at %s: fetch it again",
                       file->path.text, tensor->name);
    *out = (stored_numbers){file->mapping.bytes + file->data_offset + begin, types[type].dtype};
    return BT_OK;
}

/* PEFT's ensure_weight_tying knows only these two names. Given an embedding of another name alone,
 * it trains that, leaves the head as it was, and saves no copy of the head. */
static bool peft_ties(const bt_spec_model *model)
{
    for (size_t i = 0; i < model->lora_train.count; i++)
        if (fnmatch("?(*.)@(lm_head|embed_tokens)", model->lora_train.items[i], FNM_EXTMATCH) == 0)
            return true;
    return false;
}

static bt_status open_reader(reader *r, const char *folder, const bt_spec_model *model,
                             bt_error *err)
{
    const bt_path path = bt_path_format("%s/" BT_PEFT_WEIGHTS_FILE, folder);
    if (!bt_file_exists(path.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has no " BT_PEFT_WEIGHTS_FILE
                       ": save it again with PEFT's save_pretrained",
                       folder);
    BT_TRY(err, bt_peft_layout_open(model, &r->layout, err));
    BT_TRY(err, bt_safetensors_open(path.text, &r->file, err));
    BT_EACH(tensor, r->layout.tensors) {
        json_t *entry = json_object_get(r->file.header, tensor->name);
        if (!entry && tensor->is_copy && !peft_ties(model))
            return BT_FAIL(err, BT_BAD_INPUT,
                           "%s holds an embedding that PEFT did not tie to the head: set "
                           "model.tie_word_embeddings: false",
                           path.text);
        if (entry || !tensor->is_copy)
            BT_TRY(err, find(r, tensor, &(stored_numbers){0}, err));
        if (entry && json_object_set(entry, "used", json_true()) != 0)
            return BT_OUT_OF_MEMORY(err);
    }
    const char *name;
    json_t *entry;
    json_object_foreach(r->file.header, name, entry)
        if (!json_object_get(entry, "used") && strcmp(name, "__metadata__") != 0)
            return BT_FAIL(err, BT_BAD_INPUT,
                           "%s holds %.150s, for which the model has no place: merge the adapter "
                           "with PEFT's merge_and_unload, and name the result in model.from",
                           path.text, name);
    return BT_OK;
}

static void close_reader(reader *r)
{
    bt_peft_layout_close(&r->layout);
    bt_safetensors_close(&r->file);
    free(r->whole.items);
    free(r->piece.items);
}

bt_status bt_peft_check(const char *folder, const bt_spec_model *model, bt_error *err)
{
    reader r = {0};
    bt_status status = open_reader(&r, folder, model, err);
    close_reader(&r);
    return status;
}

static float number_at(stored_numbers stored, int64_t index)
{
    float number; /* the file's may be unaligned */
    const size_t bytes = bt_dtype_bytes(stored.dtype);
    memcpy(&number, stored.bytes + (size_t)index * bytes, bytes);
    if (stored.dtype == BT_F32)
        return number;
    uint16_t narrow;
    memcpy(&narrow, &number, sizeof narrow);
    return bt_load_real(&narrow, stored.dtype == BT_F16 ? BT_ELEMENT_F16 : BT_ELEMENT_BF16, 0);
}

static bt_status load_parameter(reader *r, const bt_store *store, const bt_parameter *parameter,
                                bt_error *err)
{
    const bt_piece piece = bt_parameter_piece(store, parameter);
    const bt_shape *shape = &piece.extent.whole;
    const bt_piece whole = {bt_shard_extent_whole(*shape), 0, bt_shape_elements(shape)};
    bool is_there = false;
    BT_EACH(tensor, r->layout.tensors) {
        if (tensor->is_copy || !piece.count ||
            strcmp(tensor->parameter->name.text, bt_name_within_model(&parameter->io)) != 0)
            continue;
        if (!BT_RESERVE(r->whole, (size_t)whole.count) ||
            !BT_RESERVE(r->piece, (size_t)piece.count))
            return BT_OUT_OF_MEMORY(err);
        stored_numbers stored;
        BT_TRY(err, find(r, tensor, &stored, err));
        for (int64_t i = 0, count = bt_shape_elements(&tensor->shape); i < count; i++)
            r->whole.items[bt_peft_element(tensor, i)] = number_at(stored, i);
        is_there = true;
    }
    if (!is_there)
        return BT_OK;
    bt_piece_copy(&piece, r->piece.items, &whole, r->whole.items);
    const bt_slot slot = bt_bucket_primary_slot(store, &store->buckets.items[parameter->bucket]);
    return bt_piece_write(store, parameter, slot, r->piece.items, err);
}

bt_status bt_peft_load(const char *folder, const bt_spec_model *model, const bt_store *store,
                       bool of_frozen_model, bt_error *err)
{
    reader r = {0};
    bt_status status = open_reader(&r, folder, model, err);
    BT_EACH(parameter, store->parameters)
        if (status == BT_OK && parameter->io.of_frozen_model == of_frozen_model)
            status = load_parameter(&r, store, parameter, err);
    close_reader(&r);
    return status;
}
