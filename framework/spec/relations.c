#include "spec/relations.h"

#include <inttypes.h>
#include <string.h>

enum { CONTEXT_DEFAULT = 1024, TUNING_SEQUENCE = 2048, LLAMA_HIDDEN_MULTIPLE = 64 };

typedef struct {
    const bt_settings *settings;
    const char *source;
    bt_error *err;
} checker;

/* Fails with the place where `name` was set. */
static bt_status refuse(const checker *c, const char *name, const char *format, ...) BT_PRINTF(3);

static bt_status refuse(const checker *c, const char *name, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    bt_error_set_list(c->err, BT_BAD_INPUT, format, arguments);
    va_end(arguments);
    const bt_setting *setting = bt_settings_get(c->settings, name);
    return bt_error_prefix(c->err, "%s: %s", setting ? setting->origin : c->source, name);
}

static bt_status check_presence(const checker *c, const bt_spec *spec)
{
    static const char *const sizes[] = {"model.layers", "model.width", "model.heads"};
    if (!spec->model.arch)
        return BT_FAIL(
            c->err, BT_BAD_INPUT,
            "%s: the model is missing; set model.preset (such as gpt2-tiny), model.from, "
            "or model.arch with layers, width and heads",
            c->source);
    for (size_t i = 0; i < BT_COUNT(sizes); i++)
        if (!bt_settings_get(c->settings, sizes[i]))
            return refuse(c, sizes[i], "this key is missing; set it, or choose a model.preset");
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++)
        if (key->required && !bt_settings_get(c->settings, key->name))
            return refuse(c, key->name, "this key is missing; add it, as in '%s: %s'",
                          bt_spec_leaf(key->name), key->example);
    return BT_OK;
}

static bt_status relate_heads(const checker *c, bt_spec_model *model, bool rotary)
{
    if (!model->kv_heads)
        model->kv_heads = model->heads;
    if (model->heads % model->kv_heads)
        return refuse(c, "model.kv_heads", "%" PRId64 " must divide the %" PRId64 " heads",
                      model->kv_heads, model->heads);
    if (!model->head_width && model->width % model->heads)
        return refuse(c, "model.heads",
                      "%" PRId64 " does not divide the width of %" PRId64
                      "; change one, or set model.head_width",
                      model->heads, model->width);
    if (!model->head_width)
        model->head_width = model->width / model->heads;
    double widest = bt_spec_key_find("model.head_width")->most;
    if ((double)model->head_width > widest)
        return refuse(c, "model.heads",
                      "each head would be %" PRId64 " wide, and the limit is %g; use more heads",
                      model->head_width, widest);
    if (rotary && model->head_width % 2)
        return refuse(c, "model.head_width", "rotary positions need an even size, not %" PRId64,
                      model->head_width);
    return BT_OK;
}

static bt_status relate_variants(const checker *c, bt_spec_model *model, bool llama)
{
    bool mixture = strcmp(model->arch, "moe") == 0;
    if (!bt_settings_get(c->settings, "model.qkv_bias"))
        model->qkv_bias = model->bias;
    if ((strcmp(model->arch, "library") == 0) != (model->library != NULL))
        return refuse(c, "model.arch",
                      "it is library exactly where model.library is set; change one");
    if (model->options.count > 0 && !model->library)
        return refuse(c, "model.options", "only a model.library has options; leave them out");
    if (!model->library && mixture != (model->experts > 0))
        return refuse(c, "model.experts", "only model.arch moe has experts, and it needs some");
    if (mixture && model->top_k > model->experts)
        return refuse(c, "model.top_k", "there are only %" PRId64 " experts; lower it",
                      model->experts);
    if (mixture && (model->bias || model->activation != BT_SPEC_ACTIVATION_SWIGLU))
        return refuse(c, model->bias ? "model.bias" : "model.activation",
                      "experts use swiglu and have no biases; leave this key out");
    if (!llama && model->qk_norm)
        return refuse(c, "model.qk_norm", "only llama and moe have it; leave it out");
    if (model->rope_high <= model->rope_low)
        return refuse(c, "model.rope_high", "it must be above model.rope_low");
    return BT_OK;
}

static bt_status relate_model(const checker *c, bt_spec_model *model, bt_spec_data *data)
{
    bool llama = strcmp(model->arch, "gpt2") != 0 && !bt_spec_classifies(model);
    BT_TRY(c->err, relate_variants(c, model, llama));
    BT_TRY(c->err, relate_heads(c, model, llama));
    int64_t multiple = LLAMA_HIDDEN_MULTIPLE;
    if (!model->hidden && llama)
        model->hidden = (8 * model->width + 3 * multiple - 1) / (3 * multiple) * multiple;
    if (!model->hidden)
        model->hidden = 4 * model->width;
    if (!model->context)
        model->context = data->sequence ? data->sequence : CONTEXT_DEFAULT;
    if (!data->sequence)
        data->sequence = model->from ? BT_MIN(model->context, TUNING_SEQUENCE) : model->context;
    if (data->sequence > model->context)
        return refuse(c, "data.sequence",
                      "%" PRId64 " is beyond the model's context of %" PRId64
                      "; lower it, or raise model.context",
                      data->sequence, model->context);
    return BT_OK;
}

/* A row counts as a sequence of one token, which leaves nothing for heads or context to split. */
static bt_status relate_table(const checker *c, bt_spec *spec)
{
    const bt_spec_model *model = &spec->model;
    const bt_spec_data *data = &spec->data;
    if (!bt_spec_classifies(model))
        return data->label ? refuse(c, "data.label",
                                    "only model.arch cnn-bilstm reads tables; choose it, or leave "
                                    "this key out")
                           : BT_OK;
    if (!data->label)
        return refuse(c, "data.label", "this key is missing; name the column to predict");
    const char *foreign = model->heads != 1                                ? "model.heads"
                          : model->context != 1                            ? "model.context"
                          : model->lora_rank                               ? "model.lora_rank"
                          : !model->bias                                   ? "model.bias"
                          : model->activation == BT_SPEC_ACTIVATION_SWIGLU ? "model.activation"
                          : data->tokenizer                                ? "data.tokenizer"
                          : spec->parallel.tensor > 1                      ? "parallel.tensor"
                          : spec->parallel.context > 1                     ? "parallel.context"
                                                                           : NULL;
    if (foreign)
        return refuse(c, foreign, "cnn-bilstm cannot use this setting; leave it out");
    if (data->mix_count)
        return refuse(c, "data.train", "tables cannot be mixed by weight; use data.class_weights");
    if (spec->train.precision == BT_SPEC_PRECISION_AUTO)
        spec->train.precision = BT_SPEC_PRECISION_FP32;
    return BT_OK;
}

static bt_status relate_optimizer(const checker *c, const bt_spec_optimizer *optimizer)
{
    if (optimizer->state == BT_SPEC_STATE_BF16 && optimizer->name != BT_SPEC_OPTIMIZER_ADAMW)
        return refuse(c, "optimizer.state", "only adamw can keep its state in bf16; use fp32");
    if (optimizer->min_lr > optimizer->lr)
        return refuse(c, "optimizer.min_lr", "%g is above optimizer.lr, which is %g; lower it",
                      optimizer->min_lr, optimizer->lr);
    if (optimizer->schedule == BT_SPEC_SCHEDULE_WSD && !optimizer->decay_steps)
        return refuse(c, "optimizer.schedule",
                      "wsd needs optimizer.decay_steps, often a tenth of train.steps");
    return BT_OK;
}

static bt_status relate_resources(const checker *c, bt_spec *spec)
{
    bt_spec_resources *resources = &spec->resources;
    const bt_spec_parallel *parallel = &spec->parallel;
    int64_t replica = parallel->tensor * parallel->context * parallel->pipeline;
    int64_t fewest = replica * BT_MAX(parallel->expert / parallel->context, 1);
    int64_t offered = resources->nodes * BT_MAX(resources->gpus_per_node, 1);
    if ((double)replica * (double)BT_MAX(parallel->data, 1) >
        bt_spec_key_find("resources.ranks")->most)
        return refuse(c, "parallel.data", "the degrees multiply to more ranks than a job can have");
    if (!resources->ranks && parallel->data)
        resources->ranks = parallel->data * replica;
    if (!resources->ranks)
        resources->ranks = resources->gpus_per_node ? offered : BT_MAX(offered, fewest);
    if (parallel->data && parallel->data * replica != resources->ranks)
        return refuse(c, "parallel.data",
                      "with the other degrees it makes %" PRId64
                      " ranks, which differs from resources.ranks, %" PRId64 "; use auto",
                      parallel->data * replica, resources->ranks);
    if (resources->gpus_per_node && spec->train.device == BT_SPEC_DEVICE_CPU)
        return refuse(c, "resources.gpus_per_node",
                      "train.device is cpu, so GPUs would stand idle; set it to 0");
    if (bt_spec_check_layout(spec, resources->ranks, c->err) != BT_OK)
        return bt_error_prefix(c->err, "%s: parallel", c->source);
    return BT_OK;
}

static bt_status relate_nodes(const checker *c, const bt_spec *spec)
{
    const bt_spec_resources *resources = &spec->resources;
    if (resources->ranks % resources->nodes)
        return refuse(c, "resources.nodes",
                      "%" PRId64 " nodes cannot share %" PRId64 " ranks evenly; change either",
                      resources->nodes, resources->ranks);
    if (resources->min_nodes > resources->nodes)
        return refuse(c, "resources.min_nodes", "%" PRId64 " is above resources.nodes; lower it",
                      resources->min_nodes);
    if (resources->min_nodes && spec->parallel.data)
        return refuse(c, "resources.min_nodes",
                      "with fewer nodes there are fewer data ranks; set parallel.data to auto");
    return BT_OK;
}

bt_status bt_spec_relate(bt_spec *spec, const bt_settings *settings, const char *source,
                         bt_error *err)
{
    const checker c = {settings, source, err};
    BT_TRY(err, check_presence(&c, spec));
    BT_TRY(err, relate_table(&c, spec));
    BT_TRY(err, relate_model(&c, &spec->model, &spec->data));
    BT_TRY(err, relate_optimizer(&c, &spec->optimizer));
    BT_TRY(err, relate_resources(&c, spec));
    return relate_nodes(&c, spec);
}
