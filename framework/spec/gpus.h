/* The GPUs that plans know. */
#ifndef BT_SPEC_GPUS_H
#define BT_SPEC_GPUS_H

typedef struct {
    const char *name;
    double memory_bytes;
    /* From the maker's data sheets, and 0 where unknown, as for a CPU: dense bf16 FLOP/s, and
     * bytes/s of memory and of the link between the GPUs of a node, one way. */
    double flops, memory_rate, link_rate;
    double network_rate; /* of each GPU to other nodes, one way; the planner sets it */
} bt_machine;

/* By a cluster's name for it, or the driver's. NULL if it is not known. Whole names are compared,
 * since gh200 is no h200, and a MIG slice is not its card. Case, the choice of separator and the
 * words NVIDIA, GeForce and Tesla do not count. */
const bt_machine *bt_gpu_named(const char *type);

typedef struct {
    char text[256];
} bt_gpu_list;

bt_gpu_list bt_gpu_names(void); /* between commas */

#endif
