/* The world: all ranks of a job, and the small host messages by which they stay in step. A process
 * that no MPI launcher started is a world of one, and never starts MPI. */
#ifndef BT_COMM_WORLD_H
#define BT_COMM_WORLD_H

#include <stdbool.h>
#include <stddef.h>

#include "base/error.h"

typedef struct {
    int rank, size;
    int node_rank, node_size; /* among the ranks that share this machine */
    bool uses_mpi;
    bool failure_is_shared; /* every rank holds the same error, so none is left waiting */
} bt_world;

#define BT_WORLD_OF_ONE ((bt_world){.size = 1, .node_size = 1})

void bt_world_join(bt_world *world);

/* Refuses a world of another size than the one that was launched. A launcher that does not suit
 * the MPI library starts each rank as rank 0 of 1, so check before touching any file. */
bt_status bt_world_check_size(bt_world *world, bt_error *err);

typedef struct {
    char text[96];
} bt_mpi_name;

/* Such as "Open MPI v5.0.7" or "MPICH Version: 4.3.0". It does not start MPI. */
bt_mpi_name bt_mpi_library(void);

/* Finalises MPI. After a failure that only this rank knows of, aborts the other ranks too. */
void bt_world_leave(const bt_world *world, bool failed, int exit_status);

/* The remaining functions are collective: every rank calls them, in the same order. */

/* BT_OK if every rank passed BT_OK. Otherwise each gets the error of the first that failed. */
bt_status bt_world_agree(bt_world *world, bt_status status, bt_error *err);

/* Evaluates `call` on the first rank alone, and gives every rank its status. */
#define BT_ON_FIRST_RANK(world, err, call)                                                         \
    bt_world_agree((world), (world)->rank == 0 ? (call) : BT_OK, (err))

void bt_world_broadcast(const bt_world *world, int root, void *bytes, size_t size);

/* `all` gets each rank's `size` bytes in rank order. */
void bt_world_gather(const bt_world *world, const void *mine, void *all, size_t size);

/* The same among the ranks of this machine, in the order of node_rank. */
void bt_world_gather_on_node(const bt_world *world, const void *mine, void *all, size_t size);

/* Hands each rank's text to `take` on the first rank, in rank order. Only that rank can fail. */
typedef bt_status bt_text_taker(void *context, const char *text, bt_error *err);
bt_status bt_world_collect(const bt_world *world, const char *mine, bt_text_taker *take,
                           void *context, bt_error *err);

double bt_world_sum(const bt_world *world, double number);
void bt_world_sum_each(const bt_world *world, double *numbers, size_t count);
double bt_world_minimum(const bt_world *world, double number);

#endif
