/* Quantises a matrix to fp8: a plain copy, a transposed copy and their scale. Its amax may be
 * given. */
#include "ops/quantize.h"

#include <stdio.h>

static bt_fault run(const bt_call *call)
{
    bt_quantize_args args = bt_quantize_args_of(call->type, bt_size(call, 'R'), bt_size(call, 'C'),
                                                call->in[0], call->out);
    args.maximum = call->in[1];
    return BT_LAUNCH(call, quantize, &args);
}

const bt_op bt_op_quantize = {
    .name = "quantize",
    .signature = "RC, :f32? -> RC:f8?, CR:f8?, :f32",
    .attributes = "C:rank",
    .run = run,
};

static bt_fault run_transpose(const bt_call *call)
{
    const bt_transpose_fp8_args args = {bt_size(call, 'R'), bt_size(call, 'C'), call->in[0],
                                        call->out[0]};
    return BT_LAUNCH(call, transpose_fp8, &args);
}

const bt_op bt_op_transpose_fp8 = {
    .name = "transpose_fp8",
    .signature = "RC:f8 -> CR:f8",
    .attributes = "C:rank",
    .run = run_transpose,
};

void bt_take_copies(bt_node *producer, int first, const bt_node *quantize, const char *signature)
{
    for (int i = 0; i < BT_QUANTIZE_OUTPUTS; i++)
        producer->out[first + i] = quantize->out[i];
    snprintf(producer->form.signature, sizeof producer->form.signature, "%s", signature);
}
