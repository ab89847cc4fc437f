#include "train/layer_norms.h"

#include <string.h>

static const char GRAD_NORM[] = "grad_norm/", WEIGHT_NORM[] = "weight_norm/";

static int layer_length(const char *name)
{
    for (const char *part = name; (part = strchr(part, '.'));) {
        size_t digits = strspn(++part, "0123456789");
        if (digits > 0 && part[digits] == '.')
            return (int)(part + digits - name);
    }
    return (int)strcspn(name, ".");
}

/* From the end, where the layer of the parameter that was traced last is. */
size_t bt_layer_norm_index(const bt_metric_names *names, const char *parameter)
{
    size_t length = (size_t)layer_length(parameter);
    for (size_t end = names->count; end > 0; end -= 2) {
        const char *layer = names->items[end - 2].text + strlen(GRAD_NORM);
        if (strncmp(layer, parameter, length) == 0 && !layer[length])
            return end - 2;
    }
    return names->count;
}

bt_status bt_layer_norm_names(const bt_spec_model *spec, bt_metric_names *names, bt_error *err)
{
    bt_model model;
    bt_graph *g;
    BT_TRY(err, bt_model_from_spec(spec, &model, err));
    BT_TRY(err, bt_graph_create(BT_PRECISION_FP32, &g, err));
    bt_model_trace(&model, g, bt_token_shape(1, 1));
    BT_EACH(io, g->ios) {
        const char *name = io->name.text;
        if (!bt_graph_io_is_parameter(io) || io->frozen || io->averaged ||
            bt_layer_norm_index(names, name) < names->count)
            continue;
        if (!BT_RESERVE(*names, names->count + 2)) {
            bt_graph_fail_allocation(g);
            break;
        }
        for (int i = 0; i < 2; i++)
            names->items[names->count++] =
                bt_name_format(g, "%s%.*s", i ? WEIGHT_NORM : GRAD_NORM, layer_length(name), name);
    }
    bt_status status = bt_graph_status(g, err);
    bt_graph_destroy(g);
    return status;
}
