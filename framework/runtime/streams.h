/* Launches a program's nodes on their streams, and waits for each collective where the scheduler
 * said to. */
#ifndef BT_RUNTIME_STREAMS_H
#define BT_RUNTIME_STREAMS_H

#include "ops/call.h"

typedef struct {
    const bt_device *device;
    const bt_groups *groups; /* or NULL */
    const bt_call *calls;    /* by node */
    void *own_stream;        /* or NULL: where a program of collectives alone runs them */
    int outside_sms;         /* that collectives outside the program hold */
    void *ready;             /* the event that a collective waits for */
    struct bt_launched {
        size_t node; /* the first of a bucket */
        void *event;
    } * launched; /* off the compute stream, in this segment */
    size_t capacity, count, ran;
    size_t oldest[BT_STREAM_COUNT]; /* where in `launched` each stream's unawaited ones start */
    int sms[BT_STREAM_COUNT];       /* that those hold */
    bool left_sms;                  /* the last kernel did */
} bt_streams;

/* All but the calls, which the caller sets before the first launch. */
bool bt_streams_init(bt_streams *streams, const bt_graph *g, const bt_device *device,
                     const bt_groups *groups);
void bt_streams_release(bt_streams *streams);

/* Launches the node, or the whole bucket that it starts. */
bt_fault bt_streams_launch(bt_streams *streams, size_t node);

/* Waits for all that is in flight. Every segment ends with it. */
bt_fault bt_streams_join(bt_streams *streams);

/* The device's stream, or NULL where collectives cannot overlap compute. */
void *bt_comm_stream(const bt_device *device, const bt_groups *groups, bt_stream_id stream);

#endif
