#include "runtime/executable.h"

#include <stdlib.h>

#include "base/activity.h"
#include "ops/call.h"

struct bt_executable {
    const bt_program *program;
    bt_device *device;
    const bt_groups *groups;
    void **ports, **buffers; /* the address of each */
    bt_call *calls;          /* one for each node, once every port is bound */
    bool has_run[BT_PART_COUNT];
    void *captures[BT_PART_COUNT];
};

static bt_status place_buffers(bt_executable *e, void *const arenas[BT_ARENA_COUNT], bt_error *err)
{
    const bt_program *program = e->program;
    e->ports = calloc(program->graph->ports.count + 1, sizeof *e->ports);
    e->buffers = calloc(program->buffers.count + 1, sizeof *e->buffers);
    if (!e->ports || !e->buffers)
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

bt_status bt_executable_create(const bt_program *program, bt_device *device,
                               const bt_groups *groups, void *const arenas[BT_ARENA_COUNT],
                               bt_executable **out, bt_error *err)
{
    *out = NULL;
    bt_executable *e = calloc(1, sizeof *e);
    if (!e)
        return BT_OUT_OF_MEMORY(err);
    *e = (bt_executable){.program = program, .device = device, .groups = groups};
    if (place_buffers(e, arenas, err) != BT_OK) {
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
    for (bt_part part = 0; part < BT_PART_COUNT; part++)
        if (executable->captures[part])
            device->backend->capture_free(executable->captures[part]);
    if (device->allocator.exact && executable->buffers)
        for (size_t i = 0; i < executable->program->buffers.count; i++)
            bt_device_free(device, executable->buffers[i]);
    free(executable->ports);
    free(executable->buffers);
    free(executable->calls);
    free(executable);
}

const bt_program *bt_executable_program(const bt_executable *executable)
{
    return executable->program;
}

bt_status bt_executable_bind(bt_executable *executable, const char *name, bt_port_kind kind,
                             const bt_tensor *tensor, bt_error *err)
{
    const bt_graph *g = executable->program->graph;
    const bt_port *port = bt_port_find(g, name, kind);
    if (!port)
        return BT_OK;
    const bt_type *type = bt_port_type(g, port);
    if (!bt_type_equal(type, &tensor->type))
        return BT_FAIL(err, BT_FAILED, "%s is %s, not %s", name, bt_type_text(type).text,
                       bt_type_text(&tensor->type).text);
    executable->ports[port - g->ports.items] = tensor->data;
    return BT_OK;
}

static void *address_of(const bt_executable *e, bt_place place)
{
    if (place.where == BT_NOWHERE)
        return NULL;
    return place.where == BT_IN_PORT ? e->ports[place.index] : e->buffers[place.index];
}

static bt_status prepare_calls(bt_executable *e, bt_error *err)
{
    const bt_program *program = e->program;
    const bt_graph *g = program->graph;
    if (e->calls)
        return BT_OK;
    for (size_t i = 0; i < g->ports.count; i++)
        if (!e->ports[i])
            return BT_FAIL(err, BT_FAILED, "%s has no memory", g->ports.items[i].name.text);
    e->calls = calloc(g->nodes.count + 1, sizeof *e->calls);
    if (!e->calls)
        return BT_OUT_OF_MEMORY(err);

    for (size_t index = 0; index < g->nodes.count; index++) {
        const bt_node *node = &g->nodes.items[index];
        bt_call *call = &e->calls[index];
        *call = bt_call_describe(g, node, program->target);
        call->kernels = &e->device->backend->kernels;
        call->groups = e->groups;
        call->launch = e->device->launch;
        call->launch.workspace = address_of(e, program->workspaces[index]);
        for (int i = 0; i < BT_INPUT_SLOTS; i++)
            call->in[i] = address_of(e, program->values[node->in[i]]);
        for (int i = 0; i < BT_MAX_OUTPUTS; i++)
            call->out[i] = address_of(e, program->values[node->out[i]]);
    }
    return BT_OK;
}

static bt_status run_node(const bt_executable *e, size_t index, bt_error *err)
{
    const bt_node *node = e->calls[index].node;
    bt_activity_note(node->op->name);
    if (bt_device_check(e->device, node->op->run(&e->calls[index]), err) == BT_OK)
        return BT_OK;
    return bt_error_prefix(err, "%s%s", e->program->graph->scopes.items[node->origin.scope].text,
                           node->op->name);
}

static bt_status run_nodes(const bt_executable *e, bt_part part, bt_error *err)
{
    bt_node_range nodes = bt_program_part(e->program, part);
    for (size_t index = nodes.first; index < nodes.end; index++)
        BT_TRY(err, run_node(e, index, err));
    return BT_OK;
}

static bt_status capture(bt_executable *e, bt_part part, bt_error *err)
{
    const bt_device *device = e->device;
    BT_TRY(err, bt_device_check(device, device->backend->capture_begin(&device->launch), err));
    bt_status status = run_nodes(e, part, err);
    bt_fault fault = device->backend->capture_end(&device->launch, &e->captures[part]);
    return status != BT_OK ? status : bt_device_check(device, fault, err);
}

bt_status bt_executable_run(bt_executable *executable, bt_part part, bt_error *err)
{
    const bt_device *device = executable->device;
    BT_TRY(err, prepare_calls(executable, err));
    if (!executable->has_run[part] || !device->backend->replay) {
        executable->has_run[part] = true;
        return run_nodes(executable, part, err);
    }
    if (!executable->captures[part])
        BT_TRY(err, capture(executable, part, err));
    bt_fault fault = device->backend->replay(&device->launch, executable->captures[part]);
    return bt_device_check(device, fault, err);
}

static bt_status run_between_marks(const bt_executable *e, bt_node_range nodes, void **marks,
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
