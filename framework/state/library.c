#include "state/library.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/files.h"
#include "spec/fields.h"
#include "spec/registry.h"

enum { STATE_NAME_MAX = 24 };

static bt_status set_option(const bt_model_library *library, const char *assignment,
                            double *options, bt_error *err)
{
    char known[BT_ERROR_MESSAGE_MAX / 2] = "", *end;
    size_t length = strcspn(assignment, "=");
    for (int i = 0; i < BT_MODEL_OPTIONS_MAX && library->options[i].name; i++) {
        const char *name = library->options[i].name, *value = assignment + length + 1;
        snprintf(known + strlen(known), sizeof known - strlen(known), "%s%s", i ? ", " : "", name);
        if (strlen(name) != length || strncmp(name, assignment, length) != 0)
            continue;
        options[i] = strtod(value, &end);
        if (end == value || *end || !isfinite(options[i]))
            return BT_FAIL(err, BT_BAD_INPUT, "model.options: %s must be a number, not '%s'", name,
                           value);
        return BT_OK;
    }
    return BT_FAIL(err, BT_BAD_INPUT, "model.options: the library has no option %.*s; it has %s",
                   (int)length, assignment, *known ? known : "none");
}

static bt_status load(const char *path, void **object, bt_error *err)
{
    if (!(*object = dlopen(path, RTLD_NOW | RTLD_LOCAL)))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "cannot load model.library (%s): build it with cc -shared -fPIC "
                       "$(pkg-config --cflags blutrain)",
                       dlerror());
    return BT_OK;
}

static bt_status open_first_form(const bt_spec_model *spec, bt_family *family, double *options,
                                 bt_error *err)
{
    void *object;
    BT_TRY(err, load(spec->library, &object, err));
    const bt_model_library *library = dlsym(object, "bt_library");
    if (!library || library->version < 1 ||
        (library->version <= BT_LIBRARY_VERSION && !library->build))
        return BT_FAIL(
            err, BT_BAD_INPUT,
            "%s has no architecture: set model.arch to the NAME of its bt_family_NAME or "
            "to a built-in family, or define const bt_model_library bt_library = "
            "{BT_LIBRARY_VERSION, your_function}",
            spec->library);
    if (library->version > BT_LIBRARY_VERSION)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s was built for a newer BluTrain: build it against this one",
                       spec->library);
    family->build = library->build;
    for (int i = 0; i < BT_MODEL_OPTIONS_MAX; i++)
        options[i] = library->options[i].fallback;
    for (size_t i = 0; i < spec->config.options.count; i++)
        BT_TRY(err, set_option(library, spec->config.options.items[i], options, err));
    return BT_OK;
}

/* A descriptor begins with its size. Members that an older one lacks are zero. */
static bt_status copy_descriptor(const char *path, const char *kind, const char *name, void *out,
                                 size_t size, bt_error *err)
{
    void *object;
    BT_TRY(err, load(path, &object, err));
    const size_t *found = dlsym(object, bt_path_format("bt_%s_%s", kind, name).text);
    if (!found)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the %s %s is not built in, and %s does not define `const bt_%s bt_%s_%s`: "
                       "correct the name, or define it",
                       kind, name, path, kind, kind, name);
    if (*found > size)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s was built for a newer BluTrain: build it against this one", path);
    memset(out, 0, size);
    memcpy(out, found, *found);
    return BT_OK;
}

static bt_status refuse_descriptor(const char *kind, const char *name, const char *members,
                                   bt_error *err)
{
    return BT_FAIL(err, BT_BAD_INPUT, "bt_%s_%s needs .size = sizeof(bt_%s), %s", kind, name, kind,
                   members);
}

static bt_status add_options(const bt_field *const *tables, size_t count,
                             const bt_spec_component *component, const char *section, bt_error *err)
{
    bt_config *config = component->fields;
    bt_field_list fields = {.count = 0};
    if (config->has_library_fields)
        return BT_OK;
    for (size_t i = 0; i < count; i++)
        if (!bt_field_list_add(&fields, tables[i]))
            return BT_FAIL(err, BT_BAD_INPUT, "a library's %s has at most %d fields", section,
                           BT_FIELDS_MAX);
    bt_config added = {.values = json_copy(config->values)};
    bt_status status =
        added.values ? bt_fields_read_options(&fields, component->options, section, &added, err)
                     : BT_OUT_OF_MEMORY(err);
    if ((config->has_library_fields = status == BT_OK)) {
        json_decref(config->values);
        config->values = json_incref(added.values);
    }
    json_decref(added.values);
    return status;
}

bt_status bt_family_open(const bt_spec_model *spec, bt_family *out,
                         double options[BT_MODEL_OPTIONS_MAX], bt_error *err)
{
    *out = *spec->family;
    if (bt_family_is_built_in(spec->arch))
        return BT_OK;
    if (strcmp(spec->arch, BT_LIBRARY_FAMILY) == 0)
        return open_first_form(spec, out, options, err);
    BT_TRY(err, copy_descriptor(spec->library, "family", spec->arch, out, sizeof *out, err));
    if (!out->build || out->reads != BT_READS_TEXT)
        return refuse_descriptor("family", spec->arch, "and a .build that reads text", err);
    BT_TRY(err, add_options(out->fields, BT_FAMILY_TABLES, &spec->config, "model", err));
    if (out->settle)
        out->settle(spec->config.fields);
    return bt_config_status(spec->config.fields, "model", err);
}

bt_status bt_objective_open(const bt_spec *spec, bt_objective *out, bt_error *err)
{
    const char *name = spec->objective.name;
    if (bt_objective_find(name)) {
        *out = *bt_objective_find(name);
        return BT_OK;
    }
    BT_TRY(err, copy_descriptor(spec->model.library, "objective", name, out, sizeof *out, err));
    if (!out->loss || (out->reads == BT_READS_TABLE) != bt_spec_reads_table(&spec->model) ||
        out->reads > BT_READS_PAIRS || out->normalizer > BT_PER_SAMPLE)
        return refuse_descriptor("objective", name, "a .loss, and .reads that suits the model",
                                 err);
    const bt_spec_objective *given = &spec->objective;
    const char *role = given->teacher ? "teacher" : "reference";
    if (out->frozen_model
            ? strcmp(out->frozen_model, role) != 0 || (given->teacher && given->reference)
            : given->teacher || given->reference)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "bt_objective_%s has the .frozen_model %s: set objective.teacher for a "
                       "\"teacher\", and objective.reference only for a \"reference\"",
                       name, out->frozen_model ? out->frozen_model : "NULL");
    return add_options(&out->fields, 1, &spec->objective.config, "objective", err);
}

bt_data_kind bt_objective_reads(const bt_spec *spec)
{
    bt_objective objective;
    return bt_objective_open(spec, &objective, &(bt_error){0}) == BT_OK ? objective.reads
                                                                        : spec->model.family->reads;
}

static bt_status check_state_names(const bt_optimizer *optimizer, bt_error *err)
{
    for (int i = 0; i < BT_OPTIMIZER_STATES; i++) {
        const char *name = optimizer->state[i];
        bool is_good = !name || (*name && strlen(name) <= STATE_NAME_MAX &&
                                 !name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_")]);
        for (int earlier = 0; name && earlier < i; earlier++)
            is_good &= !optimizer->state[earlier] || strcmp(optimizer->state[earlier], name) != 0;
        if (!is_good)
            return refuse_descriptor("optimizer", optimizer->name,
                                     "and different .state names of up to 24 of a-z, 0-9 and _",
                                     err);
    }
    return BT_OK;
}

static bt_status open_own_optimizer(const bt_spec *spec, bt_optimizer *out, bt_error *err)
{
    const char *name = spec->optimizer.name;
    BT_TRY(err, copy_descriptor(spec->model.library, "optimizer", name, out, sizeof *out, err));
    out->name = name;
    if (!out->update)
        return refuse_descriptor("optimizer", name, "and an .update", err);
    if (spec->optimizer.state == BT_SPEC_STATE_BF16 && !out->bf16_state)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "optimizer.state: %s cannot keep its state in bf16; use fp32", name);
    return check_state_names(out, err);
}

bt_status bt_optimizer_open(const bt_spec *spec, bt_optimizer *out, bt_error *err)
{
    const bt_spec_optimizer *given = &spec->optimizer;
    bt_config *options = given->config.fields;
    bt_config_put(options, "betas", json_pack("[f, f]", given->betas[0], given->betas[1]));
    bt_config_put(options, "momentum", json_real(given->momentum));
    bt_config_put(options, "eps", json_real(given->eps));
    BT_TRY(err, bt_config_status(options, "optimizer", err));
    if (bt_optimizer_find(given->name)) {
        *out = *bt_optimizer_find(given->name);
        return BT_OK;
    }
    BT_TRY(err, open_own_optimizer(spec, out, err));
    return add_options(&out->fields, 1, &given->config, "optimizer", err);
}
