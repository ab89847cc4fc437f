/* Gradients and updates in eager mode. */
#include <stdlib.h>

#include "graph/autodiff.h"
#include "ops/primitive.h"
#include "runtime/eager.h"

void bt_enable_dropout(bt_graph *g, int64_t samples)
{
    const bt_eager *e = bt_eager_of(g, __func__);
    bt_type type = {BT_I64, BT_DIMS({samples, BT_ROLE_BATCH})};
    uint64_t *keys = e && bt_type_check(g, &type) ? calloc((size_t)samples, sizeof *keys) : NULL;
    if (!keys) {
        bt_graph_fail_allocation(g);
        return;
    }
    for (int64_t i = 0; i < samples; i++)
        keys[i] = bt_random_key(bt_random_key(e->seed, e->resets), (uint64_t)i);
    g->sample_keys = bt_data(g, type.dtype, type.shape, keys);
    free(keys);
}

void bt_backward(bt_graph *g, bt_value loss)
{
    bt_type type = *bt_type_of(g, bt_required(g, loss, __func__));
    bt_eager *e = bt_eager_of(g, __func__);
    if (!e)
        return;
    if (type.shape.rank > 0 || !bt_dtype_is_real(type.dtype))
        bt_graph_fail(g, "bt_backward takes a real scalar, not %s", bt_type_text(&type).text);
    if (e->differentiated)
        bt_graph_fail(g, "bt_backward has run already: call bt_eager_reset between steps");
    e->differentiated = true;
    bt_differentiate(g, bt_cast(g, loss, BT_F32), BT_NONE);
}

bt_parameter_info bt_parameter_at(const bt_graph *g, size_t index)
{
    BT_EACH(io, g->ios) {
        if (!bt_graph_io_is_parameter(io) || io->frozen || index-- > 0)
            continue;
        const bt_graph_io *gradient = bt_graph_io_find(g, io->name.text, BT_IO_GRADIENT);
        return (bt_parameter_info){io->name.text, io->in, gradient ? gradient->out : BT_NONE};
    }
    return (bt_parameter_info){0};
}

bt_value bt_gradient_of(bt_graph *g, bt_value parameter)
{
    const bt_graph_io *io = bt_graph_io_of(g, parameter);
    io = io && bt_graph_io_is_parameter(io) ? bt_graph_io_find(g, io->name.text, BT_IO_GRADIENT)
                                            : NULL;
    return io ? io->out : bt_graph_fail(g, "bt_gradient_of takes a parameter, after bt_backward");
}

void bt_assign(bt_graph *g, bt_value parameter, bt_value value)
{
    const bt_graph_io *io = bt_graph_io_of(g, parameter);
    bt_type type = *bt_type_of(g, parameter),
            given = *bt_type_of(g, bt_required(g, value, __func__));
    if (!bt_eager_of(g, __func__))
        return;
    if (!io || io->kind == BT_IO_GRADIENT)
        bt_graph_fail(g, "bt_assign takes a parameter first, and %s is none",
                      bt_type_text(&type).text);
    else if (!bt_shape_equal(&type.shape, &given.shape))
        bt_graph_fail(g, "bt_assign cannot put %s into %s, which is %s", bt_type_text(&given).text,
                      io->name.text, bt_type_text(&type).text);
    /* A copy, since the value may be another parameter that the reset changes first. */
    bt_overwrite(g, parameter, bt_detach(g, bt_cast(g, value, type.dtype)));
}

static bt_value moment(bt_graph *g, const bt_graph_io *parameter, const char *ending)
{
    bt_graph_io io = {.name = bt_name_format(g, "%s:%s", parameter->name.text, ending)};
    return bt_graph_io_add(g, io, *bt_type_of(g, parameter->in));
}

void bt_assign_adamw(bt_graph *g, double lr, bt_adamw_settings settings)
{
    const bt_eager *e = bt_eager_of(g, __func__);
    if (e && !e->differentiated)
        bt_graph_fail(g, "bt_assign_adamw needs gradients: call bt_backward first");
    for (size_t i = 0; !bt_graph_failed(g) && bt_parameter_at(g, i).value; i++) {
        const bt_graph_io io = *bt_graph_io_of(g, bt_parameter_at(g, i).value);
        bt_adamw_state before = {io.in, .gradient = bt_gradient_of(g, io.in)};
        before.mean = moment(g, &io, "mean");
        before.square = moment(g, &io, "square");
        if (bt_graph_failed(g))
            return;
        float rates[BT_ADAMW_RATES];
        bt_adamw_settings own = settings;
        own.decay = io.kind == BT_IO_WEIGHT ? settings.decay : 0;
        bt_adamw_rates(own, lr,
                       bt_eager_find(e, bt_graph_io_of(g, before.mean)->name.text)->assignments + 1,
                       rates);
        bt_value given = bt_data(g, BT_F32, BT_DIMS({BT_ADAMW_RATES, BT_ROLE_NONE}), rates);
        bt_adamw_state after = bt_adamw(g, before, given, bt_constant(g, 1), own);
        bt_overwrite(g, io.in, after.master);
        bt_overwrite(g, before.mean, after.mean);
        bt_overwrite(g, before.square, after.square);
    }
}
