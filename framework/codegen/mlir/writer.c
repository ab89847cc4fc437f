#include "codegen/mlir/writer.h"

#include <inttypes.h>

static void say_list(const bt_writer *w, const char *format, va_list arguments)
{
    char expanded[512], *end = expanded;
    for (; *format && end < expanded + sizeof expanded - sizeof "%%v%d"; format++)
        end = *format == '$' ? stpcpy(end, "%%v%d") : mempcpy(end, format, 1);
    *end = '\0';
    vfprintf(w->file, expanded, arguments);
    fputc('\n', w->file);
}

void bt_say(bt_writer *w, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    say_list(w, format, arguments);
    va_end(arguments);
}

bt_ssa bt_define(bt_writer *w, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fprintf(w->file, "  %%v%d = ", ++w->last);
    say_list(w, format, arguments);
    va_end(arguments);
    return w->last;
}

bt_ssa bt_index(bt_writer *w, int64_t number)
{
    return bt_define(w, "arith.constant %" PRId64 " : i64", number);
}

bt_ssa bt_index_at(bt_writer *w, bt_ssa major, int64_t stride, bt_ssa minor)
{
    bt_ssa start = bt_define(w, "arith.muli $, $ : i64", major, bt_index(w, stride));
    return bt_define(w, "arith.addi $, $ : i64", start, minor);
}

bt_ssa bt_real_number(bt_writer *w, double number)
{
    return bt_define(w, "arith.constant dense<0x%08X> : !real // %g", bt_float_bits((float)number),
                     number);
}

bt_ssa bt_splat(bt_writer *w, bt_ssa f32)
{
    return bt_define(w, "vector.broadcast $ : f32 to !real", f32);
}

bt_ssa bt_reduce_identity(bt_writer *w, bt_function function)
{
    return bt_real_number(w, function == BT_FUNCTION_ADD ? 0 : -INFINITY);
}

bt_ssa bt_reduce_lanes(bt_writer *w, bt_function function, bt_ssa x)
{
    return bt_define(w, "vector.reduction <%s>, $ : !real into f32",
                     function == BT_FUNCTION_ADD ? "add" : "maximumf", x);
}

static const char *element_name(bt_dtype dtype)
{
    return dtype == BT_BOOL ? "i8" : bt_dtype_name(dtype);
}

static bt_ssa widen(bt_writer *w, bt_dtype dtype, bt_ssa x)
{
    if (dtype == BT_F32)
        return x;
    return bt_define(w, "arith.%s $ : vector<%dx%s> to !real", dtype == BT_BOOL ? "uitofp" : "extf",
                     x, w->tiling.lanes, element_name(dtype));
}

static bt_ssa narrow(bt_writer *w, bt_dtype dtype, bt_ssa x)
{
    if (dtype == BT_F32)
        return x;
    if (dtype == BT_BF16)
        return bt_define(w, "arith.truncf $ : !real to vector<%dxbf16>", x, w->tiling.lanes);
    bt_ssa holds = bt_define(w, "arith.cmpf une, $, $ : !real", x, bt_real_number(w, 0));
    return bt_define(w, "arith.extui $ : !mask to vector<%dxi8>", holds, w->tiling.lanes);
}

typedef struct {
    bt_ssa address;
    int alignment;
    const char *pointer;
    char type[32];
} access;

static access access_to(bt_writer *w, int tensor, bt_dtype dtype, bt_ssa index, bool one_number)
{
    int lanes = one_number ? 1 : w->tiling.lanes;
    access a = {.alignment = BT_MIN(16, lanes * (int)bt_dtype_bytes(dtype)),
                .pointer = w->gpu ? "!llvm.ptr<1>" : "!llvm.ptr"};
    snprintf(a.type, sizeof a.type, "vector<%dx%s>", lanes, element_name(dtype));
    a.address = bt_define(w, "llvm.getelementptr inbounds %%t%d[$] : (%s, i64) -> %s, %s", tensor,
                          index, a.pointer, a.pointer, element_name(dtype));
    return a;
}

bt_ssa bt_write_load(bt_writer *w, int tensor, bt_dtype dtype, bt_ssa index, bool one_number)
{
    access a = access_to(w, tensor, dtype, index, one_number);
    bt_ssa x = bt_define(w, "llvm.load $ {alignment = %d} : %s -> %s", a.address, a.alignment,
                         a.pointer, one_number ? element_name(dtype) : a.type);
    if (one_number)
        x = bt_define(w, "vector.broadcast $ : %s to vector<%dx%s>", x, element_name(dtype),
                      w->tiling.lanes, element_name(dtype));
    return widen(w, dtype, x);
}

void bt_write_store(bt_writer *w, int tensor, bt_dtype dtype, bt_ssa index, bool one_number,
                    bt_ssa x)
{
    access a = access_to(w, tensor, dtype, index, one_number);
    x = narrow(w, dtype, x);
    if (one_number)
        x = bt_define(w, "vector.extract $[0] : %s from vector<%dx%s>", x, element_name(dtype),
                      w->tiling.lanes, element_name(dtype));
    bt_say(w, "  llvm.store $, $ {alignment = %d} : %s, %s", x, a.address, a.alignment,
           one_number ? element_name(dtype) : a.type, a.pointer);
}

static bt_ssa index_in(bt_writer *w, const bt_spot *spot, bt_tensor_span span)
{
    if (span == BT_PER_KERNEL || span == BT_PER_ROW)
        return span == BT_PER_ROW ? w->row : bt_index(w, 0);
    return span == BT_PER_COLUMN ? spot->column
                                 : bt_index_at(w, w->row, w->region->columns, spot->column);
}

bt_ssa bt_write_step(bt_writer *w, bt_spot *spot, bt_step_id id)
{
    const bt_step *step = &w->region->formula.steps[id];
    bt_ssa *result = step->varies ? &spot->steps[id] : &w->fixed[id], in[BT_MAP_OPERANDS];
    if (*result || id == 0)
        return *result;
    for (int i = 0; i < BT_MAP_OPERANDS; i++)
        in[i] = bt_write_step(w, spot, step->operands[i]);
    const bt_region_tensor *input = &w->region->inputs[step->input];
    if (step->kind == BT_STEP_NUMBER)
        *result = bt_real_number(w, step->number);
    else if (step->kind == BT_STEP_INPUT)
        *result = bt_write_load(w, step->input, input->dtype, index_in(w, spot, input->span),
                                !step->varies);
    else if (step->kind == BT_STEP_ROUND)
        *result = widen(w, step->dtype, narrow(w, step->dtype, in[0]));
    else
        *result = bt_write_function(w, step->function, in[0], in[1], in[2]);
    return *result;
}

void bt_write_outputs(bt_writer *w, bt_spot *spot, bt_tensor_span span)
{
    for (int i = 0; i < w->region->output_count; i++) {
        const bt_region_tensor *output = &w->region->outputs[i];
        if (output->span != span)
            continue;
        bt_ssa x = bt_write_step(w, spot, output->step);
        bt_write_store(w, BT_GENERATED_INPUTS + i, output->dtype, index_in(w, spot, span),
                       span == BT_PER_ROW, x);
    }
}
