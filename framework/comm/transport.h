/* What a way of moving device memory between ranks provides. */
#ifndef BT_COMM_TRANSPORT_H
#define BT_COMM_TRANSPORT_H

#include "kernels/launch.h"

enum { BT_MEETING_BYTES = 128 };

typedef struct {
    const char *name;

    /* The first rank makes a meeting point, and every rank opens a link with a copy of it. */
    bt_fault (*invite)(char meeting[BT_MEETING_BYTES]);
    bt_fault (*open)(const char meeting[BT_MEETING_BYTES], int rank, int size, void **link);
    void (*close)(void *link); /* never waits for the other ranks */

    /* Every rank gets the same bits. `sum` may be `part`. */
    bt_fault (*all_reduce)(void *link, const bt_launch *launch, const float *part, float *sum,
                           int64_t count);
} bt_transport;

extern const bt_transport bt_mpi_transport;

#endif
