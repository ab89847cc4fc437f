/* A kernel that the compiler generated from several nodes, and the op that finishes its column
 * sums. */
#include "ops/ops.h"

_Static_assert((int)BT_GENERATED_INPUTS <= (int)BT_MAX_OPERANDS &&
                   (int)BT_GENERATED_OUTPUTS <= (int)BT_MAX_OUTPUTS,
               "a node has room for a kernel's tensors");

static bt_fault run(const bt_call *call)
{
    int64_t kernel = call->node->attributes[BT_GENERATED_KERNEL].integer;
    bt_generated_args args = {call->entries[kernel], .tiling = call->generated[kernel].tiling};
    for (int i = 0; i < BT_GENERATED_TENSORS; i++) {
        args.tensors[i] =
            i < BT_GENERATED_INPUTS ? call->in[i] : call->out[i - BT_GENERATED_INPUTS];
        if ((uintptr_t)args.tensors[i] % 16 != 0)
            return "a tensor is not aligned for a generated kernel: set train.compile to false";
    }
    return BT_LAUNCH(call, generated, &args);
}

static bool may_reuse(const bt_node *node, int output, int operand)
{
    return node->attributes[BT_GENERATED_REUSES].integer & BT_REUSE_BIT(output, operand);
}

enum { ANY = BT_BIT(BT_GENERATED_INPUTS) - 1 };

const bt_op bt_op_generated = {
    .name = "generated",
    .attributes = "kernel:integer reuses:integer",
    .reuses = {ANY, ANY, ANY, ANY, ANY},
    .may_reuse = may_reuse,
    .run = run,
};

static bt_column_sum_args sum_args(const bt_call *call)
{
    return (bt_column_sum_args){
        .type = BT_REAL_F32,
        .rows = bt_size(call, 'p'),
        .width = bt_size(call, 'C'),
        .stride = bt_size(call, 'C'),
        .x = call->in[0],
        .addend = call->in[BT_RESIDUAL(0)],
        .sums = call->out[0],
    };
}

static bt_fault run_sum(const bt_call *call)
{
    bt_column_sum_args args = sum_args(call);
    return BT_LAUNCH(call, column_sum, &args);
}

static size_t sum_workspace(const bt_call *call)
{
    bt_column_sum_args args = sum_args(call);
    return bt_column_sum_workspace(&args, call->target);
}

const bt_op bt_op_column_sum = {
    .name = "column_sum",
    .signature = "pc:f32 -> C:f32",
    .accumulates = BT_BIT(0),
    .run = run_sum,
    .workspace = sum_workspace,
};
