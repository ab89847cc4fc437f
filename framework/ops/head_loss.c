/* The fused LM head and cross-entropy, a chunk of rows at a time. A chunk's logits turn into their
 * own gradient and are used up at once, so the op makes its gradients while it runs forward: a
 * separate backward op would have to recompute the logits. */
#include "blutrain/math.h"
#include "ops/head_chunks.h"

enum { IN_SCALE = BT_HEAD_TARGETS + 1 };
enum { OUT_LOSS, OUT_D_HIDDEN, OUT_D_HEAD = BT_HEAD_LOSS_D_HEAD };
enum { ALIGNMENT = 256 };

/* The workspace holds every row's loss, then each shard's logsumexp of a chunk, then the kernels'
 * own workspace. */
typedef struct {
    int64_t rows, chunk_rows;
    size_t logsumexp_offset, kernel_offset;
} layout;

static layout layout_of(const bt_call *call)
{
    int64_t parts = call->node->attributes[BT_HEAD_PARTS].integer;
    layout l = {bt_size(call, 'A'), .chunk_rows = bt_head_chunk_rows(call)};
    l.logsumexp_offset = (size_t)bt_round_up(l.rows * 4, ALIGNMENT);
    l.kernel_offset = l.logsumexp_offset + (size_t)bt_round_up(parts * l.chunk_rows * 4, ALIGNMENT);
    return l;
}

static bt_head_loss_args chunk_args(const bt_call *call, int64_t first)
{
    bt_head_loss_args args = bt_head_chunk(call, first, call->out[OUT_D_HIDDEN], OUT_D_HEAD);
    args.head_plain = call->in[BT_HEAD_LOSS_FP8];
    args.head_scale = call->in[BT_HEAD_LOSS_FP8 + 1];
    args.scale = call->in[IN_SCALE];
    return args;
}

static bt_sum_args total_args(const bt_call *call, const layout *l, const float *losses)
{
    return (bt_sum_args){
        .count = l->rows,
        .x = losses,
        .scale = call->in[IN_SCALE],
        .addend = call->in[BT_RESIDUAL(OUT_LOSS)],
        .total = call->out[OUT_LOSS],
    };
}

static size_t workspace(const bt_call *call)
{
    layout l = layout_of(call);
    bt_sum_args total = total_args(call, &l, call->launch.workspace);
    bt_head_loss_args largest = chunk_args(call, 0);
    return l.kernel_offset + BT_MAX(bt_sum_workspace(&total, call->target),
                                    bt_head_loss_workspace(&largest, call->target));
}

/* Vocabulary-parallel cross-entropy: the ranks need only each other's logsumexp, a number a row, to
 * finish their own logits. */
static bt_fault run_split_chunk(const bt_call *call, const bt_head_loss_args *chunk,
                                float *logsumexp)
{
    const bt_attribute *split = call->node->attributes;
    const bt_kernels *kernels = call->kernels;
    bt_axis axis = (bt_axis)split[BT_HEAD_AXIS].integer;
    bt_head_steps steps = bt_head_steps_of(chunk, &call->launch, call->target);
    float *own = logsumexp + bt_mesh_index(&call->groups->mesh, axis) * chunk->rows;
    bt_logsumexp_args summary = {chunk->type,          chunk->rows,          chunk->classes,
                                 steps.entropy.stride, steps.entropy.logits, own};
    bt_split_cross_entropy_args entropy = {steps.entropy, split[BT_HEAD_FIRST_CLASS].integer,
                                           split[BT_HEAD_PARTS].integer, logsumexp};

    bt_fault fault = kernels->gemm(&steps.logits, &steps.launch);
    if (!fault)
        fault = kernels->logsumexp(&summary, &steps.launch);
    if (!fault)
        fault = BT_COLLECTIVE(call->groups, all_gather, axis, &steps.launch, own, logsumexp,
                              (size_t)chunk->rows * sizeof *own);
    if (!fault)
        fault = kernels->split_cross_entropy(&entropy, &steps.launch);
    if (!fault && chunk->d_hidden)
        fault = kernels->gemm(&steps.d_hidden, &steps.launch);
    if (!fault && chunk->d_head)
        fault = kernels->gemm(&steps.d_head, &steps.launch);
    return fault;
}

static bt_fault run(const bt_call *outer)
{
    layout l = layout_of(outer);
    float *losses = outer->launch.workspace;
    bt_call call = *outer;
    call.launch.workspace = (char *)losses + l.kernel_offset;

    bt_fault fault = NULL;
    for (int64_t first = 0; first < l.rows && !fault; first += l.chunk_rows) {
        bt_head_loss_args chunk = chunk_args(&call, first);
        chunk.losses = losses + first;
        fault = call.node->attributes[BT_HEAD_PARTS].integer
                    ? run_split_chunk(&call, &chunk, losses + l.logsumexp_offset / sizeof *losses)
                    : BT_LAUNCH(&call, head_loss, &chunk);
    }
    bt_sum_args total = total_args(&call, &l, losses);
    return fault ? fault : BT_LAUNCH(&call, sum, &total);
}

static double flops(const bt_node *node)
{
    int gemms = 1 + (node->out[OUT_D_HIDDEN] != BT_NONE) + (node->out[OUT_D_HEAD] != BT_NONE);
    return 2.0 * gemms * bt_node_extent(node, 'A') * bt_node_extent(node, 'd') *
           bt_node_extent(node, 'v');
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    d_in[BT_HEAD_HIDDEN] = bt_scale(g, node->out[OUT_D_HIDDEN], d_out[OUT_LOSS]);
    d_in[BT_HEAD_WEIGHT] = bt_scale(g, node->out[OUT_D_HEAD], d_out[OUT_LOSS]);
}

const bt_op bt_op_head_loss = {
    .name = "head_loss",
    .signature = "Ad, vd, A:i32, :f32, vd:f8?, :f32? -> :f32, Ad?, vd:f32?",
    .attributes = BT_HEAD_SHARD_ATTRIBUTES,
    .accumulates = BT_BIT(OUT_LOSS) | BT_BIT(OUT_D_HEAD),
    .auxiliary = BT_BIT(OUT_D_HIDDEN) | BT_BIT(OUT_D_HEAD),
    .communicates = true,
    .unsplit = "d",
    .take_shard = bt_head_take_shard,
    .gradient = gradient,
    .run = run,
    .workspace = workspace,
    .flops = flops,
};

bt_value bt_head_loss(bt_graph *g, bt_value hidden, bt_value head, bt_value targets, bt_value scale)
{
    if (bt_logit_cap_of(g, head) > 0) {
        bt_value log_probs = bt_log_probs(g, hidden, head, targets).log_probs;
        return bt_multiply(g, bt_times(g, bt_sum_all(g, log_probs), -1), scale);
    }
    bt_node node = {&bt_op_head_loss, .in = {hidden, head, targets, scale}};
    return bt_emit(g, node).out[OUT_LOSS];
}
