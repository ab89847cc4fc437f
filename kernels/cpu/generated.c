#include "kernels/cpu/isa.h"

bt_fault ISA(generated)(const bt_generated_args *args, const bt_launch *launch)
{
    const int64_t rows = args->tiling.rows, parts = args->tiling.parts;
    bt_cpu_entry *entry = (bt_cpu_entry *)args->entry;
#pragma omp parallel for num_threads(parts > 1 ? launch->workers : 1)
    for (int64_t part = 0; part < parts; part++)
        entry(args->tensors, part, rows * part / parts, rows * (part + 1) / parts);
    return NULL;
}
