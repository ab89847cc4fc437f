/* The GPUs that plans know. */
#ifndef BT_SPEC_GPUS_H
#define BT_SPEC_GPUS_H

#include <stdbool.h>

typedef enum {
    BT_TIMED_ALL_REDUCE,
    BT_TIMED_REDUCE_SCATTER,
    BT_TIMED_ALL_GATHER,
    BT_TIMED_ALL_TO_ALL,
    BT_TIMED_SEND,
    BT_TIMED_COUNT,
} bt_timed_collective;

enum { BT_TIMED_SIZES_MAX = 40 };

/* Measured times of a group of `ranks` that is spread evenly over `nodes`. */
typedef struct {
    int ranks, nodes, sizes;
    double bytes[BT_TIMED_SIZES_MAX]; /* of the whole buffer, as nccl-tests counts it; rising */
    double microseconds[BT_TIMED_COUNT][BT_TIMED_SIZES_MAX]; /* 0 for a collective without times */
} bt_collective_table;

typedef struct {
    const bt_collective_table *items;
    int count;
} bt_collective_tables;

typedef struct {
    const char *name;
    double memory_bytes;
    /* From the maker's data sheets, and 0 where unknown, as for a CPU: dense bf16 FLOP/s, and
     * bytes/s of memory and of the link between the GPUs of a node, one way. */
    double flops, memory_rate, link_rate;
    double network_rate; /* of each GPU to other nodes, one way; the planner sets it */

    /* From a site's hardware.yaml, and otherwise 0. */
    double measured_flops, measured_memory_rate; /* of a large GEMM, and of a large copy */
    bool peak_is_unknown;                        /* so `flops` is only the measured rate */
    int gpus_per_node;
    /* Each is all of the entry's tables, or none where the spec gives that bandwidth. */
    bt_collective_tables within_node, across_nodes;
} bt_machine;

/* By a cluster's name for it, or the driver's. NULL if it is not known. Whole names are compared,
 * since gh200 is no h200, and a MIG slice is not its card. Case, the choice of separator and the
 * words NVIDIA, GeForce and Tesla do not count. */
const bt_machine *bt_gpu_named(const char *type);

typedef struct {
    char text[256];
} bt_gpu_name;

/* "NVIDIA A100-SXM4-40GB" and "nvidia_a100_sxm4_40gb" both give "a100-sxm4-40gb". */
bt_gpu_name bt_gpu_plain_name(const char *type);

bt_gpu_name bt_gpu_names(void); /* of all that are known, between commas */

#endif
