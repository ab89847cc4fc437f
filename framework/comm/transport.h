/* A transport: the collectives and point-to-point transfers that NCCL and MPI each provide. */
#ifndef BT_COMM_TRANSPORT_H
#define BT_COMM_TRANSPORT_H

#include "kernels/launch.h"

/* A group's rendezvous: its first rank makes the unique id, and each member opens its communicator
 * with a copy. */
typedef struct {
    char unique_id[128];
    int first_rank, index, size;
    int sms; /* the most that its collectives take, or 0 for no limit */
    enum {
        BT_PEERS_NONE,
        BT_PEERS_NEIGHBOURS,
        BT_PEERS_MIRROR,
        BT_PEERS_ALL
    } peers; /* of its sends and receives */
} bt_rendezvous;

typedef struct {
    int peer; /* its index in the group */
    bool sends;
    void *data;
    size_t bytes;
} bt_transfer;

enum { BT_TRANSFERS_MAX = 4 };

/* Reductions give every rank the same bits. `count` and `bytes` are those of one rank's part. */
typedef struct {
    const char *name;

    bt_fault (*make_unique_id)(bt_rendezvous *rendezvous);
    /* Every rank of the world calls it at once, each for its own group, even one of size 1.
     * It makes every connection, so that no collective allocates after memory was planned. */
    bt_fault (*open)(const bt_rendezvous *rendezvous, void **comm);
    void (*close)(void *comm); /* never waits for the other ranks */

    /* `sum` may be `part`. */
    bt_fault (*all_reduce)(void *comm, const bt_launch *launch, bt_real type, const void *part,
                           void *sum, int64_t count);
    bt_fault (*reduce_scatter)(void *comm, const bt_launch *launch, bt_real type, const void *parts,
                               void *sum, int64_t count);
    /* `part` may be in its own place within `parts`. */
    bt_fault (*all_gather)(void *comm, const bt_launch *launch, const void *part, void *parts,
                           size_t bytes);
    bt_fault (*all_to_all)(void *comm, const bt_launch *launch, const void *outgoing,
                           void *incoming, size_t bytes);
    /* Grouped sends and receives: they progress together, so that no order among them can
     * deadlock. */
    bt_fault (*send_recv)(void *comm, const bt_launch *launch, const bt_transfer *transfers,
                          int count);

    /* Exchanges a count with each rank. `outgoing` and `incoming` are in the device's memory. It
     * waits for the stream, and leaves both in `on_host`, one after the other. */
    bt_fault (*exchange_counts)(void *comm, const bt_launch *launch, const int32_t *outgoing,
                                int32_t *incoming, int32_t *on_host);
    /* An all-to-all of so many rows to and from each rank. The counts are in the host's memory. */
    bt_fault (*all_to_all_rows)(void *comm, const bt_launch *launch, const void *outgoing,
                                const int32_t *sent, void *incoming, const int32_t *received,
                                size_t row_bytes);

    /* Collectives of one communicator between these two are launched as one. They may nest. */
    bt_fault (*group_begin)(void *comm);
    bt_fault (*group_end)(void *comm);

    /* The remaining two are NULL for a transport whose calls block. */

    /* The asynchronous error of a queued collective, if any. Any thread may ask. */
    bt_fault (*asynchronous_fault)(void *comm);
    /* Whether collectives of different communicators may be in flight at once without deadlock. */
    bool (*orders_communicators)(void);
} bt_transport;

extern const bt_transport bt_mpi_transport;

#endif
