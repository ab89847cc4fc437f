#include "train/offload.h"

#include <stdlib.h>

#include "train/update.h"

typedef struct {
    void *fetched, *written_back;
} item_events;

typedef struct {
    const bt_staging_ring *plan;
    char *memory;
    item_events *events;
    size_t fetched, awaited, written_back; /* how many items, in this update */
} ring;

struct bt_offload {
    const bt_store *store;
    bt_device *device;
    ring rings[BT_RING_COUNT];
    void *fetch_stream, *write_back_stream;
    void *event; /* for any wait that is queued at once */
    bool has_prefetched;
};

static bt_fault record(const bt_offload *o, void *stream, void **event)
{
    return o->fetch_stream ? o->device->backend->signal(stream, event) : NULL;
}

static bt_fault await(const bt_offload *o, void *stream, void *event)
{
    return o->fetch_stream ? o->device->backend->await(stream, event) : NULL;
}

static bt_fault await_compute(bt_offload *o, void *stream)
{
    const bt_fault fault = record(o, o->device->launch.stream, &o->event);
    return fault ? fault : await(o, stream, o->event);
}

static bt_tensor on_host(const bt_offload *o, const bt_staged *item)
{
    return bt_bucket_view(o->store, &o->store->buckets.items[item->bucket], item->slot);
}

static char *staged_at(const ring *r, const bt_staged *item)
{
    return r->memory + item->position % r->plan->bytes;
}

static bt_fault copy(const bt_offload *o, void *stream, void *to, const void *from, size_t bytes,
                     void **done)
{
    bt_launch launch = o->device->launch;
    launch.stream = stream;
    const bt_copy_args args = {1, bytes, from, bytes, to, bytes};
    const bt_fault fault = o->device->backend->kernels.copy(&args, &launch);
    return fault ? fault : record(o, stream, done);
}

/* Queues the fetches for which the write-backs so far have made room. */
static bt_fault fetch(const bt_offload *o, ring *r)
{
    bt_fault fault = NULL;
    for (; !fault && r->fetched < r->plan->items.count; r->fetched++) {
        const bt_staged *item = &r->plan->items.items[r->fetched];
        if (item->follows > r->written_back)
            break;
        if (item->follows > 0)
            fault = await(o, o->fetch_stream, r->events[item->follows - 1].written_back);
        if (!fault)
            fault = copy(o, o->fetch_stream, staged_at(r, item), on_host(o, item).data, item->bytes,
                         &r->events[r->fetched].fetched);
    }
    return fault;
}

/* Queues the write-backs of the items before `end` that no node from `node` on uses. */
static bt_fault write_back(bt_offload *o, ring *r, size_t end, int32_t node)
{
    bt_fault fault = NULL;
    for (; !fault && r->written_back < end; r->written_back++) {
        const bt_staged *item = &r->plan->items.items[r->written_back];
        if (item->last >= node)
            break;
        fault = await_compute(o, o->write_back_stream);
        if (!fault)
            fault = copy(o, o->write_back_stream, on_host(o, item).data, staged_at(r, item),
                         item->bytes, &r->events[r->written_back].written_back);
    }
    return fault;
}

static bt_fault await_fetches(const bt_offload *o, ring *r, int32_t node)
{
    bt_fault fault = NULL;
    for (; !fault && r->awaited < r->fetched && r->plan->items.items[r->awaited].first <= node;
         r->awaited++)
        fault = await(o, o->device->launch.stream, r->events[r->awaited].fetched);
    return fault;
}

/* What may stay in a ring of its own is written back last, since nothing waits for it. */
static size_t urgent_items(const bt_offload *o, const ring *r)
{
    const size_t count = r->plan->items.count;
    return r == &o->rings[BT_RING_OWN] && count ? r->plan->items.items[count - 1].follows : count;
}

static bt_fault before_node(void *offload, size_t node)
{
    bt_offload *o = offload;
    bt_fault fault = NULL;
    for (ring *r = o->rings; !fault && r < o->rings + BT_RING_COUNT; r++) {
        fault = write_back(o, r, urgent_items(o, r), (int32_t)node);
        if (!fault)
            fault = fetch(o, r);
        if (!fault)
            fault = await_fetches(o, r, (int32_t)node);
    }
    return fault;
}

bt_status bt_offload_prefetch(bt_offload *offload, bt_error *err)
{
    bt_offload *o = offload;
    for (ring *r = o->rings; r < o->rings + BT_RING_COUNT; r++)
        r->fetched = r->awaited = r->written_back = 0;
    o->has_prefetched = true;
    const bt_fault fault = await(o, o->fetch_stream, o->store->written_back);
    return bt_device_check(o->device, fault ? fault : fetch(o, &o->rings[BT_RING_OWN]), err);
}

bt_status bt_offload_begin(bt_offload *offload, bt_error *err)
{
    if (!offload->has_prefetched)
        BT_TRY(err, bt_offload_prefetch(offload, err));
    offload->has_prefetched = false;
    return bt_device_check(offload->device, await_compute(offload, offload->fetch_stream), err);
}

bt_status bt_offload_end(bt_offload *offload, bt_error *err)
{
    bt_offload *o = offload;
    ring *in_arena = &o->rings[BT_RING_IN_ARENA], *own = &o->rings[BT_RING_OWN];
    const size_t count = in_arena->plan->items.count;
    void *written_back = o->store->written_back;
    bt_fault fault = write_back(o, in_arena, count, INT32_MAX);
    if (!fault && count > 0)
        fault = await(o, o->device->launch.stream, in_arena->events[count - 1].written_back);
    if (!fault)
        fault = write_back(o, own, own->plan->items.count, INT32_MAX);
    return bt_device_check(o->device,
                           fault ? fault : record(o, o->write_back_stream, &written_back), err);
}

static bt_status open_ring(const bt_offload *o, ring *r, bt_executable *update, bt_error *err)
{
    if (!(r->events = calloc(r->plan->items.count + 1, sizeof *r->events)))
        return BT_OUT_OF_MEMORY(err);
    BT_EACH(item, r->plan->items) {
        const bt_tensor staged = {on_host(o, item).type, o->device, staged_at(r, item)};
        BT_TRY(err, bt_executable_bind(update, bt_update_input_name(item->bucket, item->slot).text,
                                       BT_IO_DATA, &staged, err));
    }
    return BT_OK;
}

static bt_status open_stream(const bt_device *device, void **stream, bt_error *err)
{
    const bt_backend *backend = device->backend;
    return bt_device_check(
        device, backend->stream_open ? backend->stream_open(device->index, stream) : NULL, err);
}

bt_status bt_offload_create(const bt_offload_plan *plan, const bt_store *store, void *scratch_arena,
                            bt_executable *update, bt_offload **out, bt_error *err)
{
    bt_offload *o = *out = calloc(1, sizeof *o);
    if (!o)
        return BT_OUT_OF_MEMORY(err);
    *o = (bt_offload){.store = store, .device = store->device};
    ring *own = &o->rings[BT_RING_OWN], *in_arena = &o->rings[BT_RING_IN_ARENA];
    own->plan = &plan->rings[BT_RING_OWN];
    in_arena->plan = &plan->rings[BT_RING_IN_ARENA];
    in_arena->memory = (char *)scratch_arena + plan->arena_offset;
    if (own->plan->bytes > 0)
        BT_TRY(err, bt_device_allocate(o->device, own->plan->bytes, (void **)&own->memory, err));
    BT_TRY(err, open_stream(o->device, &o->fetch_stream, err));
    BT_TRY(err, open_stream(o->device, &o->write_back_stream, err));
    BT_TRY(err, open_ring(o, own, update, err));
    BT_TRY(err, open_ring(o, in_arena, update, err));
    bt_executable_call_before_nodes(update, before_node, o);
    return BT_OK;
}

static void free_event(const bt_offload *o, void *event)
{
    if (event)
        o->device->backend->mark_free(event);
}

/* A step that failed may have left copies in flight, into memory that is about to be reused. */
static void close_stream(bt_offload *o, void *stream)
{
    if (!stream)
        return;
    if (!record(o, stream, &o->event))
        await(o, o->device->launch.stream, o->event);
    o->device->backend->stream_close(stream);
}

void bt_offload_destroy(bt_offload *offload)
{
    bt_offload *o = offload;
    if (!o)
        return;
    close_stream(o, o->write_back_stream);
    close_stream(o, o->fetch_stream);
    for (ring *r = o->rings; r < o->rings + BT_RING_COUNT; r++) {
        for (size_t i = 0; r->events && i < r->plan->items.count; i++) {
            free_event(o, r->events[i].fetched);
            free_event(o, r->events[i].written_back);
        }
        free(r->events);
    }
    free_event(o, o->event);
    bt_device_free(o->device, o->rings[BT_RING_OWN].memory);
    free(o);
}
