#include "runtime/executable.h"

#include <stdlib.h>

#include "base/activity.h"
#include "ops/call.h"
#include "runtime/kernel_cache.h"

struct bt_executable {
    const bt_program *program;
    bt_device *device;
    const bt_groups *groups;
    void **ios, **buffers;  /* the address of each */
    void **code, **entries; /* of each generated kernel */
    bt_call *calls;         /* one for each node, once all inputs and outputs are bound */
    void **events;          /* by overlap.starts; each collective waits for events[0] */
    int in_flight;          /* collectives on the communication stream */
    bt_node_hook *hook;
    void *hook_context;
    bool is_last_micro_batch, has_last_micro_batch_nodes;
    struct variant {
        bool has_run;
        void *capture;
    } variants[2 * BT_PART_COUNT]; /* each part, and each again for the last micro-batch */
};

static bt_status place_buffers(bt_executable *e, void *const arenas[BT_ARENA_COUNT], bt_error *err)
{
    const bt_program *program = e->program;
    e->ios = calloc(program->graph->ios.count + 1, sizeof *e->ios);
    e->buffers = calloc(program->buffers.count + 1, sizeof *e->buffers);
    e->events = calloc(program->graph->nodes.count + 1, sizeof *e->events);
    if (!e->ios || !e->buffers || !e->events)
        return BT_OUT_OF_MEMORY(err);

    for (size_t i = 0; i < program->buffers.count; i++) {
        const bt_buffer *buffer = &program->buffers.items[i];
        if (e->device->allocator.exact)
            BT_TRY(err, bt_device_allocate(e->device, buffer->bytes, &e->buffers[i], err));
        else
            e->buffers[i] = (char *)arenas[buffer->arena] + buffer->offset;
    }
    return BT_OK;
}

static bt_status load_kernels(bt_executable *e, bt_error *err)
{
    const bt_graph *g = e->program->graph;
    const char *flavour = bt_kernel_flavour(e->program->target);
    e->code = calloc(g->generated.count + 1, sizeof *e->code);
    e->entries = calloc(g->generated.count + 1, sizeof *e->entries);
    if (!e->code || !e->entries)
        return BT_OUT_OF_MEMORY(err);
    if (!e->device->backend->code_load)
        return BT_OK;
    BT_TRY(err, bt_kernels_build(g, flavour, err));
    for (size_t i = 0; i < g->generated.count; i++) {
        bt_path path = bt_kernel_path(&g->generated.items[i], flavour);
        bt_fault fault = e->device->backend->code_load(path.text, &e->code[i], &e->entries[i]);
        if (fault)
            return BT_FAIL(err, BT_FAILED, "cannot load the kernel %s (%s): remove it", path.text,
                           fault);
    }
    return BT_OK;
}

bt_status bt_executable_create(const bt_program *program, bt_device *device,
                               const bt_groups *groups, void *const arenas[BT_ARENA_COUNT],
                               bt_executable **out, bt_error *err)
{
    *out = NULL;
    bt_executable *e = calloc(1, sizeof *e);
    if (!e)
        return BT_OUT_OF_MEMORY(err);
    *e = (bt_executable){.program = program, .device = device, .groups = groups};
    if (place_buffers(e, arenas, err) != BT_OK || load_kernels(e, err) != BT_OK) {
        bt_executable_destroy(e);
        return err->status;
    }
    *out = e;
    return BT_OK;
}

void bt_executable_destroy(bt_executable *executable)
{
    if (!executable)
        return;
    bt_device *device = executable->device;
    for (size_t i = 0; i < BT_COUNT(executable->variants); i++)
        if (executable->variants[i].capture)
            device->backend->capture_free(executable->variants[i].capture);
    for (size_t i = 0; executable->events && i <= executable->program->graph->nodes.count; i++)
        if (executable->events[i])
            device->backend->mark_free(executable->events[i]);
    free(executable->events);
    for (void **code = executable->code; code && *code; code++)
        device->backend->code_free(*code);
    free(executable->code);
    free(executable->entries);
    if (device->allocator.exact && executable->buffers)
        for (size_t i = 0; i < executable->program->buffers.count; i++)
            bt_device_free(device, executable->buffers[i]);
    free(executable->ios);
    free(executable->buffers);
    free(executable->calls);
    free(executable);
}

const bt_program *bt_executable_program(const bt_executable *executable)
{
    return executable->program;
}

bt_status bt_executable_bind(bt_executable *executable, const char *name, bt_graph_io_kind kind,
                             const bt_tensor *tensor, bt_error *err)
{
    const bt_graph *g = executable->program->graph;
    const bt_graph_io *io = bt_graph_io_find(g, name, kind);
    if (!io)
        return BT_OK;
    const bt_type *type = bt_graph_io_type(g, io);
    if (!bt_type_equal(type, &tensor->type))
        return BT_FAIL(err, BT_FAILED, "%s is %s, not %s", name, bt_type_text(type).text,
                       bt_type_text(&tensor->type).text);
    executable->ios[io - g->ios.items] = tensor->data;
    return BT_OK;
}

static void *address_of(const bt_executable *e, bt_place place)
{
    if (place.where == BT_NOWHERE)
        return NULL;
    return place.where == BT_IN_IO ? e->ios[place.index] : e->buffers[place.index];
}

static bt_status prepare_calls(bt_executable *e, bt_error *err)
{
    const bt_program *program = e->program;
    const bt_graph *g = program->graph;
    if (e->calls)
        return BT_OK;
    for (size_t i = 0; i < g->ios.count; i++)
        if (!e->ios[i])
            return BT_FAIL(err, BT_FAILED, "%s has no memory", g->ios.items[i].name.text);
    e->calls = calloc(g->nodes.count + 1, sizeof *e->calls);
    if (!e->calls)
        return BT_OUT_OF_MEMORY(err);

    for (size_t index = 0; index < g->nodes.count; index++) {
        const bt_node *node = &g->nodes.items[index];
        bt_call *call = &e->calls[index];
        *call = bt_call_describe(g, node, program->target);
        call->kernels = &e->device->backend->kernels;
        call->groups = e->groups;
        call->entries = e->entries;
        e->has_last_micro_batch_nodes |= node->overlap.last_micro_batch_only;
        call->launch = e->device->launch;
        call->launch.workspace = address_of(e, program->workspaces[index]);
        for (int i = 0; i < BT_INPUT_SLOTS; i++)
            call->in[i] = address_of(e, program->values[node->in[i]]);
        for (int i = 0; i < BT_MAX_OUTPUTS; i++)
            call->out[i] = address_of(e, program->values[node->out[i]]);
    }
    return BT_OK;
}

static bt_fault run_on_comm_stream(const bt_executable *e, bt_call call)
{
    const bt_backend *backend = e->device->backend;
    bt_fault fault = backend->signal(call.launch.stream, &e->events[0]);
    call.launch.stream = e->device->comm_stream;
    if (!fault)
        fault = backend->await(call.launch.stream, e->events[0]);
    if (!fault)
        fault = call.node->op->run(&call);
    return fault ? fault
                 : backend->signal(call.launch.stream, &e->events[call.node->overlap.starts]);
}

static bt_fault launch(bt_executable *e, const bt_call *call)
{
    const bt_node *node = call->node;
    if (!e->device->comm_stream || (!node->overlap.starts && !e->in_flight) || e->groups->is_serial)
        return node->op->run(call);
    e->in_flight += (node->overlap.starts > 0) - (node->overlap.awaits > 0);
    if (node->overlap.starts)
        return run_on_comm_stream(e, *call);
    if (node->overlap.awaits)
        return e->device->backend->await(call->launch.stream, e->events[node->overlap.awaits]);
    /* Leave SMs to the collective in flight: a persistent kernel that counted on all of them would
     * take twice as long. */
    bt_call narrower = *call;
    narrower.launch.workers -= BT_MIN(BT_OVERLAP_SMS, call->launch.workers / 4);
    return node->op->run(&narrower);
}

static bt_status run_node(bt_executable *e, size_t index, bt_error *err)
{
    const bt_node *node = e->calls[index].node;
    if (e->hook)
        BT_TRY(err, bt_device_check(e->device, e->hook(e->hook_context, index), err));
    if (node->overlap.last_micro_batch_only && !e->is_last_micro_batch)
        return BT_OK;
    bt_activity_note(node->op->name);
    if (bt_device_check(e->device, launch(e, &e->calls[index]), err) == BT_OK)
        return BT_OK;
    return bt_error_prefix(err, "%s%s", e->program->graph->scopes.items[node->origin.scope].text,
                           node->op->name);
}

static bt_status run_nodes(bt_executable *e, bt_part part, bt_error *err)
{
    bt_node_range nodes = bt_program_part(e->program, part);
    for (size_t index = nodes.first; index < nodes.end; index++)
        BT_TRY(err, run_node(e, index, err));
    return BT_OK;
}

static bt_status capture(bt_executable *e, bt_part part, void **out, bt_error *err)
{
    const bt_device *device = e->device;
    BT_TRY(err, bt_device_check(device, device->backend->capture_begin(&device->launch), err));
    bt_status status = run_nodes(e, part, err);
    bt_fault fault = device->backend->capture_end(&device->launch, out);
    return status != BT_OK ? status : bt_device_check(device, fault, err);
}

void bt_executable_set_last_micro_batch(bt_executable *executable, bool is_last_micro_batch)
{
    executable->is_last_micro_batch = is_last_micro_batch;
}

void bt_executable_call_before_nodes(bt_executable *executable, bt_node_hook *hook, void *context)
{
    executable->hook = hook;
    executable->hook_context = context;
}

bt_status bt_executable_run(bt_executable *executable, bt_part part, bt_error *err)
{
    const bt_device *device = executable->device;
    BT_TRY(err, prepare_calls(executable, err));
    bool reduces = executable->is_last_micro_batch && executable->has_last_micro_batch_nodes;
    struct variant *variant = &executable->variants[part + reduces * BT_PART_COUNT];
    if (!variant->has_run || !device->backend->replay || executable->hook) {
        variant->has_run = true;
        return run_nodes(executable, part, err);
    }
    if (!variant->capture)
        BT_TRY(err, capture(executable, part, &variant->capture, err));
    return bt_device_check(device, device->backend->replay(&device->launch, variant->capture), err);
}

static bt_status run_between_marks(bt_executable *e, bt_node_range nodes, void **marks,
                                   double *node_seconds, bt_error *err)
{
    const bt_device *device = e->device;
    for (size_t i = nodes.first; i <= nodes.end; i++) {
        BT_TRY(err,
               bt_device_check(device, device->backend->mark(&device->launch, &marks[i]), err));
        if (i < nodes.end)
            BT_TRY(err, run_node(e, i, err));
    }
    for (size_t i = nodes.first; i < nodes.end; i++) {
        bt_fault fault = device->backend->seconds_between(marks[i], marks[i + 1], &node_seconds[i]);
        BT_TRY(err, bt_device_check(device, fault, err));
    }
    return BT_OK;
}

bt_status bt_executable_time(bt_executable *executable, bt_part part, double *node_seconds,
                             bt_error *err)
{
    BT_TRY(err, prepare_calls(executable, err));
    bt_node_range nodes = bt_program_part(executable->program, part);
    void **marks = calloc(nodes.end + 1, sizeof *marks);
    if (!marks)
        return BT_OUT_OF_MEMORY(err);
    bt_status status = run_between_marks(executable, nodes, marks, node_seconds, err);
    for (size_t i = nodes.first; i <= nodes.end && marks[i]; i++)
        executable->device->backend->mark_free(marks[i]);
    free(marks);
    return status;
}
