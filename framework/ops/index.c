/* Indexing: arange, index_select and gather. */
#include <string.h>

#include "ops/primitive.h"

bt_value bt_indices(bt_graph *g, bt_dim dim)
{
    bt_node node = {&bt_op_map, .attributes = {{BT_FUNCTION_INDEX}}, .form.unsplit = "a"};
    bt_form_begin_outputs(&node.form);
    bt_form_add(&node.form, "a", BT_I32);
    return bt_emit_as(g, node, (bt_type){BT_I32, BT_DIMS(dim)});
}

static bool are_indices(bt_graph *g, bt_value x, bt_value ids, bool fit, const char *caller)
{
    bt_dtype dtype = bt_dtype_of(g, bt_required(g, ids, caller));
    if (!fit || (dtype != BT_I32 && dtype != BT_I64))
        bt_graph_fail(g, "%s cannot index %s by %s", caller, bt_type_text(bt_type_of(g, x)).text,
                      bt_type_text(bt_type_of(g, ids)).text);
    return !bt_graph_failed(g);
}

static bt_shape without_dim(bt_shape shape, int dim)
{
    if (dim < shape.rank)
        memmove(shape.dims + dim, shape.dims + dim + 1,
                (size_t)(--shape.rank - dim) * sizeof(bt_dim));
    return shape;
}

/* An embedding lookup, whose weight is x with that dim first. */
bt_value bt_take(bt_graph *g, bt_value x, int dim, bt_value ids)
{
    dim = bt_dim_index(g, x, dim, __func__);
    bt_dtype dtype = bt_dtype_of(g, x);
    if (!are_indices(g, x, ids, bt_shape_of(g, ids).rank == 1 && bt_dtype_is_real(dtype), __func__))
        return BT_NONE;
    x = bt_transpose(g, bt_dtype_is_native(dtype) ? x : bt_cast(g, x, BT_F32), 0, dim);
    bt_shape shape = bt_shape_of(g, x), rest = without_dim(shape, 0);
    bt_dim width = rest.rank == 1 ? rest.dims[0] : (bt_dim){bt_shape_elements(&rest), BT_ROLE_NONE};
    x = bt_reshape(g, x, BT_DIMS(shape.dims[0], width));
    x = bt_embedding(g, x, bt_cast(g, ids, BT_I32));
    shape.dims[0] = bt_shape_of(g, ids).dims[0];
    return bt_cast(g, bt_transpose(g, bt_reshape(g, x, shape), 0, dim), dtype);
}

bt_value bt_pick(bt_graph *g, bt_value x, int dim, bt_value ids)
{
    dim = bt_dim_index(g, x, dim, __func__);
    const bt_type type = *bt_type_of(g, x);
    bt_shape rest = without_dim(type.shape, dim), kept = type.shape,
             along = {type.shape.rank - dim, {{0}}};
    if (!are_indices(g, x, ids, bt_shape_equal(&rest, &bt_type_of(g, ids)->shape), __func__))
        return BT_NONE;
    kept.dims[dim] = (bt_dim){1, BT_ROLE_NONE};
    for (int i = 0; i < along.rank; i++)
        along.dims[i] = i == 0 ? type.shape.dims[dim] : kept.dims[dim];
    bt_value places = bt_reshape(g, bt_indices(g, along.dims[0]), along);
    bt_value chosen = bt_equal(g, bt_reshape(g, ids, kept), places);
    x = bt_select(g, chosen, x, bt_full(g, type.dtype, BT_SCALAR, 0));
    return bt_cast(g, bt_sum(g, x, dim, false), type.dtype);
}
