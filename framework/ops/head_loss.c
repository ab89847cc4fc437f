/* The output head and its loss, a chunk of rows at a time. A chunk's logits turn into their own
 * gradient and are used up at once, so the op makes its gradients while it runs forward: a
 * separate backward op would have to compute the logits again. */
#include "ops/ops.h"

enum { IN_HIDDEN, IN_HEAD, IN_TARGETS, IN_SCALE };
enum { OUT_LOSS, OUT_D_HIDDEN, OUT_D_HEAD };
enum { ALIGNMENT = 256, ROW_UNIT = 64 };

/* The workspace holds the logits, then every row's loss, then the kernels' own workspace. */
typedef struct {
    int64_t rows, width, classes;
    int64_t chunk_rows, stride;
    size_t losses_offset, kernel_offset;
} layout;

typedef struct {
    int64_t first, rows;
} chunk;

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
    l.stride = bt_round_up(l.classes, ROW_UNIT);
    int64_t row_bytes = l.stride * (int64_t)bt_real_bytes(call->type);
    int64_t rows_in_budget = budget_bytes / row_bytes / least_rows * least_rows;
    l.chunk_rows = BT_MIN(l.rows, BT_MAX(least_rows, rows_in_budget));
    l.losses_offset = (size_t)bt_round_up(l.chunk_rows * row_bytes, ALIGNMENT);
    l.kernel_offset = l.losses_offset + (size_t)bt_round_up(l.rows * 4, ALIGNMENT);
    return l;
}

static void *rows_from(const bt_call *call, const layout *l, void *matrix, chunk part)
{
    size_t offset = (size_t)(part.first * l->width) * bt_real_bytes(call->type);
    return matrix ? (char *)matrix + offset : NULL;
}

enum { LOGITS, D_HIDDEN, D_HEAD, PRODUCTS };

/* A product whose `out` is NULL is not wanted. */
static void chunk_products(const bt_call *call, const layout *l, chunk part, void *logits,
                           bt_gemm_args products[PRODUCTS])
{
    const void *hidden = rows_from(call, l, call->in[IN_HIDDEN], part), *head = call->in[IN_HEAD];
    products[LOGITS] = (bt_gemm_args){
        .out_type = call->type,
        .m = part.rows,
        .n = l->classes,
        .k = l->width,
        .a = {hidden, l->width, true},
        .b = {head, l->width, true},
        .out = logits,
        .out_stride = l->stride,
    };
    products[D_HIDDEN] = (bt_gemm_args){
        .out_type = call->type,
        .m = part.rows,
        .n = l->width,
        .k = l->classes,
        .a = {logits, l->stride, true},
        .b = {head, l->width, false},
        .out = rows_from(call, l, call->out[OUT_D_HIDDEN], part),
        .out_stride = l->width,
    };
    products[D_HEAD] = (bt_gemm_args){
        .out_type = BT_REAL_F32,
        .m = l->classes,
        .n = l->width,
        .k = part.rows,
        .a = {logits, l->stride, false},
        .b = {hidden, l->width, false},
        .addend = part.first == 0 ? call->in[BT_ADDEND(OUT_D_HEAD)] : call->out[OUT_D_HEAD],
        .out = call->out[OUT_D_HEAD],
        .out_stride = l->width,
    };
    for (int i = 0; i < PRODUCTS; i++) {
        products[i].type = call->type;
        products[i].tf32 = call->tf32;
    }
}

static chunk chunk_at(const layout *l, int64_t first)
{
    return (chunk){first, BT_MIN(l->chunk_rows, l->rows - first)};
}

static bt_sum_args total_args(const bt_call *call, const layout *l, const float *losses)
{
    return (bt_sum_args){
        .count = l->rows,
        .x = losses,
        .scale = call->in[IN_SCALE],
        .addend = call->in[BT_ADDEND(OUT_LOSS)],
        .total = call->out[OUT_LOSS],
    };
}

static size_t workspace(const bt_call *call)
{
    layout l = layout_of(call);
    bt_sum_args total = total_args(call, &l, call->launch.workspace);
    size_t most = bt_sum_workspace(&total, call->target);
    for (int64_t first = 0; first < l.rows; first += l.chunk_rows) {
        bt_gemm_args products[PRODUCTS];
        chunk_products(call, &l, chunk_at(&l, first), call->launch.workspace, products);
        for (int i = 0; i < PRODUCTS; i++) {
            size_t bytes = products[i].out ? bt_gemm_workspace(&products[i], call->target) : 0;
            most = BT_MAX(most, bytes);
        }
    }
    return l.kernel_offset + most;
}

static bt_fault run_chunk(const bt_call *call, const layout *l, chunk part, void *logits,
                          float *losses)
{
    bt_gemm_args products[PRODUCTS];
    chunk_products(call, l, part, logits, products);
    bt_cross_entropy_args entropy = {
        .type = call->type,
        .rows = part.rows,
        .classes = l->classes,
        .stride = l->stride,
        .gradient = products[D_HIDDEN].out || products[D_HEAD].out,
        .targets = (const int32_t *)call->in[IN_TARGETS] + part.first,
        .scale = call->in[IN_SCALE],
        .logits = logits,
        .losses = losses + part.first,
    };
    bt_fault fault = BT_LAUNCH(call, gemm, &products[LOGITS]);
    if (!fault)
        fault = BT_LAUNCH(call, cross_entropy, &entropy);
    for (int i = D_HIDDEN; i < PRODUCTS && !fault; i++)
        fault = products[i].out ? BT_LAUNCH(call, gemm, &products[i]) : NULL;
    return fault;
}

static bt_fault run(const bt_call *outer)
{
    layout l = layout_of(outer);
    char *logits = outer->launch.workspace;
    float *losses = (float *)(logits + l.losses_offset);
    bt_call call = *outer;
    call.launch.workspace = logits + l.kernel_offset;

    bt_fault fault = NULL;
    for (int64_t first = 0; first < l.rows && !fault; first += l.chunk_rows)
        fault = run_chunk(&call, &l, chunk_at(&l, first), logits, losses);
    bt_sum_args total = total_args(&call, &l, losses);
    return fault ? fault : BT_LAUNCH(&call, sum, &total);
}

static double flops(const bt_node *node)
{
    int products = 1 + (node->out[OUT_D_HIDDEN] != BT_NONE) + (node->out[OUT_D_HEAD] != BT_NONE);
    return 2.0 * products * bt_node_extent(node, 'A') * bt_node_extent(node, 'd') *
           bt_node_extent(node, 'v');
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    d_in[IN_HIDDEN] = bt_scale(g, node->out[OUT_D_HIDDEN], d_out[OUT_LOSS]);
    d_in[IN_HEAD] = bt_scale(g, node->out[OUT_D_HEAD], d_out[OUT_LOSS]);
}

const bt_op bt_op_head_loss = {
    .name = "head_loss",
    .signature = "Ad, vd, A:i32, :f32 -> :f32, Ad?, vd:f32?",
    .accumulates = BT_BIT(OUT_LOSS) | BT_BIT(OUT_D_HEAD),
    .auxiliary = BT_BIT(OUT_D_HIDDEN) | BT_BIT(OUT_D_HEAD),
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
