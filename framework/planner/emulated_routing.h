/* The choices that reach the busiest rank of an expert group, which the emulator has no other ranks
 * to make. */
#ifndef BT_PLANNER_EMULATED_ROUTING_H
#define BT_PLANNER_EMULATED_ROUTING_H

#include "ops/call.h"

typedef struct {
    BT_ARRAY(struct bt_made_up_choices {
        int64_t key[4];
        bt_tensor choices;
    })
    tables;
} bt_emulated_routing;

/* If the node reads other ranks' choices or counts, gives the call made-up ones. */
bt_status bt_emulated_routing_apply(bt_emulated_routing *routing, bt_device *device, bt_call *call,
                                    bt_error *err);
void bt_emulated_routing_release(bt_emulated_routing *routing);

#endif
