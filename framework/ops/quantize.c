/* Quantises a matrix to fp8: a plain copy, a transposed copy and their scale. Its amax may be
 * given. */
#include "ops/ops.h"

static bt_fault run(const bt_call *call)
{
    bt_quantize_args args = {
        .type = call->type,
        .rows = bt_size(call, 'R'),
        .columns = bt_size(call, 'C'),
        .x = call->in[0],
        .maximum = call->in[1],
        .plain = call->out[0],
        .transposed = call->out[1],
        .scale = call->out[2],
    };
    return BT_LAUNCH(call, quantize, &args);
}

const bt_op bt_op_quantize = {
    .name = "quantize",
    .signature = "RC, :f32? -> RC:f8?, CR:f8?, :f32",
    .attributes = "C:rank",
    .run = run,
};
