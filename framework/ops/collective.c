/* A transport moves one contiguous part for each rank. A tensor that is cut along an inner dim is
 * `rows` runs of every part in turn. A few long rows take a collective each. Others are packed into
 * the workspace first, or unpacked after. */
#include "ops/collective.h"

enum {
    AXIS = BT_COLLECTIVE_AXIS,
    PARTS = BT_COLLECTIVE_PARTS,
    IN_BF16 = BT_GATHERED_ROWS + 1,
    SHARD_AXIS
};
static const char attributes[] =
    "axis:integer parts:integer scattered_rows:integer gathered_rows:integer in_bf16:integer "
    "shard_axis:integer";

enum { SEPARATE_ROWS_MAX = 16, SEPARATE_RUN_BYTES = 8192 };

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
    return side_of(call, 'A', BT_SCATTERED_ROWS);
}

static side gathered_side(const bt_call *call)
{
    return side_of(call, 'B', BT_GATHERED_ROWS);
}

/* The number of the transport's collectives that it takes. */
static size_t calls_of(const bt_call *call, side s)
{
    const bool separates = call->node->op != &bt_op_all_to_all && s.rows > 1 &&
                           s.rows <= SEPARATE_ROWS_MAX &&
                           s.part_bytes / s.rows >= SEPARATE_RUN_BYTES;
    return separates ? s.rows : 1;
}

/* The workspace for packing: 0 if the parts are already contiguous. */
static size_t packed_bytes(const bt_call *call, side s)
{
    const size_t bytes = s.parts * s.part_bytes;
    return s.rows > calls_of(call, s) || (s.rows == 1 && bytes != s.bytes) ? bytes : 0;
}

static bool is_in_bf16(const bt_call *call)
{
    return call->node->attributes[IN_BF16].integer;
}

static size_t workspace(const bt_call *call)
{
    const side s = scattered_side(call);
    if (is_in_bf16(call))
        return (call->node->op == &bt_op_all_reduce_own_shard ? 1 : s.parts) * s.part_bytes / 2;
    if (call->node->op->reuses[0])
        return 0;
    return packed_bytes(call, s) + packed_bytes(call, gathered_side(call));
}

static size_t own_index(const bt_call *call)
{
    return (size_t)bt_mesh_index(&call->groups->mesh, axis_of(call));
}

/* The copy that takes one part out of the tensor. */
static bt_copy_args extraction(side s, const void *tensor, size_t part, void *to)
{
    size_t run = s.part_bytes / s.rows, start = BT_MIN(part * run, s.bytes);
    return (bt_copy_args){
        s.rows, BT_MIN(run, s.bytes - start), (const char *)tensor + start, s.parts * run, to, run};
}

static bt_fault pad(const bt_call *call, bt_real type, void *end, size_t bytes)
{
    const bt_fill_args zeros = {type, (int64_t)(bytes / bt_real_bytes(type)), .y = end};
    return bytes ? BT_LAUNCH(call, fill, &zeros) : NULL;
}

static char *departures(const bt_call *call)
{
    return packed_bytes(call, scattered_side(call)) ? call->launch.workspace : call->in[0];
}

static bt_fault pack(const bt_call *call)
{
    const side s = scattered_side(call);
    char *packed = departures(call);
    if (packed == call->in[0])
        return NULL;
    bt_fault fault = pad(call, call->type, packed + s.bytes, s.parts * s.part_bytes - s.bytes);
    for (size_t part = 0; part < s.parts && !fault; part++) {
        const bt_copy_args copy = extraction(s, call->in[0], part, packed + part * s.part_bytes);
        fault = BT_LAUNCH(call, copy, &copy);
    }
    return fault;
}

static char *arrivals(const bt_call *call)
{
    if (!packed_bytes(call, gathered_side(call)))
        return call->out[0];
    return (char *)call->launch.workspace + packed_bytes(call, scattered_side(call));
}

static bt_fault unpack(const bt_call *call)
{
    const side s = gathered_side(call);
    bt_fault fault = NULL;
    for (size_t part = 0; part < s.parts && packed_bytes(call, s) && !fault; part++) {
        const bt_copy_args back = bt_copy_reversed(
            extraction(s, call->out[0], part, arrivals(call) + part * s.part_bytes));
        fault = BT_LAUNCH(call, copy, &back);
    }
    return fault;
}

/* A sum in the node's own dtype, or in bf16 within the workspace. */
typedef struct {
    bt_real type;
    const char *terms;
    char *sum;
    int64_t term_count, sum_count; /* that the tensors hold, without padding */
} summation;

static summation plain_summation(const bt_call *call)
{
    const bt_op *op = call->node->op;
    const side s = scattered_side(call);
    const int64_t all = bt_size(call, 'A'), part = bt_ceil_div(all, (int64_t)s.parts);
    if (op == &bt_op_all_reduce)
        return (summation){call->type, call->in[0], call->out[0], all, all};
    if (op == &bt_op_reduce_scatter)
        return (summation){call->type, is_in_bf16(call) ? call->in[0] : departures(call),
                           call->out[0], all, part};
    /* ZeRO's shards are cut along the shard group, whichever axis sums them. */
    const bt_axis shards = op == &bt_op_reduce_own_shard
                               ? axis_of(call)
                               : (bt_axis)call->node->attributes[SHARD_AXIS].integer;
    char *own =
        (char *)call->out[0] + (size_t)bt_mesh_index(&call->groups->mesh, shards) * s.part_bytes;
    return op == &bt_op_reduce_own_shard ? (summation){call->type, call->in[0], own, all, part}
                                         : (summation){call->type, own, own, part, part};
}

static summation summation_of(const bt_call *call)
{
    summation s = plain_summation(call);
    if (!is_in_bf16(call))
        return s;
    s.type = BT_REAL_BF16;
    s.terms = s.sum = call->launch.workspace;
    if (call->node->op == &bt_op_reduce_scatter || call->node->op == &bt_op_reduce_own_shard)
        s.sum += own_index(call) * (size_t)s.sum_count * bt_real_bytes(s.type);
    return s;
}

static bt_fault prepare_sum(const bt_call *call)
{
    if (call->node->op->in_place && call->out[0] != call->in[0])
        return "a gradient must be summed in place";
    if (!is_in_bf16(call))
        return call->node->op == &bt_op_reduce_scatter ? pack(call) : NULL;
    const summation plain = plain_summation(call);
    char *terms = call->launch.workspace;
    const size_t bytes = (size_t)plain.term_count * bt_real_bytes(BT_REAL_BF16);
    const bt_scale_args round = {plain.type, BT_REAL_BF16, plain.term_count, plain.terms,
                                 1,          .y = terms};
    const bt_fault fault = BT_LAUNCH(call, scale, &round);
    return fault ? fault : pad(call, BT_REAL_BF16, terms + bytes, workspace(call) - bytes);
}

static bt_fault finish_sum(const bt_call *call)
{
    const summation plain = plain_summation(call), sent = summation_of(call);
    const bt_scale_args widen = {sent.type, plain.type, sent.sum_count,
                                 sent.sum,  1,          .y = plain.sum};
    return is_in_bf16(call) ? BT_LAUNCH(call, scale, &widen) : NULL;
}

static bt_fault run_all_reduce(const bt_call *call)
{
    const summation s = summation_of(call);
    return BT_COLLECTIVE(call->groups, all_reduce, axis_of(call), &call->launch, s.type, s.terms,
                         s.sum, s.sum_count);
}

static bt_fault run_reduce_scatter(const bt_call *call)
{
    const bt_groups *groups = call->groups;
    const bt_axis axis = axis_of(call);
    const summation s = summation_of(call);
    const side whole = scattered_side(call);
    const size_t calls = calls_of(call, whole), run = whole.part_bytes / calls;
    bt_fault fault = bt_group_begin(groups, axis, &call->launch);
    for (size_t i = 0; i < calls && !fault; i++)
        fault = groups->transport->reduce_scatter(groups->comms[axis], &call->launch, s.type,
                                                  s.terms + i * whole.parts * run, s.sum + i * run,
                                                  s.sum_count / (int64_t)calls);
    return bt_group_end(groups, axis, &call->launch, fault);
}

static bt_fault run_all_gather(const bt_call *call)
{
    const bt_groups *groups = call->groups;
    const bt_axis axis = axis_of(call);
    const side whole = gathered_side(call);
    const size_t calls = calls_of(call, whole), run = whole.part_bytes / calls;
    bt_fault fault = bt_group_begin(groups, axis, &call->launch);
    for (size_t i = 0; i < calls && !fault; i++)
        fault = groups->transport->all_gather(groups->comms[axis], &call->launch,
                                              (const char *)call->in[0] + i * run,
                                              arrivals(call) + i * whole.parts * run, run);
    return bt_group_end(groups, axis, &call->launch, fault);
}

static bt_fault run_all_gather_in_place(const bt_call *call)
{
    const size_t bytes = scattered_side(call).part_bytes;
    if (call->out[0] != call->in[0])
        return "weights must be gathered in place";
    return BT_COLLECTIVE(call->groups, all_gather, axis_of(call), &call->launch,
                         (char *)call->out[0] + own_index(call) * bytes, call->out[0], bytes);
}

static bt_fault run_all_to_all(const bt_call *call)
{
    return BT_COLLECTIVE(call->groups, all_to_all, axis_of(call), &call->launch, departures(call),
                         arrivals(call), gathered_side(call).part_bytes);
}

static bt_fault run_swap(const bt_call *call)
{
    const side s = scattered_side(call);
    const int mirror = (int)(s.parts - 1 - own_index(call));
    const bt_transfer both[] = {{mirror, true, call->in[0], s.bytes},
                                {mirror, false, call->out[0], s.bytes}};
    return BT_COLLECTIVE(call->groups, send_recv, axis_of(call), &call->launch, both, 2);
}

static bt_fault run_own_part(const bt_call *call)
{
    side s = scattered_side(call);
    bt_copy_args copy = extraction(s, call->in[0], own_index(call), call->out[0]);
    bt_fill_args zeros = {.type = call->type, .count = bt_size(call, 'B'), .y = call->out[0]};
    bt_fault fault = s.rows * copy.row_bytes < s.part_bytes ? BT_LAUNCH(call, fill, &zeros) : NULL;
    return fault ? fault : BT_LAUNCH(call, copy, &copy);
}

#define COLLECTIVE .attributes = attributes, .communicates = true, .workspace = workspace
#define SUM COLLECTIVE, .before = prepare_sum, .after = finish_sum
#define IN_PLACE .signature = "A -> A", .reuses = {BT_BIT(0)}, .in_place = BT_BIT(0)

const bt_op bt_op_all_reduce = {
    .name = "all_reduce",
    .signature = "A -> A",
    .reuses = {BT_BIT(0)},
    .run = run_all_reduce,
    SUM,
};

const bt_op bt_op_reduce_scatter = {
    .name = "reduce_scatter",
    .signature = "A -> B",
    .run = run_reduce_scatter,
    SUM,
};

const bt_op bt_op_all_gather = {
    .name = "all_gather",
    .signature = "A -> B",
    .cheap = true,
    .any_dtype = true,
    .run = run_all_gather,
    .after = unpack,
    COLLECTIVE,
};

const bt_op bt_op_all_to_all = {
    .name = "all_to_all",
    .signature = "A -> B",
    .any_dtype = true,
    .before = pack,
    .run = run_all_to_all,
    .after = unpack,
    COLLECTIVE,
};

/* The first rank's tensor for the last's, the second's for the second last's, and so on. */
const bt_op bt_op_swap = {
    .name = "swap",
    .signature = "A -> B",
    .any_dtype = true,
    .run = run_swap,
    COLLECTIVE,
};

const bt_op bt_op_own_part = {
    .name = "own_part",
    .signature = "A -> B",
    .attributes = attributes,
    .any_dtype = true,
    .run = run_own_part,
};

/* ZeRO 1's collectives, on a tensor that is padded to hold every rank's shard. The first leaves the
 * sum in this rank's shard only. The second sums that shard along another axis, for HSDP. */
const bt_op bt_op_reduce_own_shard = {
    .name = "reduce_own_shard", .run = run_reduce_scatter, IN_PLACE, SUM};
const bt_op bt_op_all_reduce_own_shard = {
    .name = "all_reduce_own_shard", .run = run_all_reduce, IN_PLACE, SUM};
const bt_op bt_op_all_gather_in_place = {
    .name = "all_gather_in_place", .run = run_all_gather_in_place, IN_PLACE, COLLECTIVE};

bool bt_node_is_collective(const bt_node *node, bt_axis *axis)
{
    *axis = (bt_axis)node->attributes[AXIS].integer;
    return node->op->communicates && !node->op->flops;
}

double bt_collective_bytes_sent(const bt_graph *g, const bt_mesh *mesh, const bt_node *node)
{
    const bt_op *op = node->op;
    const double size = bt_mesh_size(mesh, (bt_axis)node->attributes[AXIS].integer);
    double bytes = (double)BT_MAX(bt_type_bytes(bt_type_of(g, node->in[0])),
                                  bt_type_bytes(bt_type_of(g, node->out[0])));
    bytes /= node->attributes[IN_BF16].integer ? 2 : 1;
    bytes /= op == &bt_op_all_reduce_own_shard ? (double)node->attributes[PARTS].integer : 1;
    return op == &bt_op_swap ? bytes
                             : (op->run == run_all_reduce ? 2 : 1) * bytes * (size - 1) / size;
}

static int64_t rows_before(bt_shape shape, int dim, bt_collective collective, int parts)
{
    if (dim == BT_NO_DIM)
        return 0;
    const int64_t blocks = BT_MAX(collective.sequence_blocks, 1);
    const bool in_blocks =
        shape.dims[dim].role == BT_ROLE_SEQ && shape.dims[dim].size % (blocks * parts) == 0;
    shape.rank = dim;
    return bt_shape_elements(&shape) * (in_blocks ? blocks : 1);
}

bt_value bt_communicate(bt_graph *g, const bt_mesh *mesh, bt_collective collective, bt_value x,
                        bt_shape shape)
{
    const int parts = bt_mesh_size(mesh, collective.axis);
    if (parts == 1)
        return x;
    bt_node node = {collective.op, .in = {x}};
    node.attributes[AXIS].integer = collective.axis;
    node.attributes[PARTS].integer = parts;
    node.attributes[BT_SCATTERED_ROWS].integer =
        rows_before(bt_shape_of(g, x), collective.scattered, collective, parts);
    node.attributes[BT_GATHERED_ROWS].integer =
        rows_before(shape, collective.gathered, collective, parts);
    node.attributes[IN_BF16].integer = collective.in_bf16;
    return bt_emit_as(g, node, (bt_type){bt_dtype_of(g, x), shape});
}

bt_value bt_all_reduce_own_shard(bt_graph *g, const bt_mesh *mesh, bt_axis replicas, bt_value x)
{
    bt_node node = {&bt_op_all_reduce_own_shard, .in = {x}};
    node.attributes[AXIS].integer = BT_AXIS_REPLICATE;
    node.attributes[PARTS].integer = bt_mesh_size(mesh, replicas);
    node.attributes[SHARD_AXIS].integer = replicas;
    node.attributes[IN_BF16].integer = mesh->bf16_reduce;
    return bt_emit(g, node).out[0];
}

bt_value bt_all_reduce(bt_graph *g, const bt_mesh *mesh, bt_axis axis, bt_value x)
{
    bt_collective sum = {&bt_op_all_reduce, axis, BT_NO_DIM, .gathered = BT_NO_DIM};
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
    const bt_collective take = {op, replicas, 0, BT_NO_DIM,
                                .in_bf16 = mesh->bf16_reduce && op == &bt_op_reduce_scatter &&
                                           bt_dtype_of(g, x) == BT_F32};
    return bt_communicate(g, mesh, take, x,
                          bt_shard_shape(mesh, replicas, &bt_type_of(g, x)->shape));
}

bt_value bt_gather_shards(bt_graph *g, const bt_mesh *mesh, bt_axis replicas, bt_value shard,
                          bt_shape shape)
{
    bt_collective gather = {&bt_op_all_gather, replicas, BT_NO_DIM, .gathered = 0};
    return bt_communicate(g, mesh, gather, shard, shape);
}
