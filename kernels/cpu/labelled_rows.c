#include "kernels/cpu/isa.h"

bt_fault ISA(compact_rows)(const bt_compact_rows_args *args, const bt_launch *launch)
{
    (void)launch;
    int32_t labelled = 0;
    for (int32_t row = 0; row < args->rows; row++) {
        args->sources[row] = args->places[row] = args->compact_targets[row] = -1;
        if (args->targets[row] < 0)
            continue;
        args->sources[labelled] = row;
        args->compact_targets[labelled] = args->targets[row];
        args->places[row] = labelled++;
    }
    int32_t *bounds = args->bounds;
    for (int64_t first = 0; first < args->rows; first += args->chunk_rows) {
        *bounds++ = 0;
        *bounds++ = bt_labelled_in_chunk(args, labelled, first);
    }
    return NULL;
}

bt_fault ISA(bounded_gemm)(const bt_bounded_gemm_args *args, const bt_launch *launch)
{
    bt_gemm_args gemm = args->gemm;
    *(args->of_k ? &gemm.k : &gemm.m) = args->bounds[1];
    return ISA(gemm)(&gemm, launch);
}
