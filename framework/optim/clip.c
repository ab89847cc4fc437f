#include "blutrain/ops.h"
#include "blutrain/optim.h"

bt_clipping bt_clip_global_norm(bt_graph *g, const bt_value *gradients, size_t count, double limit)
{
    bt_value total = bt_constant(g, 0);
    for (size_t i = 0; i < count; i++) {
        bt_value squares = bt_sum_of_squares(g, gradients[i]);
        total = bt_add(g, total, squares);
    }
    return bt_clip_factor(g, total, limit);
}
