#include "passes/layout.h"

#include <inttypes.h>

#include "ops/collective.h"

/* The first five rules give data, context and Megatron-style tensor parallelism. The sixth gives
 * sequence parallelism between a block's GEMMs. The last gives DeepSpeed-Ulysses: attention needs
 * whole sequences, so context ranks exchange sequence shards for heads by an all-to-all. */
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

bt_shard_extent bt_layout_extent(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout)
{
    bt_shard_extent extent = bt_shard_extent_whole(*whole);
    for (const bt_rule *rule = bt_rules; rule < bt_rules + bt_rule_count; rule++) {
        int dim = layout.along[rule->axis];
        if (dim < 0 || !applies(rule, whole, layout, dim))
            continue;
        int64_t parts = mesh->sizes[rule->axis], index = bt_mesh_index(mesh, rule->axis);
        int64_t each = extent.sizes[dim] / parts, larger = extent.sizes[dim] % parts;
        extent.starts[dim] += index * each + BT_MIN(index, larger);
        extent.sizes[dim] = each + (index < larger);
    }
    return extent;
}

bt_shape bt_layout_shape(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout)
{
    bt_shard_extent extent = bt_layout_extent(mesh, whole, layout);
    return bt_shard_extent_shape(&extent);
}

static int64_t parts_of(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout, int dim)
{
    int64_t parts = 1;
    for (const bt_rule *rule = bt_rules; rule < bt_rules + bt_rule_count; rule++)
        parts *= applies(rule, whole, layout, dim) ? mesh->sizes[rule->axis] : 1;
    return parts;
}

bool bt_layout_is_even(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout)
{
    for (int dim = 0; dim < whole->rank; dim++)
        if (whole->dims[dim].size % parts_of(mesh, whole, layout, dim) != 0)
            return false;
    return true;
}

/* Of the axes that shard the same dim as `axis`, the one that cuts it last. */
static bt_axis innermost(const bt_shape *whole, bt_layout layout, bt_axis axis)
{
    const int dim = layout.along[axis];
    for (const bt_rule *rule = bt_rules; dim >= 0 && rule < bt_rules + bt_rule_count; rule++)
        axis = applies(rule, whole, layout, dim) ? rule->axis : axis;
    return axis;
}

/* A collective moves equal shards, and only those of the innermost axis that shards a dim. */
static void check_movable(bt_graph *g, const bt_mesh *mesh, const bt_shape *whole, bt_layout layout,
                          bt_axis axis)
{
    int dim = layout.along[axis];
    if (dim < 0)
        return;
    const int64_t parts = parts_of(mesh, whole, layout, dim);
    if (innermost(whole, layout, axis) != axis || whole->dims[dim].size % parts != 0)
        bt_graph_fail(
            g, "dim %d of %s cannot be resharded in %" PRId64 " equal parts: change parallel.%s",
            dim, bt_type_text(&(bt_type){BT_F32, *whole}).text, parts, bt_axis_name(axis));
}

static const bt_op *collective_between(int from, int to)
{
    if (from == BT_PARTIAL)
        return to == BT_REPLICATED ? &bt_op_all_reduce : &bt_op_reduce_scatter;
    if (from == BT_REPLICATED)
        return &bt_op_own_part;
    return to == BT_REPLICATED ? &bt_op_all_gather : &bt_op_all_to_all;
}

/* Whether only `axis` splits the dim, and into shards that differ in size. */
static bool is_uneven(const bt_mesh *mesh, const bt_shape *whole, bt_layout layout, bt_axis axis)
{
    int dim = layout.along[axis];
    for (bt_axis other = 0; other < (bt_axis)BT_SHARDED_AXES; other++)
        if (other != axis && layout.along[other] == dim)
            return false;
    return dim >= 0 && whole->dims[dim].size % mesh->sizes[axis] != 0;
}

/* An all-gather moves equal shards, so the shorter ones are padded, and the padding is cut out. */
static bt_value gather_uneven(bt_graph *g, const bt_mesh *mesh, bt_axis axis, bt_value x, int dim,
                              int64_t size)
{
    int64_t parts = mesh->sizes[axis], longest = bt_ceil_div(size, parts), longer = size % parts;
    bt_shape shape = bt_shape_of(g, x);
    if (shape.dims[dim].size < longest) {
        shape.dims[dim].size = 1;
        x = bt_concatenate(g, x, bt_full(g, bt_dtype_of(g, x), shape, 0), dim);
    }
    shape.dims[dim].size = parts * longest;
    x = bt_communicate(
        g, mesh, (bt_collective){&bt_op_all_gather, axis, BT_NO_DIM, .gathered = dim}, x, shape);
    bt_value whole = bt_slice(g, x, dim, 0, (longer + 1) * longest - 1);
    for (int64_t part = longer + 1; part < parts; part++)
        whole = bt_concatenate(g, whole,
                               bt_slice(g, x, dim, part * longest, (part + 1) * longest - 1), dim);
    return whole;
}

/* A shard with zeros in the place of the other ranks' is a partial sum. */
static bt_value pad_to_partial(bt_graph *g, bt_value x, int dim, bt_shard_extent own,
                               bt_shard_extent all)
{
    const int64_t before = own.starts[dim] - all.starts[dim];
    bt_shape zeros = bt_shape_of(g, x);
    if ((zeros.dims[dim].size = before) > 0)
        x = bt_concatenate(g, bt_full(g, bt_dtype_of(g, x), zeros, 0), x, dim);
    if ((zeros.dims[dim].size = all.sizes[dim] - own.sizes[dim] - before) > 0)
        x = bt_concatenate(g, x, bt_full(g, bt_dtype_of(g, x), zeros, 0), dim);
    return x;
}

static bt_value convert_along(bt_graph *g, bt_resharding how, bt_axis axis, bt_value x,
                              bt_layout from, bt_layout to)
{
    const bt_mesh *mesh = how.mesh;
    const bt_shape *whole = how.whole;
    int before = from.along[axis], after = to.along[axis];
    if (after == BT_PARTIAL)
        return pad_to_partial(g, x, before, bt_layout_extent(mesh, whole, from),
                              bt_layout_extent(mesh, whole, to));
    if (after == BT_REPLICATED && is_uneven(mesh, whole, from, axis))
        return gather_uneven(g, mesh, axis, x, before, whole->dims[before].size);
    if (before == BT_REPLICATED && is_uneven(mesh, whole, to, axis)) {
        bt_shard_extent own = bt_layout_extent(mesh, whole, to);
        return bt_slice(g, x, after, own.starts[after], own.starts[after] + own.sizes[after]);
    }
    if (is_uneven(mesh, whole, from, axis) || is_uneven(mesh, whole, to, axis)) {
        bt_layout replicated = from;
        replicated.along[axis] = BT_REPLICATED;
        x = convert_along(g, how, axis, x, from, replicated);
        return convert_along(g, how, axis, x, replicated, to);
    }
    check_movable(g, mesh, whole, from, axis);
    check_movable(g, mesh, whole, to, axis);
    bt_collective step = {collective_between(before, after), axis, BT_MAX(after, BT_NO_DIM),
                          BT_MAX(before, BT_NO_DIM),
                          .sequence_blocks = axis == BT_AXIS_TENSOR ? how.sequence_blocks : 1};
    return bt_communicate(g, mesh, step, x, bt_layout_shape(mesh, whole, to));
}

bt_value bt_layout_convert(bt_graph *g, const bt_mesh *mesh, bt_value x, const bt_shape *whole,
                           bt_layout from, bt_layout to)
{
    return bt_reshard(g, (bt_resharding){mesh, whole, 1}, x, from, to);
}

/* An axis within this one in the dim that it leaves or enters is gathered first. */
static bt_value move_axis(bt_graph *g, bt_resharding how, bt_axis axis, int place, bt_value x,
                          bt_layout *layout)
{
    bt_layout next = *layout;
    next.along[axis] = place;
    bt_axis inner = innermost(how.whole, *layout, axis);
    inner = inner == axis ? innermost(how.whole, next, axis) : inner;
    if (inner != axis) {
        x = move_axis(g, how, inner, BT_REPLICATED, x, layout);
        next.along[inner] = BT_REPLICATED;
    }
    x = convert_along(g, how, axis, x, *layout, next);
    *layout = next;
    return x;
}

/* Whether the axis is to cut the shards of another, which is not in place yet. */
static bool waits_for_outer(const bt_shape *whole, bt_layout from, bt_layout to, bt_axis axis)
{
    for (bt_axis outer = 0; outer < (bt_axis)BT_SHARDED_AXES; outer++)
        if (outer != axis && from.along[outer] != to.along[outer] &&
            innermost(whole, to, outer) == axis)
            return true;
    return false;
}

bt_value bt_reshard(bt_graph *g, bt_resharding how, bt_value x, bt_layout from, bt_layout to)
{
    if (from.along[BT_AXIS_DATA] != to.along[BT_AXIS_DATA])
        return bt_graph_fail(g, "this mixes the samples of a batch, so it needs parallel.data 1");
    /* The second pass is for an inner axis that waited, or that was gathered. */
    for (int pass = 0; pass < 2; pass++)
        for (bt_axis axis = 0; axis < (bt_axis)BT_SHARDED_AXES; axis++)
            if (from.along[axis] != to.along[axis] && !waits_for_outer(how.whole, from, to, axis))
                x = move_axis(g, how, axis, to.along[axis], x, &from);
    return x;
}
