#include "spec/lora.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "base/json.h"
#include "spec/types.h"

/* The keys that are read, and those that leave a trained adapter as it is. Any other must be unset,
 * so that a later PEFT's new variant is refused too. */
static const char known_keys[] =
    "@(peft_type|peft_version|task_type|auto_mapping|base_model_name_or_path|revision|"
    "inference_mode|r|lora_alpha|lora_dropout|use_rslora|target_modules|target_parameters|"
    "modules_to_save|ensure_weight_tying|rank_pattern|alpha_pattern|fan_in_fan_out|bias|"
    "init_lora_weights|megatron_core|qalora_group_size|eva_config|runtime_config)";

bool bt_lora_targets_all_linear(const bt_spec_model *model)
{
    for (size_t i = 0; i < model->lora_targets.count; i++)
        if (strcmp(model->lora_targets.items[i], BT_ALL_LINEAR) == 0)
            return true;
    return false;
}

bool bt_lora_target_is_pattern(const char *target)
{
    return target[strspn(target, BT_SPEC_NAME_CHARACTERS ".-")] != '\0';
}

static bool is_unset(const json_t *value)
{
    return json_is_null(value) || json_is_false(value) ||
           (json_is_array(value) && !json_array_size(value)) ||
           (json_is_object(value) && !json_object_size(value));
}

static bt_status refuse_key(const char *key, bt_error *err)
{
    return BT_FAIL(err, BT_BAD_INPUT,
                   "its %.80s is not implemented; merge the adapter with PEFT's merge_and_unload, "
                   "and name the result in model.from",
                   key);
}

static bool is_word(const json_t *value, const char *pattern)
{
    return json_is_string(value) && fnmatch(pattern, json_string_value(value), FNM_EXTMATCH) == 0;
}

/* The only pattern is PEFT's own, which doubles both for the experts' fused gate and up. */
static bool doubles_gate_up(const json_t *config, const char *pattern_key, const char *key)
{
    const json_t *pattern = json_object_get(config, pattern_key);
    return json_object_size(pattern) == 1 &&
           json_number_value(json_object_get(pattern, ".*\\.gate_up_proj")) ==
               2 * json_number_value(json_object_get(config, key));
}

static bt_status check_config(json_t *config, bool *doubled, bt_error *err)
{
    const char *key;
    json_t *value;
    json_object_foreach(config, key, value)
        if (!is_unset(value) && fnmatch(known_keys, key, FNM_EXTMATCH) != 0)
            return refuse_key(key, err);
    if (!is_word(json_object_get(config, "peft_type"), "LORA"))
        return refuse_key("peft_type", err);
    if ((value = json_object_get(config, "bias")) && !is_word(value, "none"))
        return refuse_key("bias", err);
    /* The others, such as PiSSA, change the base model's weights. */
    value = json_object_get(config, "init_lora_weights");
    if (json_is_string(value) && !is_word(value, "@(gaussian|eva|orthogonal)"))
        return refuse_key("init_lora_weights", err);
    *doubled = doubles_gate_up(config, "rank_pattern", "r") &&
               doubles_gate_up(config, "alpha_pattern", "lora_alpha") &&
               !json_is_true(json_object_get(config, "use_rslora"));
    for (const char **name = (const char *[]){"rank_pattern", "alpha_pattern", NULL}; *name; name++)
        if (!*doubled && json_object_size(json_object_get(config, *name)))
            return refuse_key(*name, err);
    return BT_OK;
}

/* PEFT names the experts and routers as parameters. */
static int add_parameter_target(json_t *targets, const char *name, bool doubled)
{
    const char *dot = strrchr(name, '.'), *leaf = dot ? dot + 1 : name;
    if (dot && strcmp(leaf, "weight") == 0)
        return json_array_append_new(targets, json_stringn(name, (size_t)(dot - name)));
    if (doubled && strcmp(leaf, "gate_up_proj") == 0)
        return json_array_append_new(targets,
                                     json_string(".*\\.experts\\.(gate_proj|up_proj|w1|w3)"));
    return json_array_append_new(targets, json_sprintf("%s%s", dot ? "" : "experts.", name));
}

static json_t *targets_of(const json_t *config, bool doubled)
{
    json_t *modules = json_object_get(config, "target_modules"), *name;
    json_t *targets = json_is_array(modules)    ? json_copy(modules)
                      : json_is_string(modules) ? json_pack("[O]", modules)
                                                : json_array();
    int failures = 0;
    size_t index;
    json_array_foreach(json_object_get(config, "target_parameters"), index, name)
        failures += json_is_string(name) &&
                    add_parameter_target(targets, json_string_value(name), doubled) != 0;
    if (failures)
        json_decref(targets);
    return failures ? NULL : targets;
}

/* Without ensure_weight_tying, PEFT trains a copy of a tied embedding or head by itself. */
static bool unties(const json_t *config)
{
    json_t *name;
    size_t index;
    bool saves_either = false;
    json_array_foreach(json_object_get(config, "modules_to_save"), index, name)
        saves_either |= is_word(name, "?(*.)@(lm_head|embed_tokens|wte|embed_in|embed_out)");
    return saves_either && !json_is_true(json_object_get(config, "ensure_weight_tying"));
}

static json_t *model_section(const json_t *config, bool doubled)
{
    json_t *rank = json_object_get(config, "r"), *alpha = json_object_get(config, "lora_alpha");
    json_t *base = json_object_get(config, "base_model_name_or_path");
    const bool stabilised = json_is_true(json_object_get(config, "use_rslora"));
    return json_pack("{s{sO? sf sO* so sO* sO* sO*}}", "model", "lora_rank", rank, "lora_alpha",
                     json_number_value(alpha) * (stabilised ? sqrt(json_number_value(rank)) : 1),
                     "lora_dropout", json_object_get(config, "lora_dropout"), "lora_targets",
                     targets_of(config, doubled), "lora_train",
                     json_object_get(config, "modules_to_save"), "from",
                     json_string_length(base) ? base : NULL, "tie_word_embeddings",
                     unties(config) ? json_false() : NULL);
}

static bt_status inherit(bt_settings *settings, json_t *config, const char *source, bt_error *err)
{
    bool doubled = false;
    if (check_config(config, &doubled, err) != BT_OK)
        return bt_error_prefix(err, "%s", source);
    if (json_number_value(json_object_get(config, "r")) < 1 ||
        !json_is_number(json_object_get(config, "lora_alpha")))
        return BT_FAIL(err, BT_BAD_INPUT, "%s needs a rank r and a lora_alpha: save it again",
                       source);
    json_t *section = model_section(config, doubled);
    char *text = json_dumps(section, JSON_COMPACT);
    json_decref(section);
    bt_settings lower = {0};
    bt_status status = text ? bt_settings_read_text(&lower, source, text, strlen(text), err)
                            : BT_OUT_OF_MEMORY(err);
    if (status == BT_OK)
        status = bt_settings_fill(settings, &lower, "model.", err);
    bt_settings_clear(&lower);
    free(text);
    return status;
}

bt_status bt_lora_inherit_adapter(bt_settings *settings, const char *folder, bt_error *err)
{
    const bt_path path = bt_path_format("%s/" BT_PEFT_CONFIG_FILE, folder);
    if (!bt_file_exists(path.text))
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "%s has no " BT_PEFT_CONFIG_FILE ": name a folder that PEFT or `bt export "
            "--adapter` wrote. To go on from a run's adapters, name the run in model.from",
            folder);
    json_t *config;
    BT_TRY(err, bt_json_read(path.text, &config, err));
    bt_status status = inherit(settings, config, path.text, err);
    json_decref(config);
    return status;
}
