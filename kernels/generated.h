/* Launching a kernel that the compiler made. It works on rows of a width that is built into it. */
#ifndef BT_KERNELS_GENERATED_H
#define BT_KERNELS_GENERATED_H

#include "kernels/launch.h"

enum { BT_GENERATED_INPUTS = 8, BT_GENERATED_OUTPUTS = 5 };
enum { BT_GENERATED_TENSORS = BT_GENERATED_INPUTS + BT_GENERATED_OUTPUTS };

/* The rows are split into parts, and a sum over the rows comes back as a row for each part. */
typedef struct {
    int64_t rows, parts;
    int lanes;                   /* neighbouring elements that are one vector */
    int row_threads, block_rows; /* on a GPU, a block's two sides */
    int vectors, tiles;          /* and a thread's vectors of a row, and a row's blocks */
} bt_tiling;

/* Each tensor is aligned to 16 bytes. On a GPU the kernel takes the tensors, the rows and the
 * parts; on the CPU it is a bt_cpu_entry. */
typedef struct {
    void *entry;
    bt_tiling tiling;
    void *tensors[BT_GENERATED_TENSORS];
} bt_generated_args;

typedef void bt_cpu_entry(void *const *tensors, int64_t part, int64_t first_row, int64_t end_row);

#endif
