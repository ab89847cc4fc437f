/* Collectives between GPUs, as the module nccl.so. */
#include <nccl.h>
#include <stdlib.h>
#include <string.h>

#include "comm/transport.h"

_Static_assert(sizeof(ncclUniqueId) == BT_MEETING_BYTES, "a meeting point is NCCL's id");

static bt_fault fault_of(ncclResult_t result)
{
    return result == ncclSuccess ? NULL : ncclGetErrorString(result);
}

/* Sums made inside an NVLink switch need not repeat bit for bit. Users may still ask for them. */
static void prefer_repeatable_sums(void)
{
    setenv("NCCL_NVLS_ENABLE", "0", 0);
}

static bt_fault invite(char meeting[BT_MEETING_BYTES])
{
    prefer_repeatable_sums();
    ncclUniqueId id = {0};
    bt_fault fault = fault_of(ncclGetUniqueId(&id));
    memcpy(meeting, &id, sizeof id);
    return fault;
}

static bt_fault open_link(const char meeting[BT_MEETING_BYTES], int rank, int size, void **link)
{
    prefer_repeatable_sums();
    ncclUniqueId id;
    memcpy(&id, meeting, sizeof id);
    ncclComm_t communicator = NULL;
    bt_fault fault = fault_of(ncclCommInitRank(&communicator, size, id, rank));
    *link = fault ? NULL : communicator;
    return fault;
}

static void close_link(void *link)
{
    ncclCommAbort(link);
}

static bt_fault all_reduce(void *link, const bt_launch *launch, const float *part, float *sum,
                           int64_t count)
{
    return fault_of(
        ncclAllReduce(part, sum, (size_t)count, ncclFloat32, ncclSum, link, launch->stream));
}

const bt_transport bt_nccl_transport = {"NCCL", invite, open_link, close_link, all_reduce};
