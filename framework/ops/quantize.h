/* What the ops that have quantisation fused in share with `quantize`. */
#ifndef BT_OPS_QUANTIZE_H
#define BT_OPS_QUANTIZE_H

#include "ops/ops.h"

/* Outputs of `quantize`, which a fused node has in a row from some output on. */
enum { BT_QUANTIZE_PLAIN, BT_QUANTIZE_TRANSPOSED, BT_QUANTIZE_SCALE, BT_QUANTIZE_OUTPUTS };

static inline bt_quantize_args bt_quantize_args_of(bt_real type, int64_t rows, int64_t columns,
                                                   const void *x, void *const *outputs)
{
    return (bt_quantize_args){type,
                              rows,
                              columns,
                              x,
                              .plain = outputs[BT_QUANTIZE_PLAIN],
                              .transposed = outputs[BT_QUANTIZE_TRANSPOSED],
                              .scale = outputs[BT_QUANTIZE_SCALE]};
}

/* Gives `producer` the outputs of a `quantize` node from `first` on, and the signature for that. */
void bt_take_copies(bt_node *producer, int first, const bt_node *quantize, const char *signature);

#endif
