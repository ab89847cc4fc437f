/* Collectives on host memory. MPI's own reductions add in an order of their choosing, so this one
 * only lets MPI move the numbers: each rank adds up one slice, in rank order. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/array.h"
#include "comm/transport.h"

enum { ROUND_ELEMENTS = 1 << 18 };

typedef struct {
    int rank, size;
    int64_t capacity; /* a multiple of `size` */
    float *outgoing, *incoming;
} mpi_link;

static bt_fault invite(char meeting[BT_MEETING_BYTES])
{
    memset(meeting, 0, BT_MEETING_BYTES);
    return NULL;
}

static bt_fault open_link(const char meeting[BT_MEETING_BYTES], int rank, int size, void **out)
{
    (void)meeting;
    int64_t capacity = bt_round_up(ROUND_ELEMENTS, size);
    mpi_link *link = calloc(1, sizeof *link + 2 * (size_t)capacity * sizeof(float));
    if (!link)
        return "out of memory";
    float *buffers = (float *)(link + 1);
    *link = (mpi_link){rank, size, capacity, buffers, buffers + capacity};
    *out = link;
    return NULL;
}

static void reduce_round(const mpi_link *link, const float *part, float *sum, int64_t count)
{
    int slice = (int)bt_ceil_div(count, link->size);
    bt_activity_note(BT_ACTIVITY_WAITING);
    memcpy(link->outgoing, part, (size_t)count * sizeof *part);
    MPI_Alltoall(link->outgoing, slice, MPI_FLOAT, link->incoming, slice, MPI_FLOAT,
                 MPI_COMM_WORLD);
    for (int rank = 1; rank < link->size; rank++) {
#pragma omp simd
        for (int i = 0; i < slice; i++)
            link->incoming[i] += link->incoming[rank * slice + i];
    }
    MPI_Allgather(link->incoming, slice, MPI_FLOAT, link->outgoing, slice, MPI_FLOAT,
                  MPI_COMM_WORLD);
    memcpy(sum, link->outgoing, (size_t)count * sizeof *sum);
}

static bt_fault all_reduce(void *opaque, const bt_launch *launch, const float *part, float *sum,
                           int64_t count)
{
    (void)launch;
    const mpi_link *link = opaque;
    for (int64_t first = 0; first < count; first += link->capacity)
        reduce_round(link, part + first, sum + first, BT_MIN(link->capacity, count - first));
    return NULL;
}

const bt_transport bt_mpi_transport = {"MPI", invite, open_link, free, all_reduce};
