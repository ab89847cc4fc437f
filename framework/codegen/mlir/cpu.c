/* A generated CPU kernel walks a row once for each reduction and once more for its outputs. It
 * recomputes what it needs each time, from inputs that are by then in the cache. */
#include "codegen/mlir/writer.h"

enum { LANES_MAX = 16, PARTS_MAX = 128, PART_ELEMENTS_MIN = 8192 };

bt_tiling bt_cpu_tiling(const bt_region *region)
{
    int64_t parts = bt_ceil_div(region->rows * region->columns, PART_ELEMENTS_MIN);
    int64_t most = bt_region_sums_rows(region) ? bt_ceil_div(region->rows, 16) : region->rows;
    return (bt_tiling){
        .rows = region->rows,
        .parts = BT_MIN(BT_MIN(parts, most), PARTS_MAX),
        .lanes = (int)BT_MIN(region->columns & -region->columns, LANES_MAX),
    };
}

static bt_ssa reduce_row(bt_writer *w, const bt_step *step)
{
    bt_ssa identity = bt_reduce_identity(w, step->function);
    bt_spot spot = {.column = ++w->last};
    bt_ssa so_far = ++w->last;
    bt_ssa reduced = bt_define(
        w, "scf.for $ = %%zero to %%columns step %%lanes iter_args($ = $) -> !real : i64 {",
        spot.column, so_far, identity);
    bt_ssa x = bt_write_step(w, &spot, step->operands[0]);
    bt_say(w, "  scf.yield $ : !real\n  }", bt_write_function(w, step->function, so_far, x, 0));
    return bt_splat(w, bt_reduce_lanes(w, step->function, reduced));
}

static bt_ssa begin_columns(bt_writer *w)
{
    bt_say(w, "  scf.for $ = %%zero to %%columns step %%lanes : i64 {", ++w->last);
    return w->last;
}

/* With no spot, clears the part's sums. */
static void add_to_sums(bt_writer *w, bt_spot *spot, bt_ssa part, bt_ssa column)
{
    for (int i = 0; i < w->region->output_count; i++) {
        if (w->region->outputs[i].span != BT_PER_COLUMN)
            continue;
        bt_ssa at = bt_index_at(w, part, w->region->columns, column), sum = bt_real_number(w, 0);
        if (spot) {
            sum = bt_write_load(w, BT_GENERATED_INPUTS + i, BT_F32, at, false);
            bt_ssa x = bt_write_step(w, spot, w->region->outputs[i].step);
            sum = bt_write_function(w, BT_FUNCTION_ADD, sum, x, 0);
        }
        bt_write_store(w, BT_GENERATED_INPUTS + i, BT_F32, at, false, sum);
    }
}

static void write_row(bt_writer *w, bt_ssa part)
{
    const bt_region *r = w->region;
    for (bt_step_id id = 1; id <= r->formula.count; id++) {
        const bt_step *step = &r->formula.steps[id];
        if (step->kind == BT_STEP_REDUCE)
            w->fixed[id] = reduce_row(w, step);
        else if (!step->varies)
            bt_write_step(w, NULL, id);
    }
    bt_spot spot = {.column = begin_columns(w)};
    /* An output may lie where an input does. */
    for (int i = 0; i < r->input_count; i++)
        bt_write_step(w, &spot, r->inputs[i].step);
    add_to_sums(w, &spot, part, spot.column);
    bt_write_outputs(w, &spot, BT_PER_ELEMENT);
    bt_say(w, "  }");
    bt_write_outputs(w, NULL, BT_PER_ROW);
}

void bt_write_cpu_kernel(bt_writer *w)
{
    bt_ssa part = ++w->last;
    bt_say(w, "llvm.func @kernel(%%tensors: !llvm.ptr, $: i64, %%first: i64, %%end: i64) {", part);
    bt_say(w, "  %%zero = arith.constant 0 : i64\n  %%one = arith.constant 1 : i64");
    bt_say(w, "  %%columns = arith.constant %lld : i64", (long long)w->region->columns);
    bt_say(w, "  %%lanes = arith.constant %d : i64", w->tiling.lanes);
    for (int i = 0; i < BT_GENERATED_TENSORS; i++) {
        if (i < BT_GENERATED_INPUTS ? i >= w->region->input_count
                                    : i - BT_GENERATED_INPUTS >= w->region->output_count)
            continue;
        bt_ssa slot = bt_define(
            w, "llvm.getelementptr %%tensors[%d] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr", i);
        bt_say(w, "  %%t%d = llvm.load $ : !llvm.ptr -> !llvm.ptr", i, slot);
    }
    if (bt_region_sums_rows(w->region)) {
        add_to_sums(w, NULL, part, begin_columns(w));
        bt_say(w, "  }");
    }
    w->row = ++w->last;
    bt_say(w, "  scf.for $ = %%first to %%end step %%one : i64 {", w->row);
    write_row(w, part);
    bt_say(w, "  }\n  llvm.return\n}");
}
