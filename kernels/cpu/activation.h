/* Activations over a run of elements, for their own kernels and for a product's epilogue. */
#ifndef BT_KERNELS_CPU_ACTIVATION_H
#define BT_KERNELS_CPU_ACTIVATION_H

#include "kernels/cpu/vector.h"

/* `count` is that of y, or of dy. With SwiGLU, x and dx are twice as long. */
void ISA(activate)(bt_activate function, reals x, reals y, int64_t count);
void ISA(differentiate)(bt_activate function, reals dy, reals x, reals dx, int64_t count);

static inline int64_t inputs_per_output(bt_activate function)
{
    return function == BT_ACTIVATE_SWIGLU ? 2 : 1;
}

#endif
