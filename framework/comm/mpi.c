/* Collectives on host memory. MPI's own reductions add in an order of their choosing, so for
 * determinism MPI only moves the data here: each rank reduces one slice, in rank order and in
 * fp32. */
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
    int *offsets;              /* two for each rank */
} mpi_comm;

static bt_fault make_unique_id(bt_rendezvous *rendezvous)
{
    (void)rendezvous;
    return NULL;
}

static bt_fault open_comm(const bt_rendezvous *rendezvous, void **out)
{
    MPI_Comm communicator;
    MPI_Comm_split(MPI_COMM_WORLD, rendezvous->first_rank, rendezvous->index, &communicator);
    int64_t slice = bt_ceil_div(ROUND_ELEMENTS, rendezvous->size), round = slice * rendezvous->size;
    mpi_comm *comm = calloc(1, sizeof *comm + (size_t)(slice + 2 * round) * sizeof(float) +
                                   2 * (size_t)rendezvous->size * sizeof(int));
    if (!comm)
        return "out of memory";
    float *sums = (float *)(comm + 1), *outgoing = sums + slice, *incoming = outgoing + round;
    *comm = (mpi_comm){communicator,     rendezvous->index, rendezvous->size,         slice, sums,
                       (char *)outgoing, (char *)incoming,  (int *)(incoming + round)};
    *out = comm;
    return NULL;
}

static bt_fault all_gather(void *opaque, const bt_launch *launch, const void *part, void *parts,
                           size_t bytes)
{
    (void)launch;
    const mpi_comm *comm = opaque;
    if (bytes > INT_MAX)
        return too_large;
    bool in_place = part == (char *)parts + (size_t)comm->index * bytes;
    bt_activity_note(BT_ACTIVITY_WAITING);
    MPI_Allgather(in_place ? MPI_IN_PLACE : part, (int)bytes, MPI_BYTE, parts, (int)bytes, MPI_BYTE,
                  comm->communicator);
    return NULL;
}

static bt_fault all_to_all(void *opaque, const bt_launch *launch, const void *outgoing,
                           void *incoming, size_t bytes)
{
    (void)launch;
    const mpi_comm *comm = opaque;
    if (bytes > INT_MAX)
        return too_large;
    bt_activity_note(BT_ACTIVITY_WAITING);
    MPI_Alltoall(outgoing, (int)bytes, MPI_BYTE, incoming, (int)bytes, MPI_BYTE,
                 comm->communicator);
    return NULL;
}

/* Sends slice r of `outgoing` to rank r, and writes the sum of what arrives. */
static void add_slices(mpi_comm *comm, const bt_launch *launch, bt_real type, void *sum,
                       int64_t count)
{
    size_t bytes = (size_t)count * bt_real_bytes(type);
    all_to_all(comm, launch, comm->outgoing, comm->incoming, bytes);
    bt_scale_args add = {.x_type = type, .count = count, .factor = 1, .y = comm->sums};
    for (int rank = 0; rank < comm->size; rank++, add.addend = comm->sums) {
        add.x = comm->incoming + (size_t)rank * bytes;
        bt_cpu_scale(&add, launch);
    }
    bt_scale_args store = {.y_type = type, .count = count, .x = comm->sums, .factor = 1, .y = sum};
    bt_cpu_scale(&store, launch);
}

static bt_fault reduce_scatter(void *opaque, const bt_launch *launch, bt_real type,
                               const void *parts, void *sum, int64_t count)
{
    mpi_comm *comm = opaque;
    size_t unit = bt_real_bytes(type);
    for (int64_t first = 0; first < count; first += comm->slice) {
        int64_t slice = BT_MIN(comm->slice, count - first);
        for (int64_t rank = 0; rank < comm->size; rank++)
            memcpy(comm->outgoing + rank * slice * unit,
                   (const char *)parts + (rank * count + first) * unit, slice * unit);
        add_slices(comm, launch, type, (char *)sum + first * unit, slice);
    }
    return NULL;
}

static bt_fault all_reduce(void *opaque, const bt_launch *launch, bt_real type, const void *part,
                           void *sum, int64_t count)
{
    mpi_comm *comm = opaque;
    size_t unit = bt_real_bytes(type);
    for (int64_t first = 0; first < count; first += comm->slice * comm->size) {
        int64_t round = BT_MIN(comm->slice * comm->size, count - first);
        int64_t slice = bt_ceil_div(round, comm->size);
        char *own = comm->outgoing + comm->index * slice * unit;
        memcpy(comm->outgoing, (const char *)part + first * unit, round * unit);
        add_slices(comm, launch, type, own, slice);
        all_gather(comm, launch, own, comm->outgoing, slice * unit);
        memcpy((char *)sum + first * unit, comm->outgoing, round * unit);
    }
    return NULL;
}

static bt_fault send_recv(void *opaque, const bt_launch *launch, const bt_transfer *transfers,
                          int count)
{
    (void)launch;
    const mpi_comm *comm = opaque;
    MPI_Request requests[BT_TRANSFERS_MAX];
    for (int i = 0; i < count; i++) {
        const bt_transfer *t = &transfers[i];
        if (t->bytes > INT_MAX)
            return too_large;
        if (t->sends)
            MPI_Isend(t->data, (int)t->bytes, MPI_BYTE, t->peer, 0, comm->communicator,
                      &requests[i]);
        else
            MPI_Irecv(t->data, (int)t->bytes, MPI_BYTE, t->peer, 0, comm->communicator,
                      &requests[i]);
    }
    bt_activity_note(BT_ACTIVITY_WAITING);
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    return NULL;
}

static bt_fault exchange_counts(void *opaque, const bt_launch *launch, const int32_t *outgoing,
                                int32_t *incoming, int32_t *on_host)
{
    const mpi_comm *comm = opaque;
    const bt_fault fault = all_to_all(opaque, launch, outgoing, incoming, sizeof *outgoing);
    memcpy(on_host, outgoing, (size_t)comm->size * sizeof *on_host);
    memcpy(on_host + comm->size, incoming, (size_t)comm->size * sizeof *on_host);
    return fault;
}

static bt_fault all_to_all_rows(void *opaque, const bt_launch *launch, const void *outgoing,
                                const int32_t *sent, void *incoming, const int32_t *received,
                                size_t row_bytes)
{
    (void)launch;
    const mpi_comm *comm = opaque;
    int *sent_from = comm->offsets, *received_at = sent_from + comm->size;
    for (int rank = 1; rank < comm->size; rank++) {
        sent_from[rank] = sent_from[rank - 1] + sent[rank - 1];
        received_at[rank] = received_at[rank - 1] + received[rank - 1];
    }
    MPI_Datatype row;
    MPI_Type_contiguous((int)row_bytes, MPI_BYTE, &row);
    MPI_Type_commit(&row);
    bt_activity_note(BT_ACTIVITY_WAITING);
    MPI_Alltoallv(outgoing, sent, sent_from, row, incoming, received, received_at, row,
                  comm->communicator);
    MPI_Type_free(&row);
    return NULL;
}

/* Each call has finished when it returns, so there is nothing to group. */
static bt_fault ignore_group(void *opaque)
{
    (void)opaque;
    return NULL;
}

/* Freeing a communicator may wait for the other ranks, so that is left to MPI_Finalize. */
const bt_transport bt_mpi_transport = {
    "MPI",
    make_unique_id,
    open_comm,
    free,
    all_reduce,
    reduce_scatter,
    all_gather,
    all_to_all,
    send_recv,
    exchange_counts,
    all_to_all_rows,
    ignore_group,
    .group_end = ignore_group,
};
