#include "io/huggingface/peft_tensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PEFT_PREFIX "base_model.model."

static bool is_of_experts(const bt_graph_io *weight)
{
    return weight->extent.whole.dims[0].role == BT_ROLE_EXPERT;
}

static bt_name without_leaf(const char *name)
{
    bt_name path;
    snprintf(path.text, sizeof path.text, "%.*s", (int)(strrchr(name, '.') - name), name);
    return path;
}

/* Leaves in `mapped` the tensors as transformers has them in memory, which for some is not as its
 * files do. */
static bt_status map_in_memory(bt_peft_layout *l, const char *name, const bt_shape *shape,
                               bt_error *err)
{
    BT_TRY(err, bt_hf_tensors_of(l->model.spec, true, name, shape, &l->mapped, err));
    return l->mapped.count ? BT_OK
                           : bt_hf_tensors_of(l->model.spec, false, name, shape, &l->mapped, err);
}

/* PEFT wraps the experts' module once for each adapted parameter, the gate and up projection
 * innermost. */
static bool is_wrapped_again(const bt_peft_layout *l, const bt_graph_io *weight)
{
    const bt_name scope = without_leaf(without_leaf(weight->name.text).text);
    for (const bt_graph_io *later = weight + 1; later < l->graph->ios.items + l->graph->ios.count;
         later++)
        if (is_of_experts(later) && later->name.text[strlen(scope.text)] == '.' &&
            strncmp(later->name.text, scope.text, strlen(scope.text)) == 0 &&
            bt_adapters_of(l->model.spec, l->graph, later).count)
            return true;
    return false;
}

static bt_status add_pair(bt_peft_layout *l, const bt_graph_io *weight, const bt_adapter *adapter,
                          const bt_hf_tensor *module, bt_error *err)
{
    bt_peft_tensor t = {.weight = weight, .adapter = *adapter, .module = *module};
    const bool experts = is_of_experts(weight);
    const bt_name holder = without_leaf(module->name);
    snprintf(t.adapter.path.text, BT_NAME_MAX, "%.127s", experts ? module->name : holder.text);
    const bt_dim rank = {adapter->module.rank * (experts ? weight->extent.whole.dims[0].size : 1),
                         BT_ROLE_NONE};
    for (t.kind = BT_PEFT_A; t.kind <= BT_PEFT_B; t.kind++) {
        const bool is_a = t.kind == BT_PEFT_A;
        snprintf(t.name, sizeof t.name, PEFT_PREFIX "%s%s.lora_%c.weight", holder.text,
                 experts && is_wrapped_again(l, weight) ? ".base_layer" : "", is_a ? 'A' : 'B');
        t.parameter = bt_adapter_parameter(l->graph, weight, adapter, is_a ? "lora_a" : "lora_b");
        t.shape = is_a ? BT_DIMS(rank, {module->columns, BT_ROLE_NONE})
                       : BT_DIMS({module->rows, BT_ROLE_NONE}, rank);
        if (!BT_PUSH(l->tensors, t))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

/* In the first release's form, the modules of a packed weight share one adapter. */
static bt_status add_adapters(bt_peft_layout *l, const bt_graph_io *weight, bt_error *err)
{
    const bt_adapters adapters = bt_adapters_of(l->model.spec, l->graph, weight);
    if (!adapters.count)
        return BT_OK;
    BT_TRY(err, map_in_memory(l, weight->name.text, &weight->extent.whole, err));
    if (is_of_experts(weight))
        return add_pair(l, weight, adapters.items, l->mapped.items, err);
    BT_EACH(module, l->mapped)
        for (const bt_adapter *each = adapters.items; each < adapters.items + adapters.count;
             each++)
            if (bt_adapter_row(each, weight, bt_hf_tensor_row(module, 0)) >= 0)
                BT_TRY(err, add_pair(l, weight, each, module, err));
    return BT_OK;
}

static bt_status add_trained(bt_peft_layout *l, const bt_graph_io *io, const char *name,
                             bool is_copy, bt_error *err)
{
    if (is_of_experts(io))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "experts that were trained in full cannot be part of an adapter: export the "
                       "merged model");
    BT_TRY(err, map_in_memory(l, name, &io->extent.whole, err));
    BT_EACH(module, l->mapped) {
        bt_peft_tensor t = {.shape = module->shape,
                            .kind = BT_PEFT_TRAINED,
                            .parameter = io,
                            .weight = io,
                            .adapter.path = without_leaf(module->name),
                            .module = *module,
                            .is_copy = is_copy};
        snprintf(t.name, sizeof t.name, PEFT_PREFIX "%s", module->name);
        if (!BT_PUSH(l->tensors, t))
            return BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

bt_status bt_peft_layout_open(const bt_spec_model *spec, bt_peft_layout *layout, bt_error *err)
{
    *layout = (bt_peft_layout){0};
    BT_TRY(err, bt_model_from_spec(spec, &layout->model, err));
    BT_TRY(err, bt_trace_parameters(spec, &layout->graph, err));
    BT_EACH(io, layout->graph->ios) {
        if (!bt_graph_io_is_parameter(io) || io->adapter)
            continue;
        BT_TRY(err, add_adapters(layout, io, err));
        if (!io->frozen)
            BT_TRY(err, add_trained(layout, io, io->name.text, false, err));
        if (!io->frozen && layout->model.config.tied && !strcmp(io->name.text, "tokens.weight"))
            BT_TRY(err, add_trained(layout, io, "head.weight", true, err));
    }
    return BT_OK;
}

void bt_peft_layout_close(bt_peft_layout *layout)
{
    bt_graph_destroy(layout->graph);
    free(layout->mapped.items);
    free(layout->tensors.items);
}

/* The experts' B is [outputs, rank, experts], and their A [experts, rank, inputs] as ours. */
int64_t bt_peft_element(const bt_peft_tensor *tensor, int64_t index)
{
    const bt_hf_tensor *module = &tensor->module;
    if (tensor->kind == BT_PEFT_A)
        return index;
    if (tensor->kind == BT_PEFT_TRAINED) {
        int64_t row = module->transposed ? index % module->rows : index / module->columns;
        int64_t column = module->transposed ? index / module->rows : index % module->columns;
        return bt_hf_tensor_row(module, row) * module->columns + column;
    }
    const int64_t rank = tensor->adapter.module.rank, width = tensor->shape.dims[1].size;
    const int64_t experts = width / rank, column = index % width;
    const int64_t row = column % experts * module->rows + bt_hf_tensor_row(module, index / width);
    return bt_adapter_row(&tensor->adapter, tensor->weight, row) * rank + column / experts;
}
