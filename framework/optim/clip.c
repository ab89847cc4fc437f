#include "blutrain/ops.h"
#include "blutrain/optim.h"

bt_value bt_total_of_squares(bt_graph *g, const bt_value *vectors, size_t count)
{
    bt_value total = bt_constant(g, 0);
    for (size_t i = 0; i < count; i++)
        if (vectors[i])
            total = bt_add(g, total, bt_sum_of_squares(g, vectors[i]));
    return total;
}
