/* Activations over a run of elements, for their own kernels and for a GEMM's epilogue. */
#ifndef BT_KERNELS_CPU_ACTIVATION_H
#define BT_KERNELS_CPU_ACTIVATION_H

#include "kernels/cpu/vector.h"

/* `count` is that of y, or of dy. With a gated function, x and dx are twice as long. */
void ISA(activate)(bt_activate function, float limit, reals x, reals y, int64_t count);
void ISA(differentiate)(bt_activate function, float limit, reals dy, reals x, reals dx,
                        int64_t count);

#endif
