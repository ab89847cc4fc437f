#include "ops/labelled_rows.h"

/* A GPU's bounded GEMM takes whole units, and is as fast as the plain one only in bf16. */
static bool can_compact(const bt_call *call)
{
    return call->target == BT_TARGET_CPU ||
           (call->type == BT_REAL_BF16 && bt_size(call, 'A') % BT_LABELLED_UNIT == 0);
}

static void *take_like(bt_labelled_rows *rows, bt_value value)
{
    return bt_workspace_take(&rows->workspace,
                             (int64_t)bt_type_bytes(bt_type_of(rows->call.graph, value)));
}

bt_labelled_rows bt_labelled_rows_of(const bt_call *call, unsigned inputs, unsigned outputs)
{
    bt_labelled_rows rows = {*call, .workspace = {call->launch.workspace}};
    const bt_node *node = call->node;
    if (!(inputs | outputs) || !can_compact(call))
        return rows;
    bt_compact_rows_args *order = &rows.order;
    *order = (bt_compact_rows_args){bt_size(call, 'A'), bt_head_chunk_rows(call),
                                    .targets = call->in[BT_HEAD_TARGETS]};
    order->sources = take_like(&rows, node->in[BT_HEAD_TARGETS]);
    order->places = take_like(&rows, node->in[BT_HEAD_TARGETS]);
    order->compact_targets = take_like(&rows, node->in[BT_HEAD_TARGETS]);
    order->bounds = bt_workspace_take(&rows.workspace, bt_ceil_div(order->rows, order->chunk_rows) *
                                                           2 * (int64_t)sizeof(int32_t));
    rows.call.in[BT_HEAD_TARGETS] = order->compact_targets;
    for (int i = 0; i < BT_MAX_OPERANDS; i++)
        if (inputs & BT_BIT(i) && node->in[i])
            rows.call.in[i] = take_like(&rows, node->in[i]);
    for (int i = 0; i < BT_MAX_OUTPUTS; i++)
        if (outputs & BT_BIT(i) && node->out[i])
            rows.call.out[i] = take_like(&rows, node->out[i]);
    rows.call.launch = bt_workspace_rest(&rows.workspace, &call->launch);
    return rows;
}

static bt_fault move_rows(const bt_call *call, bt_value value, const int32_t *ids, const void *from,
                          void *to)
{
    const bt_type *type = bt_type_of(call->graph, value);
    const bt_embedding_args args = {
        .type = type->dtype == BT_F32 ? BT_REAL_F32 : call->type,
        .count = bt_size(call, 'A'),
        .entries = bt_size(call, 'A'),
        .width = bt_shape_elements(&type->shape) / bt_size(call, 'A'),
        .ids = ids,
        .weight = from,
        .y = to,
    };
    return BT_LAUNCH(call, embedding, &args);
}

bt_fault bt_labelled_rows_gather(const bt_labelled_rows *rows, const bt_call *call)
{
    bt_fault fault = rows->order.bounds ? BT_LAUNCH(call, compact_rows, &rows->order) : NULL;
    for (int i = 0; i < BT_MAX_OPERANDS && !fault; i++)
        if (i != BT_HEAD_TARGETS && rows->call.in[i] != call->in[i])
            fault = move_rows(call, call->node->in[i], rows->order.sources, call->in[i],
                              rows->call.in[i]);
    return fault;
}

bt_fault bt_labelled_rows_scatter(const bt_labelled_rows *rows, const bt_call *call)
{
    bt_fault fault = NULL;
    for (int i = 0; i < BT_MAX_OUTPUTS && !fault; i++)
        if (rows->call.out[i] != call->out[i])
            fault = move_rows(call, call->node->out[i], rows->order.places, rows->call.out[i],
                              call->out[i]);
    return fault;
}

const int32_t *bt_labelled_rows_used(const bt_labelled_rows *rows, int64_t first)
{
    const bt_compact_rows_args *order = &rows->order;
    return order->bounds ? order->bounds + first / order->chunk_rows * 2 + 1 : NULL;
}

bt_fault bt_labelled_rows_gemm(const bt_labelled_rows *rows, int64_t first,
                               const bt_gemm_args *gemm, bool of_k, const bt_launch *launch)
{
    const int32_t *used = bt_labelled_rows_used(rows, first);
    const bt_kernels *kernels = rows->call.kernels;
    return used ? kernels->bounded_gemm(&(bt_bounded_gemm_args){*gemm, used - 1, of_k}, launch)
                : kernels->gemm(gemm, launch);
}
