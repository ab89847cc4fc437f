/* The output head and its loss, a chunk of rows at a time. A chunk's logits turn into their own
 * gradient and are used up at once, so the op makes its gradients while it runs forward: a
 * separate backward op would have to compute the logits again. */
#include "ops/ops.h"

enum { IN_HIDDEN, IN_HEAD, IN_TARGETS, IN_SCALE };
enum { OUT_LOSS, OUT_D_HIDDEN, OUT_D_HEAD };
enum { FIRST_CLASS, ALL_CLASSES, AXIS, PARTS }; /* all 0 unless the classes are split */
enum { ALIGNMENT = 256 };

/* The workspace holds every row's loss, then each part's log sums of a chunk, then the kernels' own
 * workspace. */
typedef struct {
    int64_t rows, width, classes;
    int64_t chunk_rows;
    size_t log_sums_offset, kernel_offset;
} layout;

/* Every chunk reads and writes the head's whole gradient, so chunks have a least size. On a GPU
 * it also makes the hidden states' gradient whole waves of 66 tiles of 256 x 256. */
static int64_t least_chunk_rows(bt_target target, int64_t width)
{
    if (target == BT_TARGET_CPU)
        return 256;
    int64_t wave_rows = 256 * BT_MAX(1, 66 / bt_ceil_div(width, 256));
    return bt_round_up(4096, BT_MIN(wave_rows, 8192));
}

static layout layout_of(const bt_call *call)
{
    int64_t least_rows = least_chunk_rows(call->target, bt_size(call, 'd'));
    int64_t budget_bytes = call->target == BT_TARGET_CUDA ? 256 << 20 : 8 << 20;

    layout l = {.rows = bt_size(call, 'A'), .width = bt_size(call, 'd')};
    l.classes = bt_size(call, 'v');
    /* Parts of unequal size must still cut the rows alike. */
    const bt_attribute *split = call->node->attributes;
    int64_t parts = split[PARTS].integer;
    int64_t widest = parts ? bt_ceil_div(split[ALL_CLASSES].integer, parts) : l.classes;
    int64_t row_bytes = widest * (int64_t)bt_real_bytes(call->type);
    int64_t rows_in_budget = budget_bytes / row_bytes / least_rows * least_rows;
    l.chunk_rows = BT_MIN(l.rows, BT_MAX(least_rows, rows_in_budget));
    l.log_sums_offset = (size_t)bt_round_up(l.rows * 4, ALIGNMENT);
    l.kernel_offset = l.log_sums_offset + (size_t)bt_round_up(parts * l.chunk_rows * 4, ALIGNMENT);
    return l;
}

static void *rows_from(const bt_call *call, const layout *l, void *matrix, int64_t first)
{
    size_t offset = (size_t)(first * l->width) * bt_real_bytes(call->type);
    return matrix ? (char *)matrix + offset : NULL;
}

static bt_head_loss_args chunk_args(const bt_call *call, const layout *l, int64_t first)
{
    return (bt_head_loss_args){
        .type = call->type,
        .tf32 = call->tf32,
        .rows = BT_MIN(l->chunk_rows, l->rows - first),
        .width = l->width,
        .classes = l->classes,
        .hidden = rows_from(call, l, call->in[IN_HIDDEN], first),
        .head = call->in[IN_HEAD],
        .head_plain = call->in[BT_HEAD_LOSS_FP8],
        .head_scale = call->in[BT_HEAD_LOSS_FP8 + 1],
        .scale = call->in[IN_SCALE],
        .d_hidden = rows_from(call, l, call->out[OUT_D_HIDDEN], first),
        .d_head = call->out[OUT_D_HEAD],
        .d_head_addend = first == 0 ? call->in[BT_RESIDUAL(OUT_D_HEAD)] : call->out[OUT_D_HEAD],
    };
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
    bt_head_loss_args largest = chunk_args(call, &l, 0);
    return l.kernel_offset + BT_MAX(bt_sum_workspace(&total, call->target),
                                    bt_head_loss_workspace(&largest, call->target));
}

/* The ranks need only each other's log sums, a number a row, to finish their own logits. */
static bt_fault run_split_chunk(const bt_call *call, const bt_head_loss_args *chunk,
                                float *logsumexp)
{
    const bt_attribute *split = call->node->attributes;
    const bt_kernels *kernels = call->kernels;
    bt_axis axis = (bt_axis)split[AXIS].integer;
    bt_head_steps steps = bt_head_steps_of(chunk, &call->launch, call->target);
    float *own = logsumexp + bt_mesh_index(&call->groups->mesh, axis) * chunk->rows;
    bt_logsumexp_args summary = {chunk->type,          chunk->rows,          chunk->classes,
                                 steps.entropy.stride, steps.entropy.logits, own};
    bt_split_cross_entropy_args entropy = {steps.entropy, split[FIRST_CLASS].integer,
                                           split[PARTS].integer, logsumexp};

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
        bt_head_loss_args chunk = chunk_args(&call, &l, first);
        chunk.targets = (const int32_t *)call.in[IN_TARGETS] + first;
        chunk.losses = losses + first;
        fault = call.node->attributes[PARTS].integer
                    ? run_split_chunk(&call, &chunk, losses + l.log_sums_offset / sizeof *losses)
                    : BT_LAUNCH(&call, head_loss, &chunk);
    }
    bt_sum_args total = total_args(&call, &l, losses);
    return fault ? fault : BT_LAUNCH(&call, sum, &total);
}

static double flops(const bt_node *node)
{
    int products = 1 + (node->out[OUT_D_HIDDEN] != BT_NONE) + (node->out[OUT_D_HEAD] != BT_NONE);
    return 2.0 * products * bt_node_extent(node, 'A') * bt_node_extent(node, 'd') *
           bt_node_extent(node, 'v');
}

static bool localise(bt_node *node, const bt_split *split)
{
    if (split->letter == 'v') {
        node->attributes[FIRST_CLASS].integer = split->first;
        node->attributes[ALL_CLASSES].integer = split->whole;
        node->attributes[AXIS].integer = split->axis;
        node->attributes[PARTS].integer = split->parts;
    }
    return true;
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    d_in[IN_HIDDEN] = bt_scale(g, node->out[OUT_D_HIDDEN], d_out[OUT_LOSS]);
    d_in[IN_HEAD] = bt_scale(g, node->out[OUT_D_HEAD], d_out[OUT_LOSS]);
}

const bt_op bt_op_head_loss = {
    .name = "head_loss",
    .signature = "Ad, vd, A:i32, :f32, vd:f8?, :f32? -> :f32, Ad?, vd:f32?",
    .attributes = "first:integer classes:integer axis:integer parts:integer",
    .accumulates = BT_BIT(OUT_LOSS) | BT_BIT(OUT_D_HEAD),
    .auxiliary = BT_BIT(OUT_D_HIDDEN) | BT_BIT(OUT_D_HEAD),
    .unsplit = "d",
    .localise = localise,
    .gradient = gradient,
    .run = run,
    .workspace = workspace,
    .flops = flops,
};

bt_value bt_head_loss(bt_graph *g, bt_value hidden, bt_value head, bt_value targets, bt_value scale)
{
    bt_node node = {&bt_op_head_loss, .in = {hidden, head, targets, scale}};
    return bt_emit(g, node).out[OUT_LOSS];
}
