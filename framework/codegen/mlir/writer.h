/* What the writers of CPU and GPU kernels share. In the text !real is a vector of fp32, !bits one
 * of i32 and !mask one of i1. Indices are i64, and the tensors are %t0, %t1 and so on. */
#ifndef BT_CODEGEN_MLIR_WRITER_H
#define BT_CODEGEN_MLIR_WRITER_H

#include <stdio.h>

#include "codegen/region.h"

/* The N of a value %vN, from 1. */
typedef int bt_ssa;

typedef struct {
    FILE *file;
    const bt_region *region;
    bt_tiling tiling;
    bool gpu;
    bt_ssa last;
    bt_ssa row;                 /* the index of the one at hand */
    bt_ssa fixed[BT_STEPS_MAX]; /* its steps that do not vary */
} bt_writer;

/* A vector of the row, with those of its varying steps that are written so far. */
typedef struct {
    bt_ssa column;
    bt_ssa steps[BT_STEPS_MAX];
} bt_spot;

/* In both formats, $ stands for a bt_ssa. The first writes "%vN = " before the line. */
bt_ssa bt_define(bt_writer *w, const char *format, ...);
void bt_say(bt_writer *w, const char *format, ...);

bt_ssa bt_index(bt_writer *w, int64_t number);
bt_ssa bt_index_at(bt_writer *w, bt_ssa major, int64_t stride, bt_ssa minor);
bt_ssa bt_real_number(bt_writer *w, double number);
bt_ssa bt_splat(bt_writer *w, bt_ssa f32);

/* The function of !real values. */
bt_ssa bt_write_function(bt_writer *w, bt_function function, bt_ssa a, bt_ssa b, bt_ssa c);

/* A reduction starts from its identity, and ends by combining a vector's lanes into an f32. */
bt_ssa bt_reduce_identity(bt_writer *w, bt_function function);
bt_ssa bt_reduce_lanes(bt_writer *w, bt_function function, bt_ssa x);

/* Writes the step and its operands, unless they are written already. Reductions must be. The spot
 * may be NULL for a step that does not vary. */
bt_ssa bt_write_step(bt_writer *w, bt_spot *spot, bt_step_id id);

/* Load or store a vector of the tensor, from that element on. Outputs count on from the last
 * input. */
bt_ssa bt_write_load(bt_writer *w, int tensor, bt_dtype dtype, bt_ssa index, bool one_number);
void bt_write_store(bt_writer *w, int tensor, bt_dtype dtype, bt_ssa index, bool one_number,
                    bt_ssa x);

/* Stores the outputs of that span: BT_PER_ELEMENT or BT_PER_ROW. */
void bt_write_outputs(bt_writer *w, bt_spot *spot, bt_tensor_span span);

bool bt_region_reduces(const bt_region *region);
bool bt_region_sums_rows(const bt_region *region);

bt_tiling bt_cpu_tiling(const bt_region *region);
void bt_write_cpu_kernel(bt_writer *w);
bt_tiling bt_gpu_tiling(const bt_region *region);
void bt_write_gpu_kernel(bt_writer *w);

#endif
