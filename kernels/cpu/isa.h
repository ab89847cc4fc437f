/* The kernels in this folder are compiled once for each instruction set, under a name of its own.
 */
#ifndef BT_KERNELS_CPU_ISA_H
#define BT_KERNELS_CPU_ISA_H

#include <omp.h>

#include "kernels/kernels.h"

#ifndef BT_ISA
#define BT_ISA portable
#endif

#define PASTE_NAME(isa, name) bt_##isa##_##name
#define NAME_IN(isa, name) PASTE_NAME(isa, name)
#define ISA(name) NAME_IN(BT_ISA, name)

#define BT_KERNEL(name) bt_fault ISA(name)(const bt_##name##_args *args, const bt_launch *launch);
#include "kernels/kernels.def"
#undef BT_KERNEL

/* All threads or one: OpenMP ends the threads that a smaller team leaves out. */
static inline int threads_for(const bt_launch *launch, int64_t elements)
{
    return elements >= 8192 ? launch->workers : 1;
}

/* Each thread has a buffer of this size, and one more is shared. */
enum { SCRATCH_FLOATS = 1 << 20 };

static inline float *shared_scratch(const bt_launch *launch)
{
    return launch->scratch;
}

static inline void *thread_scratch(const bt_launch *launch)
{
    return shared_scratch(launch) + (omp_get_thread_num() + 1L) * SCRATCH_FLOATS;
}

static inline int64_t lesser(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t greater(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

#endif
