#include "train/library.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

bt_status bt_model_library_open(const bt_spec_model *spec, bt_model *model, bt_error *err)
{
    void *object = dlopen(spec->library, RTLD_NOW | RTLD_LOCAL);
    if (!object)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "cannot load model.library (%s): build it with cc -shared -fPIC "
                       "$(pkg-config --cflags blutrain)",
                       dlerror());
    const bt_model_library *library = dlsym(object, "bt_library");
    if (!library || library->version < 1 ||
        (library->version <= BT_LIBRARY_VERSION && !library->build))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s has no architecture: define const bt_model_library bt_library = "
                       "{BT_LIBRARY_VERSION, your_function}",
                       spec->library);
    if (library->version > BT_LIBRARY_VERSION)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s was built for a newer BluTrain: build it against this one",
                       spec->library);
    model->build = library->build;
    for (int i = 0; i < BT_MODEL_OPTIONS_MAX; i++)
        model->config.options[i] = library->options[i].fallback;
    for (size_t i = 0; i < spec->options.count; i++)
        BT_TRY(err, set_option(library, spec->options.items[i], model->config.options, err));
    return BT_OK;
}
