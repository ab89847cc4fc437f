#include "spec/relations.h"

#include <inttypes.h>
#include <string.h>

#include "base/files.h"
#include "spec/budget.h"
#include "spec/fields.h"
#include "spec/registry.h"

enum { CONTEXT_DEFAULT = 1024, TUNING_SEQUENCE = 2048 };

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

static bt_status check_presence(const checker *c, const bt_spec_train *train)
{
    for (const bt_spec_key *key = bt_spec_keys; key < bt_spec_keys + bt_spec_key_count; key++)
        if (key->required && !bt_settings_get(c->settings, key->name) &&
            !(key->is_budget && (train->tokens || train->epochs)))
            return refuse(c, key->name, "this key is missing; add it, as in '%s: %s'",
                          bt_spec_leaf(key->name), key->example);
    return BT_OK;
}

/* Reports what the family's hook refused, by the name and the place that the user knows. */
static bt_status settle_fields(const checker *c, const bt_spec_model *model)
{
    bt_config *config = model->config.fields;
    if (model->family->settle)
        model->family->settle(config);
    if (config->error.status == BT_OK)
        return BT_OK;
    bt_field_list fields;
    bt_field_list_of_family(model->family, &fields);
    size_t length = strcspn(config->refused, ".");
    const bt_field *field = bt_field_find(&fields, config->refused, length);
    const bt_open_setting *given =
        field ? bt_field_setting(c->settings, bt_open_section_of("model."), field) : NULL;
    bt_path name =
        given   ? bt_path_format("%s%s", given->name, config->refused + length)
        : field ? bt_path_format("model.%s%s", bt_field_spec_key(field), config->refused + length)
                : bt_path_format("model.%s", config->refused);
    *c->err = config->error;
    return bt_error_prefix(c->err, "%s: %s", given ? given->origin : c->source, name.text);
}

static bt_status relate_library(const checker *c, const bt_spec *spec)
{
    bool is_used = false;
    for (const bt_open_section *s = bt_open_sections; s < bt_open_sections + BT_OPEN_SECTIONS;
         s++) {
        bt_field_list fields;
        bool built_in = bt_spec_section_fields(spec, s, &fields);
        if (built_in && bt_spec_section_component(spec, s)->options.count > 0)
            return refuse(c, bt_path_format("%s.options", s->name).text,
                          "only what comes from model.library has options; leave them out");
        is_used |= !built_in;
    }
    if (is_used && !spec->model.library)
        return refuse(c, "model.arch", "it is library, so set model.library to a shared object");
    if (!is_used && spec->model.library)
        return refuse(c, "model.library",
                      "nothing in it is used; name its family in model.arch (library for a "
                      "bt_library), its objective in objective.name, or its optimizer in "
                      "optimizer.name");
    return BT_OK;
}

static bt_status relate_lora(const checker *c, const bt_spec *spec)
{
    const bt_spec_model *model = &spec->model;
    if (model->frozen_dtype && !model->lora_targets.count && !spec->objective.teacher)
        return refuse(
            c, "model.frozen_dtype",
            "it is for a LoRA base or a teacher; set model.lora_targets, or set this key to auto");
    const char *key = model->lora_targets.count ? "model.lora_targets"
                      : model->lora_train.count ? "model.lora_train"
                      : model->lora_dropout > 0 ? "model.lora_dropout"
                                                : NULL;
    if (key && !model->lora_rank)
        return refuse(c, key, "it is for LoRA; set model.lora_rank, or leave this key out");
    return BT_OK;
}

static bt_status relate_objective(const checker *c, const bt_spec_objective *given)
{
    const bt_objective *objective = bt_objective_find(given->name);
    if (!objective)
        return BT_OK;
    const char *role = objective->frozen_model ? objective->frozen_model : "";
    const bool has_teacher = strcmp(role, "teacher") == 0;
    if (has_teacher && !given->teacher)
        return refuse(c, "objective.teacher", "this key is missing; name the model to learn from");
    const char *unused = given->teacher && !has_teacher ? "objective.teacher"
                         : given->reference && strcmp(role, "reference") != 0
                             ? "objective.reference"
                             : NULL;
    return unused ? refuse(c, unused,
                           "%s has no such model; leave this key out, or set objective.name",
                           objective->name)
                  : BT_OK;
}

static bt_status relate_sequence(const checker *c, bt_spec_model *model, bt_spec_data *data)
{
    static const char name[] = "max_position_embeddings";
    bt_field_list fields;
    bt_field_list_of_family(model->family, &fields);
    const bt_field *field = bt_field_find(&fields, name, strlen(name));
    int64_t context = bt_model_size(model, name);
    /* A published model's context is usually far longer than anyone would train on by default. */
    bool is_published =
        model->from ||
        (context && !bt_field_setting(c->settings, bt_open_section_of("model."), field));
    if (!context) {
        context = data->sequence ? data->sequence : CONTEXT_DEFAULT;
        BT_TRY(c->err, bt_model_settle_size(model, name, context, c->err));
    }
    if (!data->sequence)
        data->sequence = is_published ? BT_MIN(context, TUNING_SEQUENCE) : context;
    if (data->sequence > context)
        return refuse(c, "data.sequence",
                      "%" PRId64 " is beyond the model's context of %" PRId64
                      "; lower it, or raise model.context",
                      data->sequence, context);
    return BT_OK;
}

static bt_status relate_rollouts(const checker *c, bt_spec *spec)
{
    const bt_objective *objective = bt_objective_find(spec->objective.name);
    spec->data.of_prompts = objective && objective->reads == BT_READS_PROMPTS;
    if (!spec->data.of_prompts)
        return spec->objective.reward.count
                   ? refuse(
                         c, "objective.reward",
                         "%s samples nothing to score; leave this key out, or set objective.name",
                         spec->objective.name)
                   : BT_OK;
    if (!spec->objective.reward.count)
        return refuse(c, "objective.reward",
                      "this key is missing; name the program that scores completions, as in "
                      "[python3, reward.py]");
    const int64_t most = bt_config_integer(spec->objective.config.fields, "max_tokens");
    if (most > spec->data.sequence)
        return refuse(c, "data.sequence",
                      "%" PRId64 " leaves no room for a prompt and the %" PRId64
                      " of objective.max_tokens; raise it, or lower that",
                      spec->data.sequence, most);
    return BT_OK;
}

static const char *a_family_of_tables(void)
{
    const bt_family *const *family = bt_families;
    while (*family && (*family)->reads != BT_READS_TABLE)
        family++;
    return *family ? (*family)->name : "";
}

/* A row counts as a sequence of one token, which leaves nothing for heads or context to split. */
static bt_status relate_data(const checker *c, bt_spec *spec)
{
    const bt_spec_model *model = &spec->model;
    const bt_spec_data *data = &spec->data;
    const bt_objective *objective = bt_objective_find(spec->objective.name);
    if (objective && (objective->reads == BT_READS_TABLE) != bt_spec_reads_table(model))
        return refuse(c, "objective.name", "%s does not suit what %s reads; leave this key out",
                      objective->name, model->arch);
    if (!bt_spec_reads_table(model))
        return data->label ? refuse(c, "data.label",
                                    "only a model.arch such as %s reads tables; choose it, or "
                                    "leave this key out",
                                    a_family_of_tables())
                           : BT_OK;
    if (!data->label)
        return refuse(c, "data.label", "this key is missing; name the column to predict");
    const char *foreign = model->lora_rank             ? "model.lora_rank"
                          : data->tokenizer            ? "data.tokenizer"
                          : spec->parallel.tensor > 1  ? "parallel.tensor"
                          : spec->parallel.context > 1 ? "parallel.context"
                                                       : NULL;
    if (foreign)
        return refuse(c, foreign, "%s cannot use this setting; leave it out", model->arch);
    if (data->set_count)
        return refuse(c, "data.validation", "tables cannot be named sets; list the files");
    if (data->mix_count)
        return refuse(c, "data.train", "tables cannot be mixed by weight; use data.class_weights");
    if (spec->train.precision == BT_SPEC_PRECISION_AUTO)
        spec->train.precision = BT_SPEC_PRECISION_FP32;
    return BT_OK;
}

static bt_status relate_budget(const checker *c, bt_spec *spec)
{
    bt_spec_train *train = &spec->train;
    if ((train->steps > 0) + (train->tokens > 0) + (train->epochs > 0) > 1)
        return refuse(c, bt_budget_key(train),
                      "only one of train.steps, train.tokens and train.epochs can give the run's "
                      "length; remove the others");
    for (size_t i = 0; i < train->phases.count; i++) {
        size_t weights = train->phases.items[i].weight_count;
        if (weights && weights != spec->data.mix_count)
            return refuse(c, "train.phases",
                          "phase %zu has %zu weights, and data.train has %zu items of {path, "
                          "weight}; give one weight for each",
                          i + 1, weights, spec->data.mix_count);
    }
    train->batch = bt_largest_batch(train);
    int64_t stored = train->steps ? 0 : train->budget_steps;
    if (!train->epochs && bt_budget_settle(spec, 0, (bt_budget_origin){0}, c->err) != BT_OK)
        return bt_error_prefix(c->err, "%s", c->source);
    if (stored)
        train->steps = train->budget_steps = stored;
    return BT_OK;
}

static bt_status relate_routing(const checker *c, const bt_spec_model *model)
{
    if (model->lora_rank &&
        json_number_value(bt_config_find(model->config.fields, "router_bias_rate")) > 0)
        return refuse(c, "model.lora_rank",
                      "LoRA freezes the routing bias; leave model.router_bias_rate out");
    return BT_OK;
}

static bt_status relate_optimizer(const checker *c, const bt_spec_optimizer *optimizer)
{
    const bt_optimizer *built_in = bt_optimizer_find(optimizer->name);
    if (optimizer->state == BT_SPEC_STATE_BF16 && built_in && !built_in->bf16_state)
        return refuse(c, "optimizer.state", "%s cannot keep its state in bf16; use fp32, or adamw",
                      optimizer->name);
    if (optimizer->min_lr > optimizer->lr)
        return refuse(c, "optimizer.min_lr", "%g is above optimizer.lr, which is %g; lower it",
                      optimizer->min_lr, optimizer->lr);
    if (optimizer->schedule == BT_SPEC_SCHEDULE_WSD && !optimizer->decay_steps.steps &&
        !optimizer->decay_steps.percent)
        return refuse(c, "optimizer.schedule", "wsd needs optimizer.decay_steps, often 10%%");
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
    BT_TRY(err, settle_fields(&c, &spec->model));
    BT_TRY(err, check_presence(&c, &spec->train));
    BT_TRY(err, relate_library(&c, spec));
    BT_TRY(err, relate_lora(&c, spec));
    BT_TRY(err, relate_objective(&c, &spec->objective));
    BT_TRY(err, relate_data(&c, spec));
    BT_TRY(err, relate_sequence(&c, &spec->model, &spec->data));
    BT_TRY(err, relate_budget(&c, spec));
    BT_TRY(err, relate_routing(&c, &spec->model));
    BT_TRY(err, relate_rollouts(&c, spec));
    BT_TRY(err, relate_optimizer(&c, &spec->optimizer));
    BT_TRY(err, relate_resources(&c, spec));
    return relate_nodes(&c, spec);
}
