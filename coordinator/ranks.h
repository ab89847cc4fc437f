/* The ranks of one job on this machine: how they are started, stopped and waited for. */
#ifndef BT_COORDINATOR_RANKS_H
#define BT_COORDINATOR_RANKS_H

#include <stdint.h>

#include "coordinator/process.h"

typedef enum {
    BT_ORDER_RUN,
    BT_ORDER_STOP, /* after a checkpoint */
    BT_ORDER_KILL,
} bt_order;

/* The command that trains a spec, to which the worker's flags may be added. */
void bt_ranks_command(bt_strings *command, int64_t ranks, const char *spec_path);

/* Runs such a command to its end and gives an exit status of ours. TERM, INT, HUP and USR1 stop
 * the ranks, and a second INT kills them. So do the orders of `ask`, if it is not NULL. */
bt_status bt_ranks_run(const bt_strings *command, bt_order (*ask)(const void *context),
                       const void *context, int *exit_status, bt_error *err);

#endif
