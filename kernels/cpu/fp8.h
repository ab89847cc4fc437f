/* What a GEMM needs of fp8. */
#ifndef BT_KERNELS_CPU_FP8_H
#define BT_KERNELS_CPU_FP8_H

#include "kernels/cpu/vector.h"

/* The same GEMM over scaled copies of its fp8 operands, in the workspace. They are exact. */
bt_gemm_args ISA(widen_operands)(const bt_gemm_args *args, const bt_launch *launch);

/* The greatest magnitude, or NaN if there is one. */
float ISA(greatest_magnitude)(reals x, int64_t count, const bt_launch *launch);

#endif
