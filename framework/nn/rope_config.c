#include "nn/rope_config.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* One mapping of RoPE parameters within a config. */
typedef struct {
    const bt_config *config;
    const char *path;
} parameters;

static bool has(parameters p, const char *key)
{
    return bt_config_has(p.config, "%s.%s", p.path, key);
}

static double number_or(parameters p, const char *key, double fallback)
{
    return has(p, key) ? bt_config_real(p.config, "%s.%s", p.path, key) : fallback;
}

static double positive(parameters p, const char *key, double fallback)
{
    double number = number_or(p, key, fallback);
    if (!(number > 0))
        bt_config_refuse(p.config, p.path, "it needs a %s above 0; add it", key);
    return number > 0 ? number : 1;
}

const char *bt_rope_type(const bt_config *c, const char *path)
{
    const parameters p = {c, path};
    const char *key = has(p, "rope_type") ? "rope_type" : "type";
    return has(p, key) ? bt_config_word(c, "%s.%s", path, key) : "default";
}

static double original_context(parameters p)
{
    return positive(p, "original_max_position_embeddings",
                    bt_config_real(p.config, "max_position_embeddings"));
}

static bool truncates(parameters p)
{
    return !has(p, "truncate") || bt_config_flag(p.config, "%s.truncate", p.path);
}

double bt_yarn_magnitude(double factor, double mscale)
{
    return factor <= 1 ? 1 : 0.1 * mscale * log(factor) + 1;
}

/* YaRN (arXiv:2309.00071) leaves the frequencies that make over beta_fast turns in the original
 * context, divides those under beta_slow by the factor, and blends between them by index. */
static void apply_yarn(parameters p, double base, bt_rope_table *table)
{
    double context = original_context(p);
    double factor =
        positive(p, "factor", bt_config_real(p.config, "max_position_embeddings") / context);
    double turns[] = {positive(p, "beta_fast", 32), positive(p, "beta_slow", 1)}, index[2];
    for (int i = 0; i < 2; i++)
        index[i] = table->width * log(context / (turns[i] * 2 * M_PI)) / (2 * log(base));
    double low = fmax(truncates(p) ? floor(index[0]) : index[0], 0);
    double high = fmin(truncates(p) ? ceil(index[1]) : index[1], table->width - 1);
    for (int i = 0; i < table->width / 2; i++) {
        double scaled = fmin(fmax((i - low) / (high == low ? 0.001 : high - low), 0), 1);
        table->frequencies[i] *= (float)(1 - scaled + scaled / factor);
    }
    double mscale = number_or(p, "mscale", 0), all_dims = number_or(p, "mscale_all_dim", 0);
    double usual = mscale != 0 && all_dims != 0
                       ? bt_yarn_magnitude(factor, mscale) / bt_yarn_magnitude(factor, all_dims)
                       : bt_yarn_magnitude(factor, 1);
    table->magnitude = (float)positive(p, "attention_factor", usual);
}

static int rotary_width(parameters p, int head_dim)
{
    bool may_be_partial = bt_config_has(p.config, "partial_rotary_factor");
    double share =
        number_or(p, "partial_rotary_factor",
                  may_be_partial ? bt_config_real(p.config, "partial_rotary_factor") : 1);
    int width = share > 0 && share <= 1 ? (int)(head_dim * share) : 0;
    if (share != 1 && !may_be_partial)
        bt_config_refuse(p.config, p.path, "this family has no partial_rotary_factor; remove it");
    else if (width < 2 || width % 2)
        bt_config_refuse(p.config, share == 1 ? "head_dim" : "partial_rotary_factor",
                         "rotary positions need an even size, not %d", width);
    return width;
}

static bt_rope_table table_of(parameters p, double theta, int head_dim)
{
    const char *type = bt_rope_type(p.config, p.path);
    bool llama3 = strcmp(type, "llama3") == 0, yarn = strcmp(type, "yarn") == 0;
    bt_rope_settings settings = {.base = positive(p, "rope_theta", theta)};
    if (llama3 || strcmp(type, "linear") == 0)
        settings.factor = positive(p, "factor", 0);
    else if (!yarn && strcmp(type, "default") != 0)
        bt_config_refuse(
            p.config, p.path,
            "the rope_type %.40s is not implemented; use default, linear, llama3 or yarn", type);
    if (llama3) {
        settings.slow = original_context(p) / positive(p, "low_freq_factor", 0);
        settings.fast = original_context(p) / positive(p, "high_freq_factor", 0);
    }
    bt_rope_table table = bt_rope_table_of(settings, rotary_width(p, head_dim));
    if (yarn && table.width <= 2 * BT_ROPE_PAIRS_MAX)
        apply_yarn(p, settings.base, &table);
    return table;
}

static bt_rope_table divided(parameters p, const char *key, bt_rope_table table)
{
    const size_t pairs = (size_t)table.width / 2;
    if (bt_config_length(p.config, "%s.%s", p.path, key) != pairs)
        bt_config_refuse(p.config, p.path, "it needs a %s of %zu numbers, one for each frequency",
                         key, pairs);
    for (size_t i = 0; i < pairs && i < BT_ROPE_PAIRS_MAX; i++) {
        char item[64];
        snprintf(item, sizeof item, "%s.%zu", key, i);
        table.frequencies[i] /= (float)positive(p, item, 0);
    }
    return table;
}

/* LongRoPE (arXiv:2402.13753) has a factor for each frequency. */
bt_longrope bt_longrope_of_config(const bt_config *c, int head_dim)
{
    const parameters p = {c, "rope_parameters"};
    const double context = bt_config_real(c, "original_max_position_embeddings");
    const double factor =
        positive(p, "factor", bt_config_real(c, "max_position_embeddings") / context);
    const bt_rope_settings plain = {.base =
                                        positive(p, "rope_theta", bt_config_real(c, "rope_theta"))};
    bt_rope_table table = bt_rope_table_of(plain, rotary_width(p, head_dim));
    table.magnitude = (float)positive(p, "attention_factor",
                                      factor <= 1 ? 1 : sqrt(1 + log(factor) / log(context)));
    return (bt_longrope){divided(p, "short_factor", table), divided(p, "long_factor", table),
                         (int64_t)context};
}

bool bt_rope_is_by_layer_type(const bt_config *c)
{
    return bt_config_has(c, "rope_parameters.full_attention") ||
           bt_config_has(c, "rope_parameters.sliding_attention");
}

bt_rope_table bt_rope_of_config(const bt_config *c, int head_dim)
{
    if (bt_rope_is_by_layer_type(c))
        bt_config_refuse(c, "rope_parameters", "this family has one RoPE for all layers; give one");
    return table_of((parameters){c, "rope_parameters"}, bt_config_real(c, "rope_theta"), head_dim);
}

bt_rope_table bt_rope_of_layer_type(const bt_config *c, int head_dim, bool sliding,
                                    double sliding_theta)
{
    const char *path = sliding                       ? "rope_parameters.sliding_attention"
                       : bt_rope_is_by_layer_type(c) ? "rope_parameters.full_attention"
                                                     : "rope_parameters";
    const parameters p = {c, path};
    if (!truncates(p))
        bt_config_refuse(c, path, "transformers ignores truncate in this family; remove it");
    return table_of(p, sliding ? sliding_theta : bt_config_real(c, "rope_theta"), head_dim);
}

static const char *const hoisted[] = {"rope_theta", "partial_rotary_factor"};

typedef struct {
    char text[64];
} member_path;

static member_path member(const char *key)
{
    member_path path;
    snprintf(path.text, sizeof path.text, "rope_parameters.%s", key);
    return path;
}

void bt_rope_read_config(bt_config *fields)
{
    for (size_t i = 0; i < sizeof hoisted / sizeof *hoisted; i++) {
        if (!bt_config_has(fields, "%s", member(hoisted[i]).text))
            continue;
        bt_config_copy(fields, hoisted[i], fields, member(hoisted[i]).text);
        bt_config_set(fields, member(hoisted[i]).text, "null");
    }
    if (!bt_rope_is_by_layer_type(fields) &&
        !strcmp(bt_rope_type(fields, "rope_parameters"), "default"))
        bt_config_set(fields, "rope_parameters", "null");
}

void bt_rope_write_config(const bt_config *fields, bt_config *file)
{
    const char *type = bt_rope_type(fields, "rope_parameters");
    bt_config_copy(file, "rope_parameters", fields, "rope_parameters");
    bt_config_set(file, "rope_scaling", "null");
    if (bt_rope_is_by_layer_type(fields))
        return;
    bt_config_set(file, "rope_parameters.rope_type", "\"%s\"", type);
    for (size_t i = 0; i < sizeof hoisted / sizeof *hoisted; i++)
        if (!bt_config_has(fields, "%s", member(hoisted[i]).text))
            bt_config_copy(file, member(hoisted[i]).text, fields, hoisted[i]);
    bt_config_copy(file, "rope_theta", file, "rope_parameters.rope_theta");
    if (strcmp(type, "default") != 0)
        bt_config_copy(file, "rope_scaling", file, "rope_parameters");
}
