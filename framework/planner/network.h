/* How long a collective takes, by its size and by where its group's ranks are. */
#ifndef BT_PLANNER_NETWORK_H
#define BT_PLANNER_NETWORK_H

#include "planner/messages.h"
#include "spec/gpus.h"

typedef struct {
    struct bt_group_links {
        int ranks, per_node;
        double link_rate, network_rate;   /* the bytes/s that a rank reaches */
        const bt_collective_table *table; /* the site's for the likest group, or NULL */
        double least_correction;          /* that the table makes to any time; 1 without one */
    } groups[BT_AXIS_COUNT];
} bt_network;

/* Gives a machine the bandwidths that its tables show. */
void bt_network_take_rates(bt_machine *machine);

/* The ranks fill one node after another. Every group of an axis is taken to lie as the first. */
bt_network bt_network_of(const bt_machine *machine, const bt_mesh *mesh, int ranks_per_node);

/* `sent` is the bytes that a rank sends in it. */
double bt_collective_seconds(const bt_network *network, bt_message_kind kind, bt_axis axis,
                             double sent);

/* No collectives that send so much in all take less. */
double bt_bandwidth_seconds(const bt_network *network, bt_axis axis, double sent);

#endif
