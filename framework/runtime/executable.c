#include "runtime/executable.h"

#include <stdlib.h>

#include "runtime/kernel_cache.h"
#include "runtime/streams.h"

enum { LEAVES_SMS = 2 * BT_LAST_MICRO_BATCH };

struct bt_executable {
    const bt_program *program;
    bt_device *device;
    const bt_groups *groups;
    void **ios, **buffers;  /* the address of each */
    void **code, **entries; /* of each generated kernel */
    bt_call *calls;         /* one for each node, once all inputs and outputs are bound */
    char *host;             /* the values that are in the host's memory */
    bt_streams streams;
    unsigned micro_batch; /* BT_FIRST_MICRO_BATCH and BT_LAST_MICRO_BATCH, if the next runs are */
    unsigned conditions[BT_SEGMENT_COUNT]; /* those of them that any node asks for */
    bt_node_hook *hook;
    void *hook_context;
    struct variant {
        bool has_run;
        void *capture;
    } variants[BT_SEGMENT_COUNT][2 * LEAVES_SMS]; /* by the bits of `micro_batch`, and that one */
};

static bt_status place_buffers(bt_executable *e, void *const arenas[BT_ARENA_COUNT], bt_error *err)
{
    const bt_program *program = e->program;
    e->ios = calloc(program->graph->ios.count + 1, sizeof *e->ios);
    e->buffers = calloc(program->buffers.count + 1, sizeof *e->buffers);
    e->host = calloc(program->host_bytes + 1, 1);
    if (!e->ios || !e->buffers || !e->host ||
        !bt_streams_init(&e->streams, program->graph, e->device, e->groups))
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
    for (bt_segment_id segment = 0; segment < BT_SEGMENT_COUNT; segment++)
        for (size_t i = 0; i < BT_COUNT(executable->variants[0]); i++)
            if (executable->variants[segment][i].capture)
                device->backend->capture_free(executable->variants[segment][i].capture);
    bt_streams_release(&executable->streams);
    free(executable->host);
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
    char *start = place.where == BT_ON_HOST ? e->host
                  : place.where == BT_IN_IO ? e->ios[place.index]
                                            : e->buffers[place.index];
    return start + place.offset;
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
    e->streams.calls = e->calls = calloc(g->nodes.count + 1, sizeof *e->calls);
    if (!e->calls)
        return BT_OUT_OF_MEMORY(err);

    for (size_t index = 0; index < g->nodes.count; index++) {
        const bt_node *node = &g->nodes.items[index];
        bt_call *call = &e->calls[index];
        *call = bt_call_describe(g, node, program->target);
        call->kernels = &e->device->backend->kernels;
        call->groups = e->groups;
        call->entries = e->entries;
        e->conditions[node->schedule.segment] |= node->schedule.only_in;
        e->conditions[node->schedule.segment] |=
            node->schedule.overwrites ? BT_FIRST_MICRO_BATCH : 0;
        call->launch = e->device->launch;
        call->launch.workspace = address_of(e, program->workspaces[index]);
        for (int i = 0; i < BT_INPUT_SLOTS; i++)
            call->in[i] = address_of(e, program->values[node->in[i]]);
        for (int i = 0; i < BT_MAX_OUTPUTS; i++)
            call->out[i] = address_of(e, program->values[node->out[i]]);
    }
    return BT_OK;
}

bool bt_executable_skips(const bt_executable *executable, const bt_node *node)
{
    return node->schedule.only_in & ~executable->micro_batch;
}

static bt_status run_node(bt_executable *e, size_t index, bt_error *err)
{
    const bt_node *node = e->calls[index].node;
    if (e->hook)
        BT_TRY(err, bt_device_check(e->device, e->hook(e->hook_context, index), err));
    if (bt_executable_skips(e, node) || (index > 0 && node[-1].schedule.with_next))
        return BT_OK;
    for (int i = 0; node->schedule.overwrites >> i; i++)
        if (node->schedule.overwrites & BT_BIT(i))
            e->calls[index].in[BT_RESIDUAL(i)] =
                e->micro_batch & BT_FIRST_MICRO_BATCH
                    ? NULL
                    : address_of(e, e->program->values[node->in[BT_RESIDUAL(i)]]);
    if (bt_device_check(e->device, bt_streams_launch(&e->streams, index), err) == BT_OK)
        return BT_OK;
    return bt_error_prefix(err, "%s%s", e->program->graph->scopes.items[node->origin.scope].text,
                           node->op->name);
}

static bt_status run_nodes(bt_executable *e, bt_segment_id segment, bt_error *err)
{
    bt_node_range nodes = bt_segment_nodes(e->program->graph, segment);
    for (size_t index = nodes.first; index < nodes.end; index++)
        BT_TRY(err, run_node(e, index, err));
    return bt_device_check(e->device, bt_streams_join(&e->streams), err);
}

static bt_status capture(bt_executable *e, bt_segment_id segment, void **out, bt_error *err)
{
    const bt_device *device = e->device;
    BT_TRY(err, bt_device_check(device, device->backend->capture_begin(&device->launch), err));
    bt_status status = run_nodes(e, segment, err);
    bt_fault fault = device->backend->capture_end(&device->launch, out);
    return status != BT_OK ? status : bt_device_check(device, fault, err);
}

void bt_executable_set_micro_batch(bt_executable *executable, unsigned first_or_last)
{
    executable->micro_batch = first_or_last;
}

void bt_executable_leave_sms(bt_executable *executable, int sms)
{
    executable->streams.outside_sms = sms;
}

void bt_executable_use_stream(bt_executable *executable, void *stream)
{
    executable->streams.own_stream = stream;
}

void bt_executable_call_before_nodes(bt_executable *executable, bt_node_hook *hook, void *context)
{
    executable->hook = hook;
    executable->hook_context = context;
}

bt_status bt_executable_run(bt_executable *executable, bt_segment_id segment, bt_error *err)
{
    const bt_device *device = executable->device;
    BT_TRY(err, prepare_calls(executable, err));
    struct variant *variant =
        &executable->variants[segment][(executable->micro_batch & executable->conditions[segment]) |
                                       (executable->streams.outside_sms ? LEAVES_SMS : 0)];
    /* A CUDA graph cannot wait for the host, or take its sizes from there. */
    if (!variant->has_run || !device->backend->replay || executable->hook ||
        device->interceptor.run || executable->streams.own_stream ||
        executable->program->host_bytes > 0) {
        variant->has_run = true;
        return run_nodes(executable, segment, err);
    }
    if (!variant->capture)
        BT_TRY(err, capture(executable, segment, &variant->capture, err));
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
    BT_TRY(err, bt_device_check(device, bt_streams_join(&e->streams), err));
    for (size_t i = nodes.first; i < nodes.end; i++) {
        bt_fault fault = device->backend->seconds_between(marks[i], marks[i + 1], &node_seconds[i]);
        BT_TRY(err, bt_device_check(device, fault, err));
    }
    return BT_OK;
}

bt_status bt_executable_time(bt_executable *executable, bt_segment_id segment, double *node_seconds,
                             bt_error *err)
{
    BT_TRY(err, prepare_calls(executable, err));
    bt_node_range nodes = bt_segment_nodes(executable->program->graph, segment);
    void **marks = calloc(nodes.end + 1, sizeof *marks);
    if (!marks)
        return BT_OUT_OF_MEMORY(err);
    bt_status status = run_between_marks(executable, nodes, marks, node_seconds, err);
    for (size_t i = nodes.first; i <= nodes.end && marks[i]; i++)
        executable->device->backend->mark_free(marks[i]);
    free(marks);
    return status;
}
