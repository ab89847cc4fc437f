/* Collectives on host memory. MPI's own reductions add in an order of their choosing, so MPI only
 * moves the numbers here: each rank adds up one slice, in rank order and in fp32. */
#include <limits.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/array.h"
#include "comm/transport.h"
#include "kernels/kernels.h"

enum { ROUND_ELEMENTS = 1 << 18 };

static const char too_large[] = "a CPU rank sends at most 2 GiB at once: lower train.micro_batch";

typedef struct {
    MPI_Comm communicator;
    int index, size;
    int64_t slice; /* the most elements that a rank adds up in one round */
    float *sums;
    char *outgoing, *incoming; /* a slice for each rank */
} mpi_link;

static bt_fault invite(bt_rendezvous *meeting)
{
    (void)meeting;
    return NULL;
}

static bt_fault open_link(const bt_rendezvous *meeting, void **out)
{
    MPI_Comm communicator;
    MPI_Comm_split(MPI_COMM_WORLD, meeting->first_rank, meeting->index, &communicator);
    int64_t slice = bt_ceil_div(ROUND_ELEMENTS, meeting->size), round = slice * meeting->size;
    mpi_link *link = calloc(1, sizeof *link + (size_t)(slice + 2 * round) * sizeof(float));
    if (!link)
        return "out of memory";
    float *sums = (float *)(link + 1), *outgoing = sums + slice, *incoming = outgoing + round;
    *link = (mpi_link){communicator, meeting->index,   meeting->size,   slice,
                       sums,         (char *)outgoing, (char *)incoming};
    *out = link;
    return NULL;
}

static bt_fault all_gather(void *opaque, const bt_launch *launch, const void *part, void *parts,
                           size_t bytes)
{
    (void)launch;
    const mpi_link *link = opaque;
    if (bytes > INT_MAX)
        return too_large;
    bool in_place = part == (char *)parts + (size_t)link->index * bytes;
    bt_activity_note(BT_ACTIVITY_WAITING);
    MPI_Allgather(in_place ? MPI_IN_PLACE : part, (int)bytes, MPI_BYTE, parts, (int)bytes, MPI_BYTE,
                  link->communicator);
    return NULL;
}

static bt_fault all_to_all(void *opaque, const bt_launch *launch, const void *outgoing,
                           void *incoming, size_t bytes)
{
    (void)launch;
    const mpi_link *link = opaque;
    if (bytes > INT_MAX)
        return too_large;
    bt_activity_note(BT_ACTIVITY_WAITING);
    MPI_Alltoall(outgoing, (int)bytes, MPI_BYTE, incoming, (int)bytes, MPI_BYTE,
                 link->communicator);
    return NULL;
}

/* Sends slice r of `outgoing` to rank r, and writes the sum of what arrives. */
static void add_slices(mpi_link *link, const bt_launch *launch, bt_real type, void *sum,
                       int64_t count)
{
    size_t bytes = (size_t)count * bt_real_bytes(type);
    all_to_all(link, launch, link->outgoing, link->incoming, bytes);
    bt_scale_args add = {.x_type = type, .count = count, .factor = 1, .y = link->sums};
    for (int rank = 0; rank < link->size; rank++, add.addend = link->sums) {
        add.x = link->incoming + (size_t)rank * bytes;
        bt_cpu_scale(&add, launch);
    }
    bt_scale_args store = {.y_type = type, .count = count, .x = link->sums, .factor = 1, .y = sum};
    bt_cpu_scale(&store, launch);
}

static bt_fault reduce_scatter(void *opaque, const bt_launch *launch, bt_real type,
                               const void *parts, void *sum, int64_t count)
{
    mpi_link *link = opaque;
    size_t unit = bt_real_bytes(type);
    for (int64_t first = 0; first < count; first += link->slice) {
        int64_t slice = BT_MIN(link->slice, count - first);
        for (int64_t rank = 0; rank < link->size; rank++)
            memcpy(link->outgoing + rank * slice * unit,
                   (const char *)parts + (rank * count + first) * unit, slice * unit);
        add_slices(link, launch, type, (char *)sum + first * unit, slice);
    }
    return NULL;
}

static bt_fault all_reduce(void *opaque, const bt_launch *launch, bt_real type, const void *part,
                           void *sum, int64_t count)
{
    mpi_link *link = opaque;
    size_t unit = bt_real_bytes(type);
    for (int64_t first = 0; first < count; first += link->slice * link->size) {
        int64_t round = BT_MIN(link->slice * link->size, count - first);
        int64_t slice = bt_ceil_div(round, link->size);
        char *own = link->outgoing + link->index * slice * unit;
        memcpy(link->outgoing, (const char *)part + first * unit, round * unit);
        add_slices(link, launch, type, own, slice);
        all_gather(link, launch, own, link->outgoing, slice * unit);
        memcpy((char *)sum + first * unit, link->outgoing, round * unit);
    }
    return NULL;
}

static bt_fault exchange(void *opaque, const bt_launch *launch, const bt_transfer *transfers,
                         int count)
{
    (void)launch;
    const mpi_link *link = opaque;
    MPI_Request requests[BT_TRANSFERS_MAX];
    for (int i = 0; i < count; i++) {
        const bt_transfer *t = &transfers[i];
        if (t->bytes > INT_MAX)
            return too_large;
        if (t->sends)
            MPI_Isend(t->data, (int)t->bytes, MPI_BYTE, t->peer, 0, link->communicator,
                      &requests[i]);
        else
            MPI_Irecv(t->data, (int)t->bytes, MPI_BYTE, t->peer, 0, link->communicator,
                      &requests[i]);
    }
    bt_activity_note(BT_ACTIVITY_WAITING);
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    return NULL;
}

/* Freeing a communicator may wait for the other ranks, so that is left to MPI_Finalize. */
const bt_transport bt_mpi_transport = {
    "MPI",      invite,     open_link,
    free,       all_reduce, reduce_scatter,
    all_gather, all_to_all, .exchange = exchange,
};
