#include "codegen/mlir/kernel.h"

#include <stdlib.h>

#include "codegen/mlir/writer.h"

bool bt_region_reduces(const bt_region *region)
{
    for (bt_step_id id = 1; id <= region->formula.count; id++)
        if (region->formula.steps[id].kind == BT_STEP_REDUCE)
            return true;
    return false;
}

bool bt_region_sums_rows(const bt_region *region)
{
    for (int i = 0; i < region->output_count; i++)
        if (region->outputs[i].span == BT_PER_COLUMN)
            return true;
    return false;
}

bt_generated bt_kernel_write(const bt_region *region, bt_target target)
{
    bool gpu = target == BT_TARGET_CUDA;
    bt_generated kernel = {.tiling = gpu ? bt_gpu_tiling(region) : bt_cpu_tiling(region)};
    size_t size;
    bt_writer w = {open_memstream(&kernel.source, &size), region, kernel.tiling, .gpu = gpu};
    if (!w.file)
        return kernel;
    int lanes = kernel.tiling.lanes;
    bt_say(&w, "!real = vector<%dxf32>\n!bits = vector<%dxi32>\n!mask = vector<%dxi1>", lanes,
           lanes, lanes);
    (gpu ? bt_write_gpu_kernel : bt_write_cpu_kernel)(&w);
    bool failed = ferror(w.file);
    if (fclose(w.file) != 0 || failed) {
        free(kernel.source);
        kernel.source = NULL;
    }
    return kernel;
}
