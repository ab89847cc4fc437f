/* KL(teacher || student) over the vocabulary, for distillation. It takes a chunk of rows of both
 * models' logits at a time, and the backward pass recomputes them. The teacher's hidden_size is
 * [e]. */
#include "blutrain/objective.h"
#include "ops/head_chunks.h"

enum { TEACHER_HIDDEN = BT_HEAD_WEIGHT + 1, TEACHER_HEAD };
enum { BACKWARD_LOGSUMEXP = TEACHER_HEAD + 1, BACKWARD_TEACHER_LOGSUMEXP, D_GAP, D_LOGSUMEXP };
enum { OUT_GAP, OUT_LOGSUMEXP, OUT_TEACHER_LOGSUMEXP, OUTPUTS };
enum { OUT_D_HIDDEN, OUT_D_HEAD };
enum { CLASSES = BT_HEAD_ATTRIBUTES, TEMPERATURE, SOFT_CAP, TEACHER_SOFT_CAP };
enum { ALIGNMENT = 256 };

static const char attributes[] =
    BT_HEAD_SHARD_ATTRIBUTES " common:integer temperature:real soft_cap:real teacher_soft_cap:real";

static bool is_forward(const bt_call *call)
{
    return call->node->op == &bt_op_kl_divergence;
}

static bt_head_loss_args student_chunk(const bt_call *call, int64_t first)
{
    return is_forward(call) ? bt_head_chunk(call, first, NULL, BT_NO_OUTPUT)
                            : bt_head_chunk(call, first, call->out[OUT_D_HIDDEN], OUT_D_HEAD);
}

static bt_head_loss_args teacher_chunk(const bt_call *call, int64_t first)
{
    bt_head_loss_args chunk = bt_head_chunk(call, first, NULL, BT_NO_OUTPUT);
    chunk.width = bt_size(call, 'e');
    chunk.hidden = (char *)call->in[TEACHER_HIDDEN] +
                   (size_t)(first * chunk.width) * bt_real_bytes(call->type);
    chunk.head = call->in[TEACHER_HEAD];
    return chunk;
}

/* The workspace holds the student's part, and then the teacher's. */
static size_t teacher_offset(const bt_call *call)
{
    bt_head_loss_args largest = student_chunk(call, 0);
    return (size_t)bt_round_up((int64_t)bt_head_loss_workspace(&largest, call->target), ALIGNMENT);
}

static size_t workspace(const bt_call *call)
{
    bt_head_loss_args largest = teacher_chunk(call, 0);
    return teacher_offset(call) + bt_head_loss_workspace(&largest, call->target);
}

static bt_fault run_chunk(const bt_call *call, int64_t first)
{
    const bt_attribute *given = call->node->attributes;
    const bt_kernels *kernels = call->kernels;
    const bt_head_loss_args own = student_chunk(call, first), other = teacher_chunk(call, first);
    bt_launch of_teacher = call->launch;
    of_teacher.workspace = (char *)of_teacher.workspace + teacher_offset(call);
    const bt_head_steps student = bt_head_steps_of(&own, &call->launch, call->target);
    const bt_head_steps teacher = bt_head_steps_of(&other, &of_teacher, call->target);
    const int64_t common = given[CLASSES].integer - given[BT_HEAD_FIRST_CLASS].integer;
    bt_kl_divergence_args args = {
        .type = call->type,
        .rows = own.rows,
        .classes = BT_MAX(BT_MIN(own.classes, common), 0),
        .stride = student.entropy.stride,
        .scale = (float)(1 / given[TEMPERATURE].real),
        .soft_cap = (float)given[SOFT_CAP].real,
        .teacher_soft_cap = (float)given[TEACHER_SOFT_CAP].real,
        .logits = student.entropy.logits,
        .teacher_logits = teacher.entropy.logits,
    };
    bt_fault fault = kernels->gemm(&student.logits, &student.launch);
    if (!fault)
        fault = kernels->gemm(&teacher.logits, &teacher.launch);
    if (is_forward(call)) {
        args.gap = bt_from_row(call->out[OUT_GAP], first);
        args.logsumexp = bt_from_row(call->out[OUT_LOGSUMEXP], first);
        args.teacher_logsumexp = bt_from_row(call->out[OUT_TEACHER_LOGSUMEXP], first);
        return fault ? fault : kernels->kl_divergence(&args, &student.launch);
    }
    args.logsumexp = bt_from_row(call->in[BACKWARD_LOGSUMEXP], first);
    args.teacher_logsumexp = bt_from_row(call->in[BACKWARD_TEACHER_LOGSUMEXP], first);
    const bt_kl_divergence_backward_args backward = {args, bt_from_row(call->in[D_GAP], first),
                                                     bt_from_row(call->in[D_LOGSUMEXP], first)};
    if (!fault)
        fault = kernels->kl_divergence_backward(&backward, &student.launch);
    if (!fault && own.d_hidden)
        fault = kernels->gemm(&student.d_hidden, &student.launch);
    if (!fault && own.d_head)
        fault = kernels->gemm(&student.d_head, &student.launch);
    return fault;
}

static bt_fault run(const bt_call *call)
{
    bt_fault fault = NULL;
    for (int64_t first = 0; first < bt_size(call, 'A') && !fault; first += bt_head_chunk_rows(call))
        fault = run_chunk(call, first);
    return fault;
}

static double forward_flops(const bt_node *node)
{
    return 2 * (bt_node_volume(node, "Adv") + bt_node_volume(node, "Aev"));
}

static double backward_flops(const bt_node *node)
{
    int gemms = (node->out[OUT_D_HIDDEN] != BT_NONE) + (node->out[OUT_D_HEAD] != BT_NONE);
    return forward_flops(node) + 2 * gemms * bt_node_volume(node, "Adv");
}

const bt_op bt_op_kl_divergence_backward = {
    .name = "kl_divergence_backward",
    .signature = "Ad, vd, Ae, ve, A:f32, A:f32, A:f32, A:f32 -> Ad?, vd:f32?",
    .attributes = attributes,
    .accumulates = BT_BIT(OUT_D_HEAD),
    .unsplit = "de",
    .take_shard = bt_head_take_shard,
    .run = run,
    .workspace = workspace,
    .flops = backward_flops,
};

/* With a sharded vocabulary, each shard's gap weighs as much as the teacher's probability there. */
static void partition(bt_graph *g, const bt_mesh *mesh, bt_node node)
{
    const bt_node traced = node;
    const bool is_sharded = node.attributes[BT_HEAD_PARTS].integer > 0;
    for (int i = 0; is_sharded && i < OUTPUTS; i++)
        node.out[i] = bt_value_create(g, *bt_type_of(g, traced.out[i]));
    bt_graph_append(g, node);
    if (!is_sharded)
        return;
    bt_value own = bt_head_joint_logsumexp(g, bt_head_gather(g, mesh, &node, OUT_LOGSUMEXP));
    bt_head_finish(g, own, traced.out[OUT_LOGSUMEXP]);
    bt_value shards = bt_head_gather(g, mesh, &node, OUT_TEACHER_LOGSUMEXP);
    bt_value whole = bt_head_joint_logsumexp(g, shards);
    bt_value weighted = bt_multiply(g, bt_exp(g, bt_subtract(g, shards, whole)),
                                    bt_head_gather(g, mesh, &node, OUT_GAP));
    bt_head_finish(g, whole, traced.out[OUT_TEACHER_LOGSUMEXP]);
    bt_head_finish(g, bt_sum(g, weighted, 0, true), traced.out[OUT_GAP]);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.op = &bt_op_kl_divergence_backward;
    backward.in[BACKWARD_LOGSUMEXP] = node->out[OUT_LOGSUMEXP];
    backward.in[BACKWARD_TEACHER_LOGSUMEXP] = node->out[OUT_TEACHER_LOGSUMEXP];
    backward.in[D_GAP] = d_out[OUT_GAP];
    backward.in[D_LOGSUMEXP] = d_out[OUT_LOGSUMEXP];
    backward = bt_emit(g, backward);
    d_in[BT_HEAD_HIDDEN] = backward.out[OUT_D_HIDDEN];
    d_in[BT_HEAD_WEIGHT] = backward.out[OUT_D_HEAD];
}

const bt_op bt_op_kl_divergence = {
    .name = "kl_divergence",
    .signature = "Ad, vd, Ae, ve -> A:f32, A:f32, A:f32",
    .attributes = attributes,
    .auxiliary = BT_BIT(OUT_TEACHER_LOGSUMEXP),
    .unsplit = "de",
    .combined = BT_BIT(OUTPUTS) - 1,
    .take_shard = bt_head_take_shard,
    .partition = partition,
    .gradient = gradient,
    .run = run,
    .workspace = workspace,
    .flops = forward_flops,
};

/* Tensor ranks must hold the same ids of both heads, so the teacher's takes the student's size. */
static bt_value resized(bt_graph *g, bt_value head, int64_t size)
{
    bt_shape shape = bt_shape_of(g, head);
    if (shape.dims[0].size >= size)
        return bt_slice(g, head, 0, 0, size);
    shape.dims[0].size = size - shape.dims[0].size;
    shape.dims[0].role = BT_ROLE_NONE;
    return bt_concatenate(g, head, bt_full(g, bt_dtype_of(g, head), shape, 0), 0);
}

bt_value bt_kl_divergence(bt_graph *g, bt_prediction teacher, bt_prediction student,
                          double temperature)
{
    if (!(temperature > 0))
        return bt_graph_fail(g, "a temperature is above 0, not %g", temperature);
    const int64_t classes = bt_shape_of(g, student.head).dims[0].size;
    bt_node node = {
        &bt_op_kl_divergence,
        .in = {student.hidden, student.head, teacher.hidden, resized(g, teacher.head, classes)},
        .attributes = {[CLASSES] = {BT_MIN(classes, bt_shape_of(g, teacher.head).dims[0].size)},
                       [TEMPERATURE] = {.real = temperature},
                       [SOFT_CAP] = {.real = bt_logit_cap_of(g, student.head)},
                       [TEACHER_SOFT_CAP] = {.real = bt_logit_cap_of(g, teacher.head)}}};
    node = bt_emit(g, node);
    return bt_add(g, node.out[OUT_GAP],
                  bt_subtract(g, node.out[OUT_LOGSUMEXP], node.out[OUT_TEACHER_LOGSUMEXP]));
}
