/* A simulated step: one rank's real programs, run on the mock device. */
#ifndef BT_PLANNER_SIMULATED_STEP_H
#define BT_PLANNER_SIMULATED_STEP_H

#include "planner/mock_device.h"
#include "train/plan.h"

typedef struct {
    bt_memory memory;
    size_t memory_bytes; /* all that the allocator holds */
    bt_messages messages;
    size_t first_of_update;     /* the messages before it are of the forward and backward passes */
    double sent[BT_AXIS_COUNT]; /* bytes */
    int64_t micro_batches;
    double flops;       /* of the compute-bound ops */
    double bytes_moved; /* by the memory-bound ops */
    double bubble;
    double offload_exposed_bytes; /* that the update waits for */
} bt_simulated_step;

/* Adds so many runs of the node to the work that bounds it. */
void bt_count_node(const bt_graph *g, const bt_node *node, double runs, double *flops,
                   double *bytes_moved);

/* Nothing in the spec may be left to `auto`. `threads` are those of a CPU rank. The caller frees
 * the messages either way. */
bt_status bt_simulate_step(const bt_spec *spec, bt_mesh mesh, int threads, bt_simulated_step *out,
                           bt_error *err);

/* The deadlock check: matches all ranks' messages, with every call blocking until its partners have
 * made theirs. Fails, naming a rank, if partners disagree or would deadlock. */
bt_status bt_check_messages(bt_mesh mesh, const bt_messages *by_rank, bt_error *err);

/* Simulates a step on every rank of the mesh, and checks their messages for deadlock. */
bt_status bt_check_layout(const bt_spec *spec, bt_mesh mesh, bt_error *err);

#endif
