#include "io/huggingface/export.h"

#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/output.h"
#include "base/units.h"
#include "io/huggingface/gather.h"
#include "io/huggingface/peft.h"
#include "io/safetensors.h"
#include "kernels/mxfp4.h"
#include "spec/pretrained.h"
#include "state/model.h"
#include "tokenizer/export.h"

enum { CHUNK_ELEMENTS = 1 << 20, PROGRESS_SECONDS = 2 };

typedef struct {
    const bt_graph_io *ours;
    bt_hf_tensor tensor;
    bool packed;
    int64_t shard;
} planned_tensor;

typedef struct {
    const bt_export *request;
    bt_export_result *result;
    bt_tokenizer *tokenizer;
    json_t *config, *header, *index;
    bt_spec *described;
    bt_graph *graph;
    bt_hf_tensors mapped;
    BT_ARRAY(planned_tensor) tensors;
    bt_gatherer gatherer;
    bt_floats tensor;
    BT_ARRAY(uint8_t) codes, scales;
    bt_new_file file;
    double written, next_progress;
} exporter;

/* A routing bias stays fp32, as in transformers: its steps are finer than bf16's. */
static bt_dtype dtype_of(const exporter *e, const planned_tensor *t)
{
    return t->ours->averaged ? BT_F32 : e->request->dtype;
}

/* Joined experts are one tensor that is written in parts, of which the first stands for all. */
static bool is_later_part(const planned_tensor *t)
{
    return t->tensor.first_element > 0;
}

static int64_t bytes_of(const exporter *e, const planned_tensor *t)
{
    int64_t count = is_later_part(t) ? 0 : bt_shape_elements(&t->tensor.shape);
    return t->packed ? count / 2 + count / BT_MXFP4_BLOCK
                     : count * (int64_t)bt_dtype_bytes(dtype_of(e, t));
}

/* Embeddings, the head and routers lose too much, and experts have no GEMM that unpacks. */
static bool is_dense_layer(const bt_graph_io *io)
{
    return io->contracted > 0 && strncmp(io->name.text, "layer.", strlen("layer.")) == 0 &&
           io->extent.whole.dims[0].role != BT_ROLE_EXPERT && !strstr(io->name.text, ".router.");
}

static bt_status plan(exporter *e, bt_error *err)
{
    /* The files hold the model that config.json describes. Its biases that ours lacks are zero. */
    BT_TRY(err, bt_spec_of_config(e->config, "the exported config.json", &e->described, err));
    BT_TRY(err, bt_trace_parameters(&e->described->model, &e->graph, err));
    bt_export_result *result = e->result;
    int64_t room = 0;
    BT_EACH(io, e->graph->ios) {
        if (!bt_graph_io_is_parameter(io))
            continue;
        BT_TRY(err, bt_hf_tensors_of(&e->described->model, false, io->name.text, &io->extent.whole,
                                     &e->mapped, err));
        BT_EACH(tensor, e->mapped) {
            bool packed = e->request->mxfp4 && is_dense_layer(io) && bt_hf_tensor_can_pack(tensor);
            tensor->transposed &= !packed;
            planned_tensor t = {io, *tensor, packed, 0};
            int64_t bytes = bytes_of(e, &t);
            bool opens_shard = bytes > room && !is_later_part(&t);
            result->shards += opens_shard;
            room = (opens_shard ? e->request->shard_bytes : room) - bytes;
            result->bytes += bytes;
            result->parameters += io->averaged ? 0 : tensor->rows * tensor->columns;
            result->packed_parameters += packed ? tensor->rows * tensor->columns : 0;
            t.shard = result->shards;
            if (!BT_PUSH(e->tensors, t))
                return BT_OUT_OF_MEMORY(err);
        }
    }
    if (e->request->mxfp4 && result->packed_parameters == 0)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "MXFP4 needs layers with a multiple of %d inputs, and this model has none: "
                       "leave --quantize out",
                       BT_MXFP4_BLOCK);
    return BT_OK;
}

/* In place, to the nearest and to even. */
static void narrow(float *numbers, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &numbers[i], sizeof bits);
        uint16_t half = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
        memcpy((char *)numbers + i * sizeof half, &half, sizeof half);
    }
}

/* The scales of a packed tensor are kept, to follow its last codes. */
static bt_status write_numbers(exporter *e, const planned_tensor *t, int64_t count, bt_error *err)
{
    if (!t->packed) {
        if (dtype_of(e, t) == BT_BF16)
            narrow(e->tensor.items, count);
        return bt_new_file_append(&e->file, e->tensor.items,
                                  (size_t)count * bt_dtype_bytes(dtype_of(e, t)), err);
    }
    size_t blocks = (size_t)count / BT_MXFP4_BLOCK;
    if (!BT_RESERVE(e->codes, (size_t)count / 2) ||
        !BT_RESERVE(e->scales, e->scales.count + blocks))
        return BT_OUT_OF_MEMORY(err);
    bt_mxfp4_pack(e->tensor.items, (int64_t)blocks, e->codes.items,
                  e->scales.items + e->scales.count);
    e->scales.count += blocks;
    return bt_new_file_append(&e->file, e->codes.items, (size_t)count / 2, err);
}

static bt_status write_tensor(exporter *e, const planned_tensor *t, bt_error *err)
{
    const bt_hf_tensor *tensor = &t->tensor;
    bool in_order = !tensor->transposed && !tensor->ranges[1].count;
    int64_t chunk = in_order ? bt_ceil_div(CHUNK_ELEMENTS, tensor->columns) : tensor->rows;
    for (int64_t first = 0; first < tensor->rows; first += chunk) {
        int64_t rows = BT_MIN(chunk, tensor->rows - first);
        if (!BT_RESERVE(e->tensor, (size_t)(rows * tensor->columns)))
            return BT_OUT_OF_MEMORY(err);
        BT_TRY(err, bt_gather_rows(&e->gatherer, t->ours->name.text, tensor, first, rows,
                                   e->tensor.items, err));
        BT_TRY(err, write_numbers(e, t, rows * tensor->columns, err));
    }
    BT_TRY(err, bt_new_file_append(&e->file, e->scales.items, e->scales.count, err));
    e->scales.count = 0;
    e->written += (double)bytes_of(e, t);
    if (bt_clock_seconds() >= e->next_progress) {
        e->next_progress = bt_clock_seconds() + PROGRESS_SECONDS;
        bt_log_progress(e->written / (double)e->result->bytes, "exporting: %s of %s",
                        bt_bytes_text(e->written).text,
                        bt_bytes_text((double)e->result->bytes).text);
    }
    return BT_OK;
}

static bt_status write_header(exporter *e, int64_t shard, const char *file, bt_error *err)
{
    json_decref(e->header);
    e->header = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    json_int_t begin = 0;
    int failures = 0;
    BT_EACH(t, e->tensors) {
        for (int i = 0; t->shard == shard && !is_later_part(t) && i <= t->packed; i++) {
            bt_hf_tensor part = t->packed ? bt_hf_tensor_packed(&t->tensor, i) : t->tensor;
            json_int_t end = begin + (t->packed ? bt_shape_elements(&part.shape) : bytes_of(e, t));
            const char *dtype = t->packed ? "U8" : dtype_of(e, t) == BT_F32 ? "F32" : "BF16";
            json_t *entry = json_pack("{ss so s[II]}", "dtype", dtype, "shape",
                                      bt_shape_json(&part.shape), "data_offsets", begin, end);
            failures += json_object_set_new(e->header, part.name, entry) != 0;
            failures += json_object_set_new(e->index, part.name, json_string(file)) != 0;
            begin = end;
        }
    }
    uint64_t length = json_dumpb(e->header, NULL, 0, JSON_COMPACT);
    length = (uint64_t)bt_round_up((int64_t)length, sizeof length);
    if (failures || !BT_RESERVE(e->tensor, length))
        return BT_OUT_OF_MEMORY(err);
    json_dumpb(e->header, memset(e->tensor.items, ' ', length), length, JSON_COMPACT);
    BT_TRY(err, bt_new_file_append(&e->file, &length, sizeof length, err));
    return bt_new_file_append(&e->file, e->tensor.items, length, err);
}

static bt_path in_folder(const exporter *e, const char *name)
{
    return bt_path_format("%s/%s", e->request->folder, name);
}

static bt_status write_shard(exporter *e, int64_t shard, bt_error *err)
{
    int64_t shards = e->result->shards;
    bt_path name = shards == 1 ? bt_path_format("model.safetensors")
                               : bt_path_format("model-%05" PRId64 "-of-%05" PRId64 ".safetensors",
                                                shard, shards);
    bt_new_file_close(&e->file);
    BT_TRY(err, bt_new_file_open(in_folder(e, name.text).text, &e->file, err));
    BT_TRY(err, write_header(e, shard, name.text, err));
    BT_EACH(t, e->tensors)
        BT_TRY(err, t->shard == shard ? write_tensor(e, t, err) : BT_OK);
    return bt_new_file_publish(&e->file, err);
}

static bt_status write_folder(exporter *e, bt_error *err)
{
    const bt_export *request = e->request;
    bt_export_result *result = e->result;
    const bt_spec_model *model = &request->model->spec->model;
    BT_TRY(err, bt_tokenizer_load(request->model->folder.text, &e->tokenizer, err));
    BT_TRY(err, bt_pretrained_config_of(model, &e->config, err));
    bt_tokenizer_export_ids(e->tokenizer, bt_model_size(model, "vocab_size"), e->config);
    const char *dtype = request->dtype == BT_F32 ? "float32" : "bfloat16";
    if (json_object_update_new(e->config,
                               json_pack("{ss ss}", "dtype", dtype, "torch_dtype", dtype)) != 0)
        return BT_OUT_OF_MEMORY(err);
    if (request->mxfp4 && json_object_set_new(e->config, "quantization_config",
                                              json_loads(BT_MXFP4_CONFIG, 0, NULL)) != 0)
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, plan(e, err));
    BT_TRY(err, bt_gatherer_open(request->model, &e->gatherer, err));
    for (int64_t shard = 1; shard <= result->shards; shard++)
        BT_TRY(err, write_shard(e, shard, err));
    if (result->shards > 1)
        BT_TRY(err, bt_json_write(in_folder(e, "model.safetensors.index.json").text,
                                  json_pack("{s{sI sI} sO}", "metadata", "total_size",
                                            (json_int_t)result->bytes, "total_parameters",
                                            (json_int_t)result->parameters, "weight_map", e->index),
                                  err));
    if ((result->has_tokenizer = e->tokenizer != NULL))
        BT_TRY(err, bt_tokenizer_export(e->tokenizer, request->folder, err));
    return bt_json_write(in_folder(e, "config.json").text, json_incref(e->config), err);
}

static bt_status write_adapter(exporter *e, bt_error *err)
{
    const bt_checkpoint *model = e->request->model;
    bt_export_result *result = e->result;
    if (!model->spec->model.lora_rank)
        return BT_FAIL(err, BT_BAD_INPUT, "%s has no LoRA adapters: leave --adapter out",
                       model->folder.text);
    BT_TRY(err, bt_tokenizer_load(model->folder.text, &e->tokenizer, err));
    if ((result->has_tokenizer = e->tokenizer != NULL))
        BT_TRY(err, bt_tokenizer_export(e->tokenizer, e->request->folder, err));
    BT_TRY(err, bt_peft_write(model, e->request->folder, &result->parameters, err));
    result->bytes = result->parameters * (int64_t)sizeof(float);
    result->shards = 1;
    return BT_OK;
}

/* Of two exports into one new folder, mkdir lets one in. */
static bt_status claim_folder(const char *folder, const char *given, bool *is_new, bt_error *err)
{
    bt_path copy = bt_path_format("%s", folder);
    BT_TRY(err, bt_folder_create(dirname(copy.text), err));
    *is_new = mkdir(folder, 0777) == 0;
    if (!*is_new && errno != EEXIST)
        return BT_FAIL(err, BT_FAILED, "cannot create the folder %s: %m", given);
    if (!*is_new && bt_folder_count(folder) != 0)
        return BT_FAIL(err, BT_BAD_INPUT, "%s is in the way: remove it, or name a new folder",
                       given);
    return BT_OK;
}

bt_status bt_export_write(const bt_export *request, bt_export_result *result, bt_error *err)
{
    *result = (bt_export_result){0};
    bt_path folder;
    bool is_new = false;
    BT_TRY(err, bt_output_resolve(request->folder, &folder, err));
    BT_TRY(err, claim_folder(folder.text, request->folder, &is_new, err));
    bt_export resolved = *request;
    resolved.folder = folder.text;
    exporter e = {&resolved, result, .index = json_object(),
                  .next_progress = bt_clock_seconds() + PROGRESS_SECONDS};
    bt_status status = request->adapter ? write_adapter(&e, err) : write_folder(&e, err);
    bt_new_file_close(&e.file);
    if (status != BT_OK && is_new)
        bt_folder_remove(folder.text, &(bt_error){0});
    bt_gatherer_close(&e.gatherer);
    bt_tokenizer_destroy(e.tokenizer);
    bt_graph_destroy(e.graph);
    bt_spec_destroy(e.described);
    json_decref(e.config);
    json_decref(e.header);
    json_decref(e.index);
    free(e.mapped.items);
    free(e.tensors.items);
    free(e.tensor.items);
    free(e.codes.items);
    free(e.scales.items);
    return status;
}
