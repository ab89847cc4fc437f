/* What the GEMMs need of fp8. */
#ifndef BT_KERNELS_CPU_FP8_H
#define BT_KERNELS_CPU_FP8_H

#include "kernels/cpu/vector.h"

/* The same GEMM over scaled copies of its fp8 operands, in the workspace. They are exact. */
bt_gemm_args ISA(widen_operands)(const bt_gemm_args *args, const bt_launch *launch);

/* The greatest magnitude, or NaN if there is one. */
float ISA(greatest_magnitude)(reals x, int64_t count, const bt_launch *launch);

/* The first `count` rows of the copies. Row i is row sources[i] / repeats of the matrix, or zeros
 * where that source is negative. Without `sources` it is row i. */
typedef struct {
    int64_t count;
    const int32_t *sources;
    int64_t repeats;
} row_order;

/* Takes the amax of those rows, whatever args->maximum says. */
void ISA(quantize_in_order)(const bt_quantize_args *args, row_order order, const bt_launch *launch);

#endif
