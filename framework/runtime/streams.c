/* A CPU has no streams. It runs a collective as late as it may, where it is awaited, so that a
 * missing wait or a buffer that is reused too early gives wrong numbers there too. */
#include "runtime/streams.h"

#include <stdlib.h>

#include "base/activity.h"
#include "ops/collective.h"

_Static_assert(BT_STREAM_COUNT == BT_COMM_STREAMS + 1, "the device has every stream");

bool bt_streams_init(bt_streams *streams, const bt_graph *g, const bt_device *device,
                     const bt_groups *groups)
{
    *streams = (bt_streams){device, groups, .capacity = 1};
    BT_EACH(node, g->nodes)
        streams->capacity += node->schedule.stream != BT_STREAM_COMPUTE;
    return (streams->launched = calloc(streams->capacity, sizeof *streams->launched));
}

void bt_streams_release(bt_streams *streams)
{
    for (size_t i = 0; streams->launched && i < streams->capacity && streams->launched[i].event;
         i++)
        streams->device->backend->mark_free(streams->launched[i].event);
    if (streams->ready)
        streams->device->backend->mark_free(streams->ready);
    free(streams->launched);
}

void *bt_comm_stream(const bt_device *device, const bt_groups *groups, bt_stream_id stream)
{
    return stream == BT_STREAM_COMPUTE || groups->is_serial ? NULL
                                                            : device->comm_streams[stream - 1];
}

static bt_fault run(const bt_streams *s, const bt_call *call, bt_fault (*step)(const bt_call *))
{
    bt_activity_note(call->node->op->name);
    const bt_device *device = s->device;
    return device->interceptor.run
               ? device->interceptor.run(device->interceptor.context, call, step)
               : step(call);
}

typedef enum { BEFORE, RUN, AFTER } step_kind;

static bt_fault step_bucket(const bt_streams *s, size_t first, void *stream, step_kind which)
{
    bt_fault fault = NULL;
    for (bool more = true; more && !fault; first++) {
        bt_call call = s->calls[first];
        const bt_op *op = call.node->op;
        bt_fault (*step)(const bt_call *) = which == BEFORE ? op->before
                                            : which == RUN  ? op->run
                                                            : op->after;
        call.launch.stream = stream;
        fault = step ? run(s, &call, step) : NULL;
        more = call.node->schedule.with_next;
    }
    return fault;
}

static bt_fault run_bucket(const bt_streams *s, size_t first, void *stream, bt_axis axis)
{
    bt_launch launch = s->calls[first].launch;
    launch.stream = stream;
    const bool is_grouped = s->calls[first].node->schedule.with_next;
    bt_fault fault = step_bucket(s, first, stream, BEFORE);
    if (fault || (is_grouped && (fault = bt_group_begin(s->groups, axis, &launch))))
        return fault;
    fault = step_bucket(s, first, stream, RUN);
    fault = is_grouped ? bt_group_end(s->groups, axis, &launch, fault) : fault;
    return fault ? fault : step_bucket(s, first, stream, AFTER);
}

/* On a CPU, runs the collectives that were put off, up to that one. */
static bt_fault catch_up(bt_streams *s, size_t end)
{
    bt_fault fault = NULL;
    for (; s->ran < end && !fault; s->ran++) {
        bt_axis axis;
        bt_node_is_collective(s->calls[s->launched[s->ran].node].node, &axis);
        fault = run_bucket(s, s->launched[s->ran].node, NULL, axis);
    }
    return fault;
}

static bt_fault await_due(bt_streams *s, size_t node)
{
    const bt_device *device = s->device;
    bt_fault fault = NULL;
    for (bt_stream_id stream = BT_STREAM_COMPUTE + 1; stream < BT_STREAM_COUNT; stream++) {
        size_t *at = &s->oldest[stream];
        for (; *at < s->count && !fault; ++*at) {
            const bt_schedule *own = &s->calls[s->launched[*at].node].node->schedule;
            if (own->stream != stream)
                continue;
            if ((size_t)own->awaited_at > node)
                break;
            fault = device->comm_streams[0]
                        ? device->backend->await(device->launch.stream, s->launched[*at].event)
                        : catch_up(s, *at + 1);
        }
        s->sms[stream] *= *at < s->count;
    }
    return fault;
}

static bt_fault launch_collective(bt_streams *s, size_t node, bt_axis axis)
{
    const bt_backend *backend = s->device->backend;
    const bt_stream_id which = s->calls[node].node->schedule.stream;
    void *compute = s->own_stream ? s->own_stream : s->device->launch.stream,
         *stream = bt_comm_stream(s->device, s->groups, which);
    if (which == BT_STREAM_COMPUTE || s->groups->is_serial) {
        const bt_fault fault = catch_up(s, s->count);
        return fault ? fault : run_bucket(s, node, compute, axis);
    }
    struct bt_launched *launched = &s->launched[s->count++];
    launched->node = node;
    if (!stream)
        return NULL;
    s->ran = s->count;
    s->sms[which] = BT_MAX(s->sms[which], bt_mesh_sms(&s->groups->mesh, axis));
    bt_fault fault = backend->signal(compute, &s->ready);
    if (fault || (fault = backend->await(stream, s->ready)) ||
        (fault = run_bucket(s, node, stream, axis)))
        return fault;
    return backend->signal(stream, &launched->event);
}

/* A persistent kernel that counted on the SMs of a collective would take up to twice as long. */
static int sms_to_leave(const bt_streams *s, const bt_node *node)
{
    const bt_mesh *mesh = s->groups ? &s->groups->mesh : &BT_MESH_OF_ONE;
    int sms = s->outside_sms;
    if (mesh->sizes[BT_AXIS_PIPELINE] > 1 &&
        bt_comm_stream(s->device, s->groups, BT_STREAM_PIPELINE))
        sms += bt_mesh_sms(mesh, BT_AXIS_PIPELINE);
    for (bt_stream_id stream = 0; node->schedule.overlaps >> stream; stream++)
        sms += node->schedule.overlaps & BT_BIT(stream) ? s->sms[stream] : 0;
    return BT_MIN(sms, s->device->launch.workers / 8 * 2);
}

bt_fault bt_streams_launch(bt_streams *streams, size_t node)
{
    const bt_call *call = &streams->calls[node];
    bt_fault fault = streams->count ? await_due(streams, node) : NULL;
    bt_axis axis;
    if (fault || bt_node_is_collective(call->node, &axis))
        return fault ? fault : launch_collective(streams, node, axis);
    if (call->node->op->communicates && (fault = catch_up(streams, streams->count)))
        return fault;
    const int sms = sms_to_leave(streams, call->node);
    const bool shares_sms = sms > 0 || streams->left_sms;
    streams->left_sms = sms > 0;
    if (!shares_sms)
        return run(streams, call, call->node->op->run);
    bt_call narrower = *call;
    narrower.launch.shares_sms = true;
    narrower.launch.workers -= sms;
    return run(streams, &narrower, call->node->op->run);
}

bt_fault bt_streams_join(bt_streams *streams)
{
    const bt_fault fault = await_due(streams, SIZE_MAX);
    streams->count = streams->ran = 0;
    memset(streams->oldest, 0, sizeof streams->oldest);
    return fault;
}
