/* A transport moves one contiguous part for each rank. A tensor that is cut along an inner dim is
 * `rows` runs of every part in turn, so it is packed into the workspace first, or unpacked after.
 */
#include "ops/collective.h"

enum { AXIS, PARTS, SCATTERED_ROWS, GATHERED_ROWS };
static const char attributes[] =
    "axis:integer parts:integer scattered_rows:integer gathered_rows:integer";

/* The input or the output of a collective. */
typedef struct {
    size_t bytes, parts, part_bytes, rows;
} side;

static bt_axis axis_of(const bt_call *call)
{
    return (bt_axis)call->node->attributes[AXIS].integer;
}

static side side_of(const bt_call *call, char letter, int rows_attribute)
{
    size_t unit = bt_dtype_bytes(call->node->shared_dtype);
    int64_t elements = bt_size(call, letter), parts = call->node->attributes[PARTS].integer;
    return (side){elements * unit, parts, bt_ceil_div(elements, parts) * unit,
                  call->node->attributes[rows_attribute].integer};
}

static side scattered_side(const bt_call *call)
{
    return side_of(call, 'A', SCATTERED_ROWS);
}

static side gathered_side(const bt_call *call)
{
    return side_of(call, 'B', GATHERED_ROWS);
}

/* The workspace for packing: 0 if the parts are already contiguous. */
static size_t packed_bytes(side s)
{
    size_t bytes = s.parts * s.part_bytes;
    return s.rows > 1 || (s.rows == 1 && bytes != s.bytes) ? bytes : 0;
}

static size_t workspace(const bt_call *call)
{
    return packed_bytes(scattered_side(call)) + packed_bytes(gathered_side(call));
}

/* The copy that takes one part out of the tensor. */
static bt_copy_args extraction(side s, const void *tensor, size_t part, void *to)
{
    size_t run = s.part_bytes / s.rows, start = BT_MIN(part * run, s.bytes);
    return (bt_copy_args){
        s.rows, BT_MIN(run, s.bytes - start), (const char *)tensor + start, s.parts * run, to, run};
}

static bt_fault pack(const bt_call *call, const void **parts)
{
    side s = scattered_side(call);
    char *packed = call->launch.workspace;
    *parts = packed_bytes(s) ? packed : call->in[0];
    size_t missing = s.parts * s.part_bytes - s.bytes;
    bt_fill_args zeros = {.type = call->type, .count = missing / bt_real_bytes(call->type)};
    bt_fault fault = NULL;
    if (missing > 0) {
        zeros.y = packed + s.bytes;
        fault = BT_LAUNCH(call, fill, &zeros);
    }
    for (size_t part = 0; part < s.parts && packed_bytes(s) && !fault; part++) {
        bt_copy_args copy = extraction(s, call->in[0], part, packed + part * s.part_bytes);
        fault = BT_LAUNCH(call, copy, &copy);
    }
    return fault;
}

static char *arrivals(const bt_call *call)
{
    if (!packed_bytes(gathered_side(call)))
        return call->out[0];
    return (char *)call->launch.workspace + packed_bytes(scattered_side(call));
}

static bt_fault unpack(const bt_call *call, bt_fault fault)
{
    side s = gathered_side(call);
    for (size_t part = 0; part < s.parts && packed_bytes(s) && !fault; part++) {
        bt_copy_args back = bt_copy_reversed(
            extraction(s, call->out[0], part, arrivals(call) + part * s.part_bytes));
        fault = BT_LAUNCH(call, copy, &back);
    }
    return fault;
}

static bt_fault run_all_reduce(const bt_call *call)
{
    return BT_COLLECTIVE(call->groups, all_reduce, axis_of(call), &call->launch, call->type,
                         call->in[0], call->out[0], bt_size(call, 'A'));
}

static bt_fault run_reduce_scatter(const bt_call *call)
{
    const void *parts;
    bt_fault fault = pack(call, &parts);
    return fault ? fault
                 : BT_COLLECTIVE(call->groups, reduce_scatter, axis_of(call), &call->launch,
                                 call->type, parts, call->out[0], bt_size(call, 'B'));
}

static bt_fault run_all_gather(const bt_call *call)
{
    return unpack(call, BT_COLLECTIVE(call->groups, all_gather, axis_of(call), &call->launch,
                                      call->in[0], arrivals(call), gathered_side(call).part_bytes));
}

static bt_fault run_all_to_all(const bt_call *call)
{
    const void *parts;
    bt_fault fault = pack(call, &parts);
    if (!fault)
        fault = BT_COLLECTIVE(call->groups, all_to_all, axis_of(call), &call->launch, parts,
                              arrivals(call), gathered_side(call).part_bytes);
    return unpack(call, fault);
}

static bt_fault run_own_part(const bt_call *call)
{
    size_t own = (size_t)bt_mesh_index(&call->groups->mesh, axis_of(call));
    side s = scattered_side(call);
    bt_copy_args copy = extraction(s, call->in[0], own, call->out[0]);
    bt_fill_args zeros = {.type = call->type, .count = bt_size(call, 'B'), .y = call->out[0]};
    bt_fault fault = s.rows * copy.row_bytes < s.part_bytes ? BT_LAUNCH(call, fill, &zeros) : NULL;
    return fault ? fault : BT_LAUNCH(call, copy, &copy);
}

static bt_fault run_reduce_own_shard(const bt_call *call)
{
    side s = scattered_side(call);
    size_t own = (size_t)bt_mesh_index(&call->groups->mesh, axis_of(call));
    if (call->out[0] != call->in[0])
        return "a gradient must be summed in place";
    return BT_COLLECTIVE(call->groups, reduce_scatter, axis_of(call), &call->launch, call->type,
                         call->in[0], (char *)call->out[0] + own * s.part_bytes,
                         (int64_t)(s.part_bytes / bt_real_bytes(call->type)));
}

static bt_fault run_wait(const bt_call *call)
{
    return call->out[0] == call->in[0] ? NULL : "a collective's result must stay in place";
}

const bt_op bt_op_all_reduce = {
    .name = "all_reduce",
    .signature = "A -> A",
    .attributes = attributes,
    .reuses = {BT_BIT(0)},
    .run = run_all_reduce,
};

const bt_op bt_op_reduce_scatter = {
    .name = "reduce_scatter",
    .signature = "A -> B",
    .attributes = attributes,
    .run = run_reduce_scatter,
    .workspace = workspace,
};

const bt_op bt_op_all_gather = {
    .name = "all_gather",
    .signature = "A -> B",
    .attributes = attributes,
    .cheap = true,
    .any_dtype = true,
    .run = run_all_gather,
    .workspace = workspace,
};

const bt_op bt_op_all_to_all = {
    .name = "all_to_all",
    .signature = "A -> B",
    .attributes = attributes,
    .any_dtype = true,
    .run = run_all_to_all,
    .workspace = workspace,
};

const bt_op bt_op_own_part = {
    .name = "own_part",
    .signature = "A -> B",
    .attributes = attributes,
    .any_dtype = true,
    .run = run_own_part,
};

/* An in-place reduce-scatter, for ZeRO 1: leaves the sum in this rank's shard only. The tensor must
 * be padded to hold every rank's shard. */
const bt_op bt_op_reduce_own_shard = {
    .name = "reduce_own_shard",
    .signature = "A -> A",
    .attributes = attributes,
    .reuses = {BT_BIT(0)},
    .run = run_reduce_own_shard,
};

/* Waits for a collective on the communication stream. The second operand keeps the collective's
 * input alive until then. */
const bt_op bt_op_wait = {
    .name = "wait",
    .signature = "A, B? -> A",
    .attributes = attributes,
    .reuses = {BT_BIT(0)},
    .any_dtype = true,
    .run = run_wait,
};

bool bt_node_is_collective(const bt_node *node, bt_axis *axis)
{
    *axis = (bt_axis)node->attributes[AXIS].integer;
    return node->op->attributes == attributes;
}

static int64_t rows_before(bt_shape shape, int dim)
{
    shape.rank = dim;
    return dim == BT_NO_DIM ? 0 : bt_shape_elements(&shape);
}

bt_value bt_communicate(bt_graph *g, const bt_mesh *mesh, bt_collective collective, bt_value x,
                        bt_shape shape)
{
    int parts = bt_mesh_size(mesh, collective.axis);
    if (parts == 1)
        return x;
    bt_node node = {collective.op, .in = {x}, .origin = g->origin};
    node.attributes[AXIS].integer = collective.axis;
    node.attributes[PARTS].integer = parts;
    node.attributes[SCATTERED_ROWS].integer = rows_before(bt_shape_of(g, x), collective.scattered);
    node.attributes[GATHERED_ROWS].integer = rows_before(shape, collective.gathered);
    node.out[0] = bt_value_create(g, (bt_type){bt_dtype_of(g, x), shape});
    bt_graph_append(g, node);
    return node.out[0];
}

bt_value bt_all_reduce(bt_graph *g, const bt_mesh *mesh, bt_axis axis, bt_value x)
{
    bt_collective sum = {&bt_op_all_reduce, axis, BT_NO_DIM, BT_NO_DIM};
    return bt_communicate(g, mesh, sum, x, bt_shape_of(g, x));
}

bt_axis bt_replicas_of(const bt_mesh *mesh, const bt_shape *shape)
{
    bool experts_are_sharded = mesh->expert > 1 && bt_shape_find(shape, BT_ROLE_EXPERT) >= 0;
    return experts_are_sharded ? BT_AXIS_EXPERT_REPLICAS : bt_mesh_zero_axis(mesh);
}

bt_shape bt_shard_shape(const bt_mesh *mesh, bt_axis replicas, const bt_shape *shape)
{
    return BT_DIMS(
        {bt_ceil_div(bt_shape_elements(shape), bt_mesh_size(mesh, replicas)), BT_ROLE_NONE});
}

bt_value bt_take_shard(bt_graph *g, const bt_mesh *mesh, bt_axis replicas, const bt_op *op,
                       bt_value x)
{
    return bt_communicate(g, mesh, (bt_collective){op, replicas, 0, BT_NO_DIM}, x,
                          bt_shard_shape(mesh, replicas, &bt_type_of(g, x)->shape));
}

bt_value bt_gather_shards(bt_graph *g, const bt_mesh *mesh, bt_axis replicas, bt_value shard,
                          bt_shape shape)
{
    bt_collective gather = {&bt_op_all_gather, replicas, BT_NO_DIM, 0};
    return bt_communicate(g, mesh, gather, shard, shape);
}
