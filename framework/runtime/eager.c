/* Eager mode: runs each node as it joins the graph, in memory from the caching allocator. */
#include "runtime/eager.h"

#include <stdlib.h>
#include <string.h>

#include "ops/call.h"

bt_eager *bt_eager_of(bt_graph *g, const char *caller)
{
    if (!g->observer)
        bt_graph_fail(g, "%s needs a graph from bt_eager_open", caller);
    return bt_graph_failed(g) ? NULL : (bt_eager *)g->observer;
}

bt_stored *bt_eager_find(const bt_eager *eager, const char *name)
{
    BT_EACH(stored, eager->stored)
        if (strcmp(stored->name.text, name) == 0)
            return stored;
    return NULL;
}

static bt_tensor tensor_of(const bt_graph *g, bt_value value)
{
    const bt_eager *e = (bt_eager *)g->observer;
    return (bt_tensor){*bt_type_of(g, value), e->device, e->addresses.items[value]};
}

static bt_status set_address(bt_eager *e, bt_value value, void *address, bt_error *err)
{
    while (e->addresses.count <= value)
        if (!BT_PUSH(e->addresses, NULL))
            return BT_OUT_OF_MEMORY(err);
    e->addresses.items[value] = address;
    return BT_OK;
}

static bt_status allocate(bt_graph *g, bt_value value, bt_error *err)
{
    bt_eager *e = (bt_eager *)g->observer;
    if (!BT_PUSH(e->owned, NULL))
        return BT_OUT_OF_MEMORY(err);
    void **memory = &e->owned.items[e->owned.count - 1];
    BT_TRY(err, bt_device_allocate(e->device, bt_type_bytes(bt_type_of(g, value)), memory, err));
    return set_address(e, value, *memory, err);
}

static bt_status copy(const bt_tensor *to, const bt_tensor *from, bt_error *err)
{
    const bt_device *device = to->device;
    bt_copy_args args = {1, bt_type_bytes(&to->type), from->data, .to = to->data};
    return bt_device_check(device, device->backend->kernels.copy(&args, &device->launch), err);
}

static bt_status place_output(bt_graph *g, bt_call *call, int output, bt_error *err)
{
    const bt_node *node = call->node;
    if (node->op->views)
        BT_TRY(err, set_address((bt_eager *)g->observer, node->out[output], call->in[0], err));
    else
        BT_TRY(err, allocate(g, node->out[output], err));
    call->out[output] = tensor_of(g, node->out[output]).data;
    return BT_OK;
}

static bt_status run(bt_graph *g, const bt_node *node, bt_error *err)
{
    bt_eager *e = (bt_eager *)g->observer;
    bt_call call = bt_call_describe(g, node, e->device->backend->target);
    call.kernels = &e->device->backend->kernels;
    call.launch = e->device->launch;
    for (int i = 0; i < BT_INPUT_SLOTS; i++)
        call.in[i] = node->in[i] ? tensor_of(g, node->in[i]).data : NULL;
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (node->out[i])
            BT_TRY(err, place_output(g, &call, i, err));
    size_t bytes = bt_call_workspace(call);
    if (bytes > 0)
        BT_TRY(err, bt_device_allocate(e->device, bytes, &call.launch.workspace, err));
    bt_status status = bt_device_check(e->device, node->op->run(&call), err);
    bt_device_free(e->device, call.launch.workspace);
    return status;
}

static void on_node(bt_graph *g, const bt_node *node)
{
    if (run(g, node, &g->error) != BT_OK)
        bt_error_prefix(&g->error, "%s", node->op->name);
}

static bt_status store(bt_eager *e, const bt_graph_io *io, bt_type type, bt_error *err)
{
    bt_stored stored = {.name = io->name};
    bt_status status = BT_RESERVE(e->stored, e->stored.count + 1)
                           ? bt_tensor_create(e->device, type, &stored.tensor, err)
                           : BT_OUT_OF_MEMORY(err);
    if (status == BT_OK && (io->mean != 0 || io->init_std != 0))
        status = bt_tensor_fill(&stored.tensor, io->mean, io->init_std,
                                bt_graph_io_key(io, e->seed), 0, err);
    if (status == BT_OK)
        e->stored.items[e->stored.count++] = stored;
    else
        bt_tensor_release(&stored.tensor);
    return status;
}

static bt_status open_io(bt_graph *g, const bt_graph_io *io, bt_error *err)
{
    bt_eager *e = (bt_eager *)g->observer;
    const bt_type *type = bt_type_of(g, io->in);
    if (io->kind == BT_IO_GRADIENT) {
        BT_TRY(err, allocate(g, io->in, err));
        return bt_device_clear(e->device, tensor_of(g, io->in).data, bt_type_bytes(type), err);
    }
    if (!bt_eager_find(e, io->name.text))
        BT_TRY(err, store(e, io, *type, err));
    const bt_tensor *tensor = &bt_eager_find(e, io->name.text)->tensor;
    if (!bt_type_equal(type, &tensor->type))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "the parameter %s is %s, not %s: give the new one another name",
                       io->name.text, bt_type_text(&tensor->type).text, bt_type_text(type).text);
    return set_address(e, io->in, tensor->data, err);
}

static void on_io(bt_graph *g, const bt_graph_io *io)
{
    open_io(g, io, &g->error);
}

static bt_status open_device(const char *name, bt_device **out, bt_error *err)
{
    char *end = NULL;
    bool numbered = name && strncmp(name, "cuda:", 5) == 0;
    long index = numbered ? strtol(name + 5, &end, 10) : 0;
    bool cuda = numbered ? end > name + 5 && !*end : name && strcmp(name, "cuda") == 0;
    if (!cuda && (!name || strcmp(name, "cpu") != 0))
        return BT_FAIL(err, BT_BAD_INPUT, "there is no device '%s': use cpu, cuda or cuda:N",
                       name ? name : "");
    const bt_backend *backend;
    int count;
    BT_TRY(err, bt_backend_find(cuda ? BT_TARGET_CUDA : BT_TARGET_CPU, &backend, &count, err));
    if (index < 0 || index >= count)
        return BT_FAIL(err, BT_BAD_INPUT, "there is no %s: the last GPU is cuda:%d", name,
                       count - 1);
    return bt_device_open(backend, (int)index, 0, out, err);
}

bt_status bt_eager_open(const char *device, uint64_t seed, bt_graph **out, bt_error *err)
{
    BT_TRY(err, bt_graph_create(BT_PRECISION_FP32, out, err));
    bt_eager *e = calloc(1, sizeof *e);
    if (e) {
        *e = (bt_eager){{on_io, on_node}, .seed = seed};
        (*out)->observer = &e->observer;
    }
    bt_status status = e ? open_device(device, &e->device, err) : BT_OUT_OF_MEMORY(err);
    if (status != BT_OK) {
        bt_eager_close(*out);
        *out = NULL;
    }
    return status;
}

void bt_eager_close(bt_graph *g)
{
    bt_eager *e = g ? (bt_eager *)g->observer : NULL;
    if (e) {
        bt_device_close(e->device);
        free(e->stored.items);
        free(e->addresses.items);
        free(e->owned.items);
        free(e);
    }
    bt_graph_destroy(g);
}

static bt_status store_results(bt_graph *g, bt_error *err)
{
    const bt_eager *e = bt_eager_of(g, "bt_eager_reset");
    BT_TRY(err, bt_graph_status(g, err));
    BT_EACH(io, g->ios) {
        if (!io->in || !io->out || io->kind == BT_IO_GRADIENT)
            continue;
        bt_stored *stored = bt_eager_find(e, io->name.text);
        bt_tensor result = tensor_of(g, io->out);
        BT_TRY(err, copy(&stored->tensor, &result, err));
        stored->assignments++;
    }
    return BT_OK;
}

bt_status bt_eager_reset(bt_graph *g, bt_error *err)
{
    bt_status status = store_results(g, err);
    bt_eager *e = (bt_eager *)g->observer;
    if (!e)
        return status;
    while (e->owned.count > 0)
        bt_device_free(e->device, e->owned.items[--e->owned.count]);
    e->resets++;
    e->differentiated = false;
    bt_graph_clear(g);
    return status;
}

bt_value bt_data(bt_graph *g, bt_dtype dtype, bt_shape shape, const void *host)
{
    if (!host || dtype > BT_BOOL)
        bt_graph_fail(g, "bt_data needs a bt_dtype and the host's elements");
    bt_value value =
        bt_eager_of(g, __func__) ? bt_value_create(g, (bt_type){dtype, shape}) : BT_NONE;
    if (!value || allocate(g, value, &g->error) != BT_OK)
        return BT_NONE;
    bt_tensor tensor = tensor_of(g, value);
    return bt_tensor_write(&tensor, host, &g->error) == BT_OK ? value : BT_NONE;
}

bt_value bt_variable(bt_graph *g, const char *name, bt_shape shape, const float *first)
{
    const bt_eager *e = bt_eager_of(g, __func__);
    bool is_new = e && !bt_eager_find(e, bt_scoped_name(g, name).text);
    if (is_new && !first)
        bt_graph_fail(g, "bt_variable needs the first numbers of %s", name);
    bt_value value = bt_weight(g, name, shape, 0);
    if (!value || !is_new)
        return value;
    bt_tensor tensor = tensor_of(g, value);
    return bt_tensor_write(&tensor, first, &g->error) == BT_OK ? value : BT_NONE;
}

bt_status bt_read(bt_graph *g, bt_value value, void *host, size_t bytes, bt_error *err)
{
    bt_required(g, value, __func__);
    if (!bt_eager_of(g, __func__))
        return bt_graph_status(g, err);
    bt_tensor tensor = tensor_of(g, value);
    if (!host || bytes != bt_type_bytes(&tensor.type))
        return BT_FAIL(err, BT_BAD_INPUT, "bt_read: %s takes %zu bytes, not %zu",
                       bt_type_text(&tensor.type).text, bt_type_bytes(&tensor.type),
                       host ? bytes : 0);
    return bt_tensor_read(&tensor, host, err);
}
