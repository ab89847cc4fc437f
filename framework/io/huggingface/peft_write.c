#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "base/log.h"
#include "io/huggingface/peft.h"
#include "io/huggingface/peft_tensors.h"
#include "spec/hub.h"
#include "spec/lora.h"

typedef struct {
    const char *folder;
    bt_peft_layout layout;
    bt_checkpoint_reader reader;
    bt_device host;
    bt_named_tensor *tensors;
    BT_ARRAY(float) ours;
} writer;

static bt_status gather(writer *w, const bt_peft_tensor *tensor, bt_named_tensor *out,
                        bt_error *err)
{
    const bt_shape *shape = &tensor->parameter->extent.whole;
    const bt_piece whole = {bt_shard_extent_whole(*shape), 0, bt_shape_elements(shape)};
    const int64_t count = bt_shape_elements(&tensor->shape);
    float *numbers = calloc((size_t)count, sizeof *numbers);
    out->tensor = (bt_tensor){{BT_F32, tensor->shape}, &w->host, numbers};
    memcpy(out->name, tensor->name, sizeof out->name);
    if (!numbers || !BT_RESERVE(w->ours, (size_t)whole.count))
        return BT_OUT_OF_MEMORY(err);
    BT_TRY(err, bt_checkpoint_read(&w->reader, tensor->parameter->name.text, &whole, w->ours.items,
                                   err));
    for (int64_t i = 0; i < count; i++)
        numbers[i] = w->ours.items[bt_peft_element(tensor, i)];
    return BT_OK;
}

static bool is_named_as_parameter(const bt_peft_tensor *tensor)
{
    return tensor->weight->extent.whole.dims[0].role == BT_ROLE_EXPERT ||
           strstr(tensor->weight->name.text, ".ffn.router.");
}

static const char *leaf_of(const char *path)
{
    return strrchr(path, '.') ? strrchr(path, '.') + 1 : path;
}

static int add_once(json_t *list, const char *name)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (strcmp(json_string_value(json_array_get(list, i)), name) == 0)
            return 0;
    return json_array_append_new(list, json_string(name)) != 0;
}

/* A module's last name is enough where the spec chose by it, and no expert has the same. */
static bool can_shorten_names(const bt_peft_layout *layout)
{
    const bt_spec_texts *targets = &layout->model.spec->lora_targets;
    for (size_t i = 0; i < targets->count; i++)
        if (strchr(targets->items[i], '.') || bt_lora_target_is_pattern(targets->items[i]))
            return false;
    return layout->model.config.experts.size == 0;
}

static int add_names(const bt_peft_layout *layout, json_t *config)
{
    const bt_spec_model *spec = layout->model.spec;
    const bool shortens = can_shorten_names(layout);
    int failures = 0;
    BT_EACH(tensor, layout->tensors) {
        const char *path = tensor->adapter.path.text, *leaf = leaf_of(path);
        const bool is_router = tensor->weight->extent.whole.dims[0].role != BT_ROLE_EXPERT;
        if (tensor->kind == BT_PEFT_TRAINED)
            failures += add_once(json_object_get(config, "modules_to_save"),
                                 strncmp(tensor->weight->name.text, "layer.", 6) == 0 ||
                                         strcmp(leaf, "norm") == 0
                                     ? path
                                     : leaf);
        else if (is_named_as_parameter(tensor))
            failures += add_once(json_object_get(config, "target_parameters"),
                                 bt_path_format("%s%s", path, is_router ? ".weight" : "").text);
        else
            failures += add_once(json_object_get(config, "target_modules"), shortens ? leaf : path);
        if (tensor->is_copy)
            failures += json_object_set(config, "ensure_weight_tying", json_true()) != 0;
        if (tensor->kind != BT_PEFT_TRAINED && tensor->module.transposed && is_router)
            failures += json_object_set(config, "fan_in_fan_out", json_true()) != 0;
        if (tensor->adapter.module.rank <= spec->lora_rank)
            continue;
        const bt_path pattern = bt_path_format(".*\\.%s", leaf);
        const json_int_t rank = tensor->adapter.module.rank;
        failures += json_object_set_new(json_object_get(config, "rank_pattern"), pattern.text,
                                        json_integer(rank)) != 0;
        failures += json_object_set_new(
                        json_object_get(config, "alpha_pattern"), pattern.text,
                        json_real(spec->lora_alpha * (double)rank / (double)spec->lora_rank)) != 0;
    }
    return failures;
}

/* Empty if the base is no Hugging Face model. */
static bt_path base_name(const bt_checkpoint *model)
{
    const char *from = model->spec->model.from;
    while (model->base)
        model = model->base;
    if (model->pretrained)
        return bt_hub_name(model->folder.text);
    return from && bt_file_exists(bt_path_format("%s/config.json", from).text) &&
                   !bt_pretrained_is_config_alone(from) && model->spec->model.lora_rank
               ? bt_hub_name(from)
               : (bt_path){""};
}

static bt_status write_config(const writer *w, bt_error *err)
{
    const bt_spec_model *spec = w->layout.model.spec;
    const bt_path base = base_name(w->reader.checkpoint);
    if (!*base.text)
        bt_log(BT_LOG_WARNING,
               "the adapter's base is not a Hugging Face model yet: export that too, "
               "and give it to PEFT with the adapter");
    const json_int_t whole_alpha = (json_int_t)BT_MIN(spec->lora_alpha, 1e15);
    json_t *config = json_pack(
        "{ss ss ss? sI so sf ss sb s[] s[] s[] s{} s{}}", "peft_type", "LORA", "task_type",
        "CAUSAL_LM", "base_model_name_or_path", *base.text ? base.text : NULL, "r",
        (json_int_t)spec->lora_rank, "lora_alpha",
        (double)whole_alpha == spec->lora_alpha ? json_integer(whole_alpha)
                                                : json_real(spec->lora_alpha),
        "lora_dropout", spec->lora_dropout, "bias", "none", "inference_mode", true,
        "target_modules", "target_parameters", "modules_to_save", "rank_pattern", "alpha_pattern");
    if (config && add_names(&w->layout, config) != 0) {
        json_decref(config);
        return BT_OUT_OF_MEMORY(err);
    }
    /* Older releases of PEFT refuse a key that they do not know. */
    for (const char **key = (const char *[]){"target_parameters", "modules_to_save", NULL}; *key;
         key++)
        if (!json_array_size(json_object_get(config, *key)))
            json_object_del(config, *key);
    return bt_json_write(bt_path_format("%s/" BT_PEFT_CONFIG_FILE, w->folder).text, config, err);
}

static bt_status write_adapter(writer *w, int64_t *parameters, bt_error *err)
{
    const bt_checkpoint *model = w->reader.checkpoint;
    BT_TRY(err, bt_peft_layout_open(&model->spec->model, &w->layout, err));
    const size_t count = w->layout.tensors.count;
    if (!(w->tensors = calloc(count + 1, sizeof *w->tensors)))
        return BT_OUT_OF_MEMORY(err);
    for (size_t i = 0; i < count; i++) {
        BT_TRY(err, gather(w, &w->layout.tensors.items[i], &w->tensors[i], err));
        *parameters += bt_shape_elements(&w->layout.tensors.items[i].shape);
    }
    BT_TRY(err, bt_safetensors_write(bt_path_format("%s/" BT_PEFT_WEIGHTS_FILE, w->folder).text,
                                     w->tensors, count, &(bt_file_digest){0}, err));
    return write_config(w, err);
}

bt_status bt_peft_write(const bt_checkpoint *model, const char *folder, int64_t *parameters,
                        bt_error *err)
{
    writer w = {folder, .reader.checkpoint = model, .host.backend = &bt_cpu_backend};
    bt_status status = write_adapter(&w, parameters, err);
    for (size_t i = 0; w.tensors && i < w.layout.tensors.count; i++)
        free(w.tensors[i].tensor.data);
    free(w.tensors);
    free(w.ours.items);
    bt_checkpoint_reader_close(&w.reader);
    bt_peft_layout_close(&w.layout);
    return status;
}
