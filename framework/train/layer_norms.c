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

/* Searches from the end, where the layer of the most recently traced parameter is. */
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

bt_status bt_layer_norm_names(bt_graph *model, bt_metric_names *names, bt_error *err)
{
    BT_EACH(io, model->ios) {
        const char *name = io->name.text;
        if (!bt_graph_io_is_parameter(io) || io->frozen || io->averaged ||
            bt_layer_norm_index(names, name) < names->count)
            continue;
        if (!BT_RESERVE(*names, names->count + 2)) {
            bt_graph_fail_allocation(model);
            break;
        }
        for (int i = 0; i < 2; i++)
            names->items[names->count++] = bt_name_format(
                model, "%s%.*s", i ? WEIGHT_NORM : GRAD_NORM, layer_length(name), name);
    }
    return bt_graph_status(model, err);
}
