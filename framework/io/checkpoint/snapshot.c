#include "io/checkpoint/snapshot.h"

#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/array.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/thread.h"

/* Tensors share slabs of at least this size, since pinning any memory may wait for the device. */
enum { SLAB_BYTES = 1 << 30 };

enum { NOTABLE_WAIT_SECONDS = 1 };

typedef struct {
    char *memory;
    bool pinned;
} slab;

struct bt_snapshot {
    const bt_device *device;
    size_t count;
    bool is_offloaded;
    bt_device lane, host; /* the device with a copy stream of our own, and the CPU */
    bt_named_tensor *sources, *copies;
    BT_ARRAY(slab) slabs;
    bool asked_to_prepare;
    atomic_bool prepared, pageable;
    bt_thread preparer, writer;
    sem_t tensors_free;
    atomic_bool ended, abandoned;
    bt_path path;
    bt_file_digest digest;
    bt_error error;
};

/* A thread must open a stream before any other call to the device. */
static bt_status open_stream(const bt_snapshot *s, void **stream, bt_error *err)
{
    const bt_backend *backend = s->lane.backend;
    *stream = NULL;
    return bt_device_check(
        &s->lane, backend->stream_open ? backend->stream_open(s->lane.index, stream) : NULL, err);
}

static void close_stream(const bt_snapshot *s, void *stream)
{
    if (stream)
        s->lane.backend->stream_close(stream);
}

static size_t aligned_bytes(const bt_tensor *tensor)
{
    const size_t bytes = tensor->device ? bt_type_bytes(&tensor->type) : 0;
    return (size_t)bt_round_up((int64_t)bytes, sizeof(max_align_t));
}

static size_t room_for(const bt_named_tensor *copy)
{
    return aligned_bytes(&copy->tensor) + aligned_bytes(&copy->remainder);
}

/* Gives memory to the copies from *next on, as far as one slab goes. */
static bool add_slab(bt_snapshot *s, size_t *next, bool pin)
{
    size_t bytes = 0, end = *next;
    while (end < s->count && bytes < SLAB_BYTES)
        bytes += room_for(&s->copies[end++]);
    char *memory = bt_cpu_backend.allocate(bytes);
    if (!memory || !BT_RESERVE(s->slabs, s->slabs.count + 1)) {
        bt_cpu_backend.release(memory);
        return false;
    }
    memset(memory, 0, bytes); /* faults the pages in here, outside the driver's locks */
    slab *added = &s->slabs.items[s->slabs.count++];
    *added = (slab){memory, pin && s->lane.backend->pin(memory, bytes) == NULL};
    s->pageable |= pin && !added->pinned;
    for (; *next < end; memory += room_for(&s->copies[(*next)++])) {
        bt_named_tensor *copy = &s->copies[*next];
        copy->tensor.data = memory;
        if (copy->remainder.device)
            copy->remainder.data = memory + aligned_bytes(&copy->tensor);
    }
    return true;
}

static void *prepare(void *argument)
{
    bt_snapshot *s = argument;
    void *stream;
    bool ready = open_stream(s, &stream, &(bt_error){0}) == BT_OK;
    for (size_t next = 0; next < s->count && ready && !s->abandoned;)
        ready = add_slab(s, &next, stream != NULL);
    s->prepared = ready && !s->abandoned;
    close_stream(s, stream);
    return NULL;
}

static bt_status copy_to_host(const bt_snapshot *s, bt_error *err)
{
    for (size_t i = 0; i < s->count; i++) {
        const bt_named_tensor *source = &s->sources[i], *copy = &s->copies[i];
        BT_TRY(err, bt_tensor_read(&source->tensor, copy->tensor.data, err));
        if (source->remainder.data)
            BT_TRY(err, bt_tensor_read(&source->remainder, copy->remainder.data, err));
    }
    return BT_OK;
}

static void *write_file(void *argument)
{
    bt_snapshot *s = argument;
    bt_thread_join(&s->preparer);
    bt_status status = open_stream(s, &s->lane.launch.stream, &s->error);
    if (status == BT_OK)
        status = s->prepared ? copy_to_host(s, &s->error)
                             : bt_safetensors_write(s->path.text, s->sources, s->count, &s->digest,
                                                    &s->error);
    close_stream(s, s->lane.launch.stream);
    sem_post(&s->tensors_free);
    if (status == BT_OK && s->prepared)
        (void)bt_safetensors_write(s->path.text, s->copies, s->count, &s->digest, &s->error);
    s->ended = true;
    return NULL;
}

static void redirect(bt_snapshot *s, bt_tensor *source, bt_tensor *copy)
{
    if (source->device == s->device)
        source->device = &s->lane;
    if (source->data)
        *copy = (bt_tensor){source->type, &s->host, NULL};
}

bt_status bt_snapshot_create(bt_device *device, const bt_named_tensor *tensors, size_t count,
                             bool is_offloaded, bt_snapshot **out, bt_error *err)
{
    bt_snapshot *s = *out = calloc(1, sizeof *s);
    if (!s)
        return BT_OUT_OF_MEMORY(err);
    *s = (bt_snapshot){.device = device,
                       .is_offloaded = is_offloaded,
                       .lane = *device,
                       .host = {.backend = &bt_cpu_backend}};
    sem_init(&s->tensors_free, 0, 1);
    s->sources = calloc(count + 1, sizeof *s->sources);
    s->copies = calloc(count + 1, sizeof *s->copies);
    if (!s->sources || !s->copies) {
        bt_snapshot_destroy(s);
        *out = NULL;
        return BT_OUT_OF_MEMORY(err);
    }
    for (; s->count < count; s->count++) {
        bt_named_tensor *source = &s->sources[s->count], *copy = &s->copies[s->count];
        *source = *copy = tensors[s->count];
        redirect(s, &source->tensor, &copy->tensor);
        redirect(s, &source->remainder, &copy->remainder);
    }
    return BT_OK;
}

void bt_snapshot_destroy(bt_snapshot *snapshot)
{
    if (!snapshot)
        return;
    snapshot->abandoned = true;
    bt_thread_join(&snapshot->writer);
    bt_thread_join(&snapshot->preparer);
    BT_EACH(each, snapshot->slabs) {
        if (each->pinned)
            snapshot->lane.backend->unpin(each->memory);
        bt_cpu_backend.release(each->memory);
    }
    sem_destroy(&snapshot->tensors_free);
    free(snapshot->sources);
    free(snapshot->copies);
    free(snapshot->slabs.items);
    free(snapshot);
}

void bt_snapshot_prepare(bt_snapshot *snapshot, size_t room)
{
    if (snapshot->is_offloaded || snapshot->asked_to_prepare || snapshot->writer.joinable)
        return;
    snapshot->asked_to_prepare = true;
    size_t bytes = 0;
    for (size_t i = 0; i < snapshot->count; i++)
        bytes += room_for(&snapshot->copies[i]);
    if (bytes <= room)
        bt_thread_start(&snapshot->preparer, prepare, snapshot);
}

bt_status bt_snapshot_start(bt_snapshot *snapshot, const char *path, bt_error *err)
{
    /* Reading from the device waits for what is still queued there. */
    const bt_device *device = snapshot->device;
    char byte;
    BT_TRY(err, bt_device_download(device, &byte, device->launch.scratch, sizeof byte, err));
    snapshot->path = bt_path_format("%s", path);
    snapshot->error = (bt_error){0};
    snapshot->ended = false;
    sem_trywait(&snapshot->tensors_free);
    if (bt_thread_start(&snapshot->writer, write_file, snapshot))
        return BT_OK;
    sem_post(&snapshot->tensors_free);
    return BT_FAIL(err, BT_FAILED, "cannot start a thread to write %s", path);
}

static const char *cause_of_wait(const bt_snapshot *s, bool was_prepared)
{
    if (s->is_offloaded)
        return "under optimizer.offload it goes straight to the disk";
    if (!s->prepared)
        return "it went straight to the disk, as the host had no room or no time for a copy";
    if (!was_prepared)
        return "the host's memory for its copy was still being set up";
    return s->pageable ? "its copy to the host is slow, as that memory could not be pinned"
                       : "its copy to the host takes longer than a step";
}

void bt_snapshot_await_copy(bt_snapshot *snapshot)
{
    const bool was_prepared = snapshot->prepared;
    const double started = bt_clock_seconds();
    while (sem_wait(&snapshot->tensors_free) != 0) /* a signal */
        continue;
    sem_post(&snapshot->tensors_free);
    const double waited = bt_clock_seconds() - started;
    if (waited >= NOTABLE_WAIT_SECONDS)
        bt_log(BT_LOG_INFO, "the update waited %.1f s for the checkpoint: %s", waited,
               cause_of_wait(snapshot, was_prepared));
}

bool bt_snapshot_has_ended(const bt_snapshot *snapshot)
{
    return snapshot->ended;
}

bt_status bt_snapshot_finish(bt_snapshot *snapshot, bt_file_digest *digest, bt_error *err)
{
    bt_activity_note("writing a checkpoint");
    bt_thread_join(&snapshot->writer);
    *digest = snapshot->digest;
    if (snapshot->error.status != BT_OK)
        *err = snapshot->error;
    return snapshot->error.status;
}
