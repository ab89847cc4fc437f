#include "parallel/layout.h"

#include <inttypes.h>

#include "ops/collective.h"

/* The last two give sequence parallelism between a block's products, and context parallelism
 * within attention, which needs each sequence whole. */
const bt_rule bt_rules[] = {
    {BT_ROLE_BATCH, BT_AXIS_DATA},    {BT_ROLE_SEQ, BT_AXIS_CONTEXT},
    {BT_ROLE_HEADS, BT_AXIS_TENSOR},  {BT_ROLE_FFN, BT_AXIS_TENSOR},
    {BT_ROLE_VOCAB, BT_AXIS_TENSOR},  {BT_ROLE_SEQ, BT_AXIS_TENSOR},
    {BT_ROLE_HEADS, BT_AXIS_CONTEXT},
};

const size_t bt_rule_count = BT_COUNT(bt_rules);

bt_layout bt_layout_by_roles(const bt_mesh *mesh, const bt_shape *whole, unsigned axes)
{
    bt_layout layout = BT_WHOLE;
    for (const bt_rule *rule = bt_rules; rule < bt_rules + bt_rule_count; rule++) {
        int *place = &layout.along[rule->axis];
        if (!(axes & BT_BIT(rule->axis)) || mesh->sizes[rule->axis] == 1)
            continue;
        for (int dim = 0; dim < whole->rank && *place == BT_REPLICATED; dim++)
            if (whole->dims[dim].role == rule->role)
                *place = dim;
    }
    return layout;
}

static bool applies(const bt_rule *rule, const bt_shape *whole, bt_layout layout, int dim)
{
    return layout.along[rule->axis] == dim && whole->dims[dim].role == rule->role;
}

bt_box bt_layout_box(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout)
{
    bt_box box = bt_box_whole(*whole);
    for (const bt_rule *rule = bt_rules; rule < bt_rules + bt_rule_count; rule++) {
        int dim = layout.along[rule->axis];
        if (dim < 0 || !applies(rule, whole, layout, dim))
            continue;
        int64_t parts = mesh->sizes[rule->axis], index = bt_mesh_index(mesh, rule->axis);
        int64_t each = box.sizes[dim] / parts, larger = box.sizes[dim] % parts;
        box.starts[dim] += index * each + BT_MIN(index, larger);
        box.sizes[dim] = each + (index < larger);
    }
    return box;
}

bt_shape bt_layout_shape(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout)
{
    bt_box box = bt_layout_box(mesh, whole, layout);
    return bt_box_shape(&box);
}

/* A collective moves equal parts, and only the innermost cut of a dim. */
static void check_movable(bt_graph *g, const bt_mesh *mesh, const bt_shape *whole, bt_layout layout,
                          bt_axis axis)
{
    int dim = layout.along[axis];
    if (dim < 0)
        return;
    int64_t parts = 1;
    bt_axis innermost = axis;
    for (const bt_rule *rule = bt_rules; rule < bt_rules + bt_rule_count; rule++) {
        if (applies(rule, whole, layout, dim)) {
            parts *= mesh->sizes[rule->axis];
            innermost = rule->axis;
        }
    }
    if (innermost != axis || whole->dims[dim].size % parts != 0)
        bt_graph_fail(g, "dim %d of %s cannot move in %" PRId64 " equal parts: change parallel.%s",
                      dim, bt_type_text(&(bt_type){BT_F32, *whole}).text, parts,
                      bt_axis_name(axis));
}

static const bt_op *collective_between(int from, int to)
{
    if (from == BT_PARTIAL)
        return to == BT_REPLICATED ? &bt_op_all_reduce : &bt_op_reduce_scatter;
    if (from == BT_REPLICATED)
        return &bt_op_own_part;
    return to == BT_REPLICATED ? &bt_op_all_gather : &bt_op_all_to_all;
}

bt_value bt_layout_convert(bt_graph *g, const bt_mesh *mesh, bt_value x, const bt_shape *whole,
                           bt_layout from, bt_layout to)
{
    for (bt_axis axis = 0; axis < (bt_axis)BT_SHARDED_AXES; axis++) {
        int before = from.along[axis], after = to.along[axis];
        if (before == after)
            continue;
        if (axis == BT_AXIS_DATA)
            return bt_graph_fail(g,
                                 "this mixes the samples of a batch, so it needs parallel.data 1");
        check_movable(g, mesh, whole, from, axis);
        from.along[axis] = after;
        check_movable(g, mesh, whole, from, axis);
        bt_collective step = {collective_between(before, after), axis, BT_MAX(after, BT_NO_DIM),
                              BT_MAX(before, BT_NO_DIM)};
        x = bt_communicate(g, mesh, step, x, bt_layout_shape(mesh, whole, from));
    }
    return x;
}
