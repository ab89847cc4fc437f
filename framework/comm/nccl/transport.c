/* Collectives between GPUs, as the module nccl.so. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "comm/transport.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof((bt_rendezvous){0}.unique_id),
               "the token is NCCL's id");

static bt_fault fault_of(ncclResult_t result)
{
    static _Thread_local char text[512];
    if (result == ncclSuccess)
        return NULL;
    const char *detail = ncclGetLastError(NULL);
    snprintf(text, sizeof text, "%s%s%s", ncclGetErrorString(result), *detail ? ": " : "", detail);
    return text;
}

static ncclDataType_t type_of(bt_real type)
{
    return type == BT_REAL_F32 ? ncclFloat32 : ncclBfloat16;
}

/* NCCL reads these variables once. Values that the user has set are kept. */
static void set_defaults(void)
{
    setenv("NCCL_NVLS_ENABLE", "0", 0);     /* NVLink SHARP's sums need not be deterministic */
    setenv("NCCL_RUNTIME_CONNECT", "0", 0); /* rings and trees connect when a communicator opens */
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
}

static bool orders_communicators(void)
{
    int version = 0;
    const char *setting = getenv("NCCL_LAUNCH_ORDER_IMPLICIT");
    return ncclGetVersion(&version) == ncclSuccess && version >= NCCL_VERSION(2, 26, 0) &&
           setting && strcmp(setting, "0") != 0;
}

static bt_fault end_group(ncclResult_t so_far)
{
    ncclResult_t ended = ncclGroupEnd();
    return fault_of(so_far == ncclSuccess ? ended : so_far);
}

static bool is_peer(const bt_rendezvous *own, int other)
{
    const int distance = (other - own->index + own->size) % own->size;
    if (own->peers == BT_PEERS_MIRROR)
        return other == own->size - 1 - own->index;
    return own->peers == BT_PEERS_ALL || distance == 1 || distance == own->size - 1;
}

/* Warms up the point-to-point connections. NCCL would make them at their first use, whatever
 * NCCL_RUNTIME_CONNECT says, and so allocate after memory was planned. */
static bt_fault connect_peers(const bt_rendezvous *rendezvous, ncclComm_t communicator)
{
    char *bytes;
    if (cudaMalloc((void **)&bytes, (size_t)rendezvous->size + 1) != cudaSuccess)
        return cudaGetErrorString(cudaGetLastError());
    ncclResult_t result = ncclGroupStart();
    for (int peer = 0; peer < rendezvous->size && result == ncclSuccess; peer++) {
        if (!is_peer(rendezvous, peer))
            continue;
        result = ncclSend(bytes + rendezvous->size, 1, ncclChar, peer, communicator, NULL);
        if (result == ncclSuccess)
            result = ncclRecv(bytes + peer, 1, ncclChar, peer, communicator, NULL);
    }
    bt_fault fault = end_group(result);
    cudaError_t finished = fault ? cudaSuccess : cudaStreamSynchronize(NULL);
    cudaFree(bytes);
    return finished == cudaSuccess ? fault : cudaGetErrorString(finished);
}

static bt_fault make_unique_id(bt_rendezvous *rendezvous)
{
    set_defaults();
    ncclUniqueId id = {0};
    bt_fault fault = fault_of(ncclGetUniqueId(&id));
    memcpy(rendezvous->unique_id, &id, sizeof id);
    return fault;
}

static bt_fault open_comm(const bt_rendezvous *rendezvous, void **comm)
{
    if (rendezvous->size == 1)
        return NULL;
    set_defaults();
    ncclUniqueId id;
    memcpy(&id, rendezvous->unique_id, sizeof id);
    ncclComm_t communicator = NULL;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    /* The SMs that a GEMM's clusters leave are in pairs, where NCCL's clusters of four would not
     * fit. */
    if (rendezvous->sms > 0) {
        config.maxCTAs = rendezvous->sms;
        config.cgaClusterSize = 2;
    }
    bt_fault fault = fault_of(
        ncclCommInitRankConfig(&communicator, rendezvous->size, id, rendezvous->index, &config));
    *comm = fault ? NULL : communicator;
    return fault || rendezvous->peers == BT_PEERS_NONE ? fault
                                                       : connect_peers(rendezvous, communicator);
}

static bt_fault asynchronous_fault(void *comm)
{
    ncclResult_t state = ncclSuccess, asked = ncclCommGetAsyncError(comm, &state);
    return fault_of(asked != ncclSuccess ? asked : state == ncclInProgress ? ncclSuccess : state);
}

static void close_comm(void *comm)
{
    ncclCommAbort(comm);
}

static bt_fault all_reduce(void *comm, const bt_launch *launch, bt_real type, const void *part,
                           void *sum, int64_t count)
{
    return fault_of(
        ncclAllReduce(part, sum, (size_t)count, type_of(type), ncclSum, comm, launch->stream));
}

static bt_fault reduce_scatter(void *comm, const bt_launch *launch, bt_real type, const void *parts,
                               void *sum, int64_t count)
{
    return fault_of(
        ncclReduceScatter(parts, sum, (size_t)count, type_of(type), ncclSum, comm, launch->stream));
}

static bt_fault all_gather(void *comm, const bt_launch *launch, const void *part, void *parts,
                           size_t bytes)
{
    return fault_of(ncclAllGather(part, parts, bytes, ncclChar, comm, launch->stream));
}

static bt_fault all_to_all(void *comm, const bt_launch *launch, const void *outgoing,
                           void *incoming, size_t bytes)
{
    int size = 0;
    ncclResult_t result = ncclGroupStart();
    if (result == ncclSuccess)
        result = ncclCommCount(comm, &size);
    for (int peer = 0; peer < size && result == ncclSuccess; peer++) {
        size_t at = (size_t)peer * bytes;
        result = ncclSend((const char *)outgoing + at, bytes, ncclChar, peer, comm, launch->stream);
        if (result == ncclSuccess)
            result = ncclRecv((char *)incoming + at, bytes, ncclChar, peer, comm, launch->stream);
    }
    return end_group(result);
}

static bt_fault send_recv(void *comm, const bt_launch *launch, const bt_transfer *transfers,
                          int count)
{
    ncclResult_t result = ncclGroupStart();
    for (const bt_transfer *t = transfers; t < transfers + count && result == ncclSuccess; t++)
        result = t->sends ? ncclSend(t->data, t->bytes, ncclChar, t->peer, comm, launch->stream)
                          : ncclRecv(t->data, t->bytes, ncclChar, t->peer, comm, launch->stream);
    return end_group(result);
}

static bt_fault exchange_counts(void *comm, const bt_launch *launch, const int32_t *outgoing,
                                int32_t *incoming, int32_t *on_host)
{
    int size = 0;
    bt_fault fault = fault_of(ncclCommCount(comm, &size));
    if (fault || (fault = all_to_all(comm, launch, outgoing, incoming, sizeof *outgoing)))
        return fault;
    /* A copy to pageable memory would wait too, but would keep other threads out of CUDA. */
    cudaError_t result = cudaStreamSynchronize(launch->stream);
    for (size_t side = 0; side < 2 && result == cudaSuccess; side++)
        result =
            cudaMemcpyAsync(on_host + side * (size_t)size, side ? incoming : outgoing,
                            (size_t)size * sizeof *on_host, cudaMemcpyDeviceToHost, launch->stream);
    if (result == cudaSuccess)
        result = cudaStreamSynchronize(launch->stream);
    return result == cudaSuccess ? NULL : cudaGetErrorString(result);
}

static bt_fault all_to_all_rows(void *comm, const bt_launch *launch, const void *outgoing,
                                const int32_t *sent, void *incoming, const int32_t *received,
                                size_t row_bytes)
{
    int size = 0;
    const char *from = outgoing;
    char *to = incoming;
    ncclResult_t result = ncclGroupStart();
    if (result == ncclSuccess)
        result = ncclCommCount(comm, &size);
    for (int peer = 0; peer < size && result == ncclSuccess; peer++) {
        const size_t out = (size_t)sent[peer] * row_bytes, in = (size_t)received[peer] * row_bytes;
        if (out > 0)
            result = ncclSend(from, out, ncclChar, peer, comm, launch->stream);
        if (in > 0 && result == ncclSuccess)
            result = ncclRecv(to, in, ncclChar, peer, comm, launch->stream);
        from += out;
        to += in;
    }
    return end_group(result);
}

static bt_fault group_begin(void *comm)
{
    (void)comm;
    return fault_of(ncclGroupStart());
}

static bt_fault group_end(void *comm)
{
    (void)comm;
    return end_group(ncclSuccess);
}

const bt_transport bt_nccl_transport = {
    "NCCL",          make_unique_id, open_comm,  close_comm,         all_reduce,
    reduce_scatter,  all_gather,     all_to_all, send_recv,          exchange_counts,
    all_to_all_rows, group_begin,    group_end,  asynchronous_fault, orders_communicators,
};
