/* The ranks of a job: how they are started, stopped and waited for. */
#ifndef BT_COORDINATOR_LAUNCHERS_RANKS_H
#define BT_COORDINATOR_LAUNCHERS_RANKS_H

#include <stdint.h>

#include "coordinator/job/process.h"

typedef enum {
    BT_ORDER_RUN,
    BT_ORDER_STOP, /* after a checkpoint */
    BT_ORDER_KILL,
} bt_order;

/* Adds the start of a command that runs this many ranks under the mpirun on the PATH, be it Open
 * MPI's or MPICH's. `per_node` is 0 for ranks on this machine. */
void bt_ranks_add_mpirun(bt_strings *command, int64_t ranks, int64_t per_node);
void bt_ranks_add_worker(bt_strings *command, const char *spec_path);

/* The command that trains a spec on this machine, to which the worker's flags may be added. */
void bt_ranks_command(bt_strings *command, int64_t ranks, const char *spec_path);

/* Blocks TERM, INT, HUP and USR1. bt_ranks_await_signal() and bt_ranks_run() then receive them. */
void bt_ranks_hold_signals(void);

/* Sleeps for a moment, and gives the signal that cut the sleep short, or 0. */
int bt_ranks_await_signal(void);

typedef struct {
    bt_order (*ask)(void *context); /* called often, unless it is NULL */
    void *context;
    int signal; /* set to the last signal received */
    int output; /* a descriptor for the ranks' standard output, or 0 for this process's */
} bt_ranks_control;

/* Runs a command to its end and gives a BT_EXIT status. A blocked signal makes the ranks checkpoint
 * and stop, and a second INT kills them. `ask` can order either. */
bt_status bt_ranks_run(const bt_strings *command, bt_ranks_control *control, int *exit_status,
                       bt_error *err);

#endif
