#include "state/adapters.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "spec/lora.h"
#include "state/weight_rules.h"

enum { RULES_MAX = 2 * BT_LORA_MODULES_MAX, MATCH_STEPS_MAX = 100000 };

/* A rule of one parameter, with its module's name. */
typedef struct {
    const bt_weight_rule *rule;
    bt_name path;
} named_rule;

typedef struct {
    named_rule items[RULES_MAX];
    int count;
} named_rules;

/* A list of the spec, and which of its names have matched. */
typedef struct {
    const char *key;
    bt_spec_texts names;
    bool *matched; /* or NULL */
    bt_path known; /* the modules' own names, for a message */
} selection;

typedef struct {
    const bt_spec_model *spec;
    const bt_family *family;
    const char *prefix; /* of the model's parameters' names */
    selection targets, trained;
} selector;

static const char *leaf_of(const char *path)
{
    const char *dot = strrchr(path, '.');
    return dot ? dot + 1 : path;
}

/* The tensor's name without ".weight", and without the expert's index. */
static bt_name module_path(const char *pattern, long layer)
{
    bt_name path = {""};
    bt_weight_rule_spell(pattern, layer, 0, "weight", path.text, sizeof path.text);
    char *index = strchr(pattern, '@') ? strstr(path.text, "experts.0.") : NULL;
    if (index)
        memmove(index + strlen("experts"), index + strlen("experts.0"),
                strlen(index + strlen("experts.0")) + 1);
    if (strcmp(leaf_of(path.text), "weight") == 0 && strchr(path.text, '.'))
        *strrchr(path.text, '.') = '\0';
    return path;
}

static named_rules rules_of(const bt_family *family, const char *name, bool of_experts)
{
    named_rules found = {.count = 0};
    for (int table = 0; table < BT_FAMILY_TABLES && !found.count; table++) {
        for (const bt_weight_rule *rule = family->weights[table]; rule && rule->parameter; rule++) {
            long layer = 0;
            if (bt_weight_rule_match(rule, name, &layer) && rule->of_experts == of_experts &&
                found.count < RULES_MAX)
                found.items[found.count++] = (named_rule){rule, module_path(rule->tensor, layer)};
        }
    }
    if (found.count)
        return found;
    snprintf(found.items[found.count++].path.text, BT_NAME_MAX, "%.*s",
             (int)(strchr(name, '.') ? leaf_of(name) - name - 1 : BT_NAME_MAX - 1), name);
    return found;
}

static bool matches_pattern(const char *pattern, const char *path)
{
    int code;
    PCRE2_SIZE offset;
    pcre2_code *compiled = pcre2_compile((PCRE2_SPTR)pattern, PCRE2_ZERO_TERMINATED,
                                         PCRE2_ANCHORED | PCRE2_ENDANCHORED, &code, &offset, NULL);
    pcre2_match_data *data = pcre2_match_data_create(1, NULL);
    pcre2_match_context *context = pcre2_match_context_create(NULL);
    bool matches = compiled && data && context &&
                   pcre2_set_match_limit(context, MATCH_STEPS_MAX) == 0 &&
                   pcre2_match(compiled, (PCRE2_SPTR)path, strlen(path), 0, 0, data, context) >= 0;
    pcre2_match_context_free(context);
    pcre2_match_data_free(data);
    pcre2_code_free(compiled);
    return matches;
}

/* PEFT's two forms: the end of the module's name, or a regular expression for all of it. */
static bool names_module(const char *name, const char *path)
{
    if (bt_lora_target_is_pattern(name))
        return matches_pattern(name, path);
    size_t length = strlen(name), whole = strlen(path);
    return length <= whole && strcmp(path + whole - length, name) == 0 &&
           (length == whole || path[whole - length - 1] == '.');
}

/* Only by the names that have `word` in them. */
static bool selects_by(selection *s, const char *word, const char *path)
{
    bool any = false;
    for (size_t i = 0; i < s->names.count; i++) {
        bool matches = strstr(s->names.items[i], word) && names_module(s->names.items[i], path);
        if (matches && s->matched)
            s->matched[i] = true;
        any |= matches;
    }
    return any;
}

static bool selects(selection *s, const char *path)
{
    return selects_by(s, "", path);
}

static void note_module(selection *s, const char *path)
{
    const bt_path listed = bt_path_format(" %s,", leaf_of(path));
    if (s->matched && !strstr(s->known.text, listed.text))
        s->known = bt_path_format("%.600s%s", s->known.text, listed.text);
}

static bool is_listed_by_expert(const bt_weight_rule *rule)
{
    return rule && strchr(rule->tensor, '@');
}

/* PEFT's all-linear takes routers and experts where the model's files have a linear layer for each
 * expert. */
static bool is_all_linear(const selector *s, const bt_graph_io *weight)
{
    if (!bt_lora_targets_all_linear(s->spec))
        return false;
    if (weight->extent.whole.dims[0].role != BT_ROLE_EXPERT &&
        !strstr(weight->name.text, ".ffn.router."))
        return true;
    for (int table = 0; table < BT_FAMILY_TABLES; table++)
        for (const bt_weight_rule *rule = s->family->weights[table]; rule && rule->parameter;
             rule++)
            if (is_listed_by_expert(rule))
                return true;
    return false;
}

static bt_adapter adapter_of(const named_rule *named, int64_t rank)
{
    bt_adapter adapter = {{.rank = rank}, named->rule, named->path};
    snprintf(adapter.module.name, sizeof adapter.module.name, "%.47s", leaf_of(named->path.text));
    return adapter;
}

/* transformers holds all experts' gate and up projections in one parameter. Where the two are named
 * as modules, PEFT gives it one adapter of twice the rank. */
static bt_status select_experts(selector *s, const bt_graph_io *weight, const named_rules *rules,
                                bt_adapters *out, bt_error *err)
{
    const named_rule *fused = NULL, *left_out = NULL;
    bool all = is_all_linear(s, weight), by_parameter = false;
    int64_t modules = 0;
    for (const named_rule *named = rules->items; named < rules->items + rules->count; named++) {
        /* A saved adapter names its experts as such, since "up_proj" need not have meant them. */
        bool chosen =
            selects_by(&s->targets, s->spec->adapter ? "experts" : "", named->path.text) || all;
        note_module(&s->targets, named->path.text);
        if (!is_listed_by_expert(named->rule)) {
            fused = named;
            by_parameter = chosen;
        } else if (chosen) {
            modules++;
        } else {
            left_out = named;
        }
    }
    if (modules && left_out)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the experts' gate and up projections share an adapter, as in PEFT; add %s",
                       leaf_of(left_out->path.text));
    if (modules || by_parameter)
        out->items[out->count++] =
            adapter_of(fused ? fused : rules->items, s->spec->lora_rank * BT_MAX(modules, 1));
    return BT_OK;
}

/* False if the rule's ranges leave gaps between them. */
static bool cover_ranges(const bt_spec_model *spec, const bt_weight_rule *rule, int64_t members,
                         bt_lora_module *module)
{
    const int64_t unit = rule && rule->range_unit ? bt_model_size(spec, rule->range_unit) : 1;
    int64_t first = members, end = 0, count = 0;
    for (size_t i = 0; rule && i < BT_COUNT(rule->ranges); i++) {
        const bt_range range = bt_weight_rule_range(rule, i, unit, members);
        if (range.first == range.end)
            break;
        first = BT_MIN(first, range.first);
        end = BT_MAX(end, range.end);
        count += range.end - range.first;
    }
    if (count > 0 && count < members) {
        module->first = first;
        module->count = count;
    }
    return count == 0 || count == end - first;
}

static bt_status select_dense(selector *s, const bt_graph_io *weight, const named_rules *rules,
                              bt_adapters *out, bt_error *err)
{
    /* A lone alternative name is the one that transformers has in memory, where PEFT finds it. */
    const bool is_renamed = rules->count == 2 && rules->items[1].rule->alternative;
    for (const named_rule *named = rules->items; named < rules->items + rules->count; named++) {
        if (named->rule && named->rule->alternative)
            continue;
        note_module(&s->targets, named->path.text);
        bool chosen = selects(&s->targets, named->path.text);
        chosen |= is_renamed && selects(&s->targets, named[1].path.text);
        if (!chosen && !is_all_linear(s, weight))
            continue;
        bt_adapter adapter = adapter_of(named + is_renamed, s->spec->lora_rank);
        if (out->count == BT_LORA_MODULES_MAX ||
            !cover_ranges(s->spec, named->rule, weight->extent.whole.dims[1].size, &adapter.module))
            return BT_FAIL(err, BT_BAD_INPUT, "%s cannot have an adapter; leave it out",
                           named->path.text);
        out->items[out->count++] = adapter;
    }
    return BT_OK;
}

static bt_status select_adapters(selector *s, const bt_graph_io *weight, bool is_linear,
                                 bt_adapters *out, bt_error *err)
{
    const bool of_experts = weight->extent.whole.dims[0].role == BT_ROLE_EXPERT;
    const bt_spec_model *spec = s->spec;
    out->count = 0;
    if (!spec->lora_targets.count && is_linear)
        out->items[out->count++] = (bt_adapter){.module.rank = spec->lora_rank};
    if (!spec->lora_targets.count || !weight->contracted || is_linear == of_experts)
        return BT_OK;
    const named_rules rules =
        rules_of(s->family, weight->name.text + strlen(s->prefix), of_experts);
    return (of_experts ? select_experts : select_dense)(s, weight, &rules, out, err);
}

static int modules_of(void *context, bt_graph *g, const bt_graph_io *weight, bool is_linear,
                      bt_lora_module *modules)
{
    bt_adapters adapters;
    bt_error err;
    if (select_adapters(context, weight, is_linear, &adapters, &err) != BT_OK)
        return (int)bt_graph_fail(g, "model.lora_targets: %s", err.message);
    for (int i = 0; i < adapters.count; i++)
        modules[i] = adapters.items[i].module;
    return adapters.count;
}

/* The module itself or one that holds it, as with PEFT's modules_to_save. */
static bool selects_within(selection *s, bt_name path)
{
    bool any = false;
    for (char *end = path.text + strlen(path.text); end; end = strrchr(path.text, '.')) {
        *end = '\0';
        any |= selects(s, path.text);
    }
    return any;
}

/* The embedding and the head go by embed_tokens and lm_head in every family. */
static bool is_trained(selector *s, bt_graph *g, const bt_graph_io *io)
{
    const char *name = io->name.text + strlen(s->prefix);
    const bool is_embedding = strcmp(name, "tokens.weight") == 0;
    bool aliased = is_embedding && selects(&s->trained, "model.embed_tokens");
    if (strcmp(name, "head.weight") == 0 ||
        (is_embedding &&
         json_is_true(bt_config_find(s->spec->config.fields, "tie_word_embeddings"))))
        aliased |= selects(&s->trained, "lm_head");
    const named_rules rules =
        rules_of(s->family, name, io->extent.whole.dims[0].role == BT_ROLE_EXPERT);
    const named_rule *left_out = NULL;
    bool chosen = aliased;
    for (const named_rule *named = rules.items; named < rules.items + rules.count; named++) {
        note_module(&s->trained, named->path.text);
        if (selects_within(&s->trained, named->path))
            chosen = true;
        else if (named->rule && !named->rule->alternative && rules.count > 1 &&
                 named->rule->ranges[0].first + named->rule->ranges[0].end != 0)
            left_out = named;
    }
    if (chosen && left_out)
        bt_graph_fail(g, "model.lora_train: %s is packed with a module that is named; add it too",
                      leaf_of(left_out->path.text));
    return chosen && !io->averaged;
}

/* A PEFT adapter's lists often name modules of other families too, and its tensors are checked. */
static void check_matched(bt_graph *g, const selector *s, const selection *list, const char *remedy)
{
    if (s->spec->adapter)
        return;
    for (size_t i = 0; i < list->names.count; i++)
        if (!list->matched[i] && strcmp(list->names.items[i], BT_ALL_LINEAR) != 0)
            bt_graph_fail(g, "%s: '%.100s' names no module; there are%s%s", list->key,
                          list->names.items[i], list->known.text, remedy);
}

static void select_and_adapt(bt_graph *g, selector *s, size_t first_node, size_t first_io)
{
    const bt_spec_model *spec = s->spec;
    const size_t end_of_base = g->ios.count;
    const bt_lora lora = {spec->lora_alpha / (double)spec->lora_rank, spec->lora_dropout,
                          modules_of, s};
    bt_lora_adapt(g, first_node, first_io, &lora);
    for (size_t i = first_io; i < end_of_base && !bt_graph_failed(g); i++) {
        bt_graph_io *io = &g->ios.items[i];
        if (io->frozen && spec->lora_train.count)
            io->frozen = !is_trained(s, g, io);
        io->in_base = io->frozen && spec->lora_targets.count;
    }
    check_matched(g, s, &s->targets,
                  " or " BT_ALL_LINEAR ". The embedding and the head go in model.lora_train");
    check_matched(g, s, &s->trained, " and the modules that hold them");
    if (spec->lora_targets.count && g->ios.count == end_of_base)
        bt_graph_fail(g, "model.lora_targets names no module of this model; there are%s or %s",
                      s->targets.known.text, BT_ALL_LINEAR);
}

void bt_adapters_add(bt_graph *g, const bt_spec_model *spec, const bt_family *family,
                     size_t first_node, size_t first_io)
{
    const bt_name prefix = bt_scoped_name(g, "");
    bool *matched = calloc(spec->lora_targets.count + spec->lora_train.count + 1, sizeof *matched);
    if (!matched) {
        bt_graph_fail_allocation(g);
        return;
    }
    selector s = {spec, family, prefix.text,
                  .targets = {"model.lora_targets", spec->lora_targets, .matched = matched},
                  .trained = {"model.lora_train", spec->lora_train,
                              .matched = matched + spec->lora_targets.count}};
    select_and_adapt(g, &s, first_node, first_io);
    free(matched);
}

const bt_graph_io *bt_adapter_parameter(const bt_graph *g, const bt_graph_io *weight,
                                        const bt_adapter *adapter, const char *leaf)
{
    return bt_graph_io_find(g, bt_lora_parameter_name(weight, &adapter->module, leaf).text,
                            BT_IO_WEIGHT);
}

bt_adapters bt_adapters_of(const bt_spec_model *spec, const bt_graph *g, const bt_graph_io *weight)
{
    selector s = {spec, spec->family, "", .targets.names = spec->lora_targets};
    bt_adapters adapters = {.count = 0};
    const bool is_linear = weight->extent.whole.dims[0].role != BT_ROLE_EXPERT;
    if (!spec->lora_rank || weight->kind != BT_IO_WEIGHT || weight->adapter ||
        !weight->contracted ||
        select_adapters(&s, weight, is_linear, &adapters, &(bt_error){0}) != BT_OK ||
        (adapters.count && !bt_adapter_parameter(g, weight, adapters.items, "lora_a")))
        adapters.count = 0;
    return adapters;
}

int64_t bt_adapter_row(const bt_adapter *adapter, const bt_graph_io *weight, int64_t row)
{
    const bt_lora_module *module = &adapter->module;
    const bt_shape *shape = &weight->extent.whole;
    if (!module->count)
        return row;
    int64_t member_rows = 1;
    for (int dim = 2; dim < shape->rank - weight->contracted; dim++)
        member_rows *= shape->dims[dim].size;
    const int64_t group_rows = shape->dims[1].size * member_rows, own = module->count * member_rows;
    const int64_t within = row % group_rows - module->first * member_rows;
    return within >= 0 && within < own ? row / group_rows * own + within : -1;
}
