/* The MoE experts' forward and backward passes, as the steps in experts.h. */
#include "kernels/experts.h"

#include "kernels/workspace.h"

#define STEP(call)                                                                                 \
    do {                                                                                           \
        bt_fault fault = (call);                                                                   \
        if (fault)                                                                                 \
            return fault;                                                                          \
    } while (0)

/* The arrays in the workspace, each with a line for every row. */
typedef struct {
    bt_sorting sorting;
    void *wide, *pairs, *hidden;
    float *row_gates, *partials;
    /* In fp8: the rows that are multiplied by weights, and a weight gradient's two operands. */
    uint8_t *plain, *outputs_transposed, *inputs_transposed;
    float *scale, *inputs_scale; /* the first is of the first two */
    float *maxima;               /* of `hidden` and `pairs` */
    bt_workspace rest;
} layout;

static bool is_fp8(const bt_experts_args *args)
{
    return args->up_scale != NULL;
}

static int64_t greater(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static void lay_out_fp8(const bt_experts_args *args, bool backward, layout *l)
{
    const int64_t widest = greater(args->width, 2 * args->hidden);
    l->plain = bt_workspace_take(&l->rest, l->sorting.capacity * widest);
    if (backward)
        l->outputs_transposed = bt_workspace_take(&l->rest, l->sorting.capacity * widest);
    l->inputs_transposed = l->wide; /* which is free between the bias gradients and dx */
    l->scale = bt_workspace_take(&l->rest, sizeof(float));
    l->inputs_scale = bt_workspace_take(&l->rest, sizeof(float));
    l->maxima = bt_workspace_take(&l->rest, 2 * sizeof(float));
}

static int64_t most_choices(const bt_experts_args *args)
{
    return args->tokens * bt_least(args->top_k, args->experts);
}

static int32_t padding_unit(const bt_experts_args *args)
{
    return is_fp8(args) ? 2 * BT_GROUP_UNIT : BT_GROUP_UNIT;
}

int64_t bt_experts_backward_rows(const bt_experts_args *args)
{
    return bt_round_up(most_choices(args), padding_unit(args)) + args->experts * padding_unit(args);
}

/* `pairs` is in the workspace unless it is given. */
static layout lay_out(const bt_experts_args *args, bool backward, void *pairs, void *workspace)
{
    const int64_t count = args->tokens * args->top_k, index = sizeof(int32_t);
    const int32_t unit = backward ? padding_unit(args) : 0;
    const int64_t rows = backward ? bt_experts_backward_rows(args) : most_choices(args);
    const int64_t column = rows * (int64_t)bt_real_bytes(args->type);
    layout l = {.sorting = {count, rows, unit}, .rest = {workspace}};
    l.sorting.offsets = bt_workspace_take(&l.rest, (args->experts + 1) * index);
    l.sorting.bare_offsets = bt_workspace_take(&l.rest, (args->experts + 1) * index);
    l.sorting.places = bt_workspace_take(&l.rest, count * index);
    l.sorting.sources = bt_workspace_take(&l.rest, rows * index);
    l.sorting.tallies =
        bt_workspace_take(&l.rest, bt_ceil_div(count, BT_SORT_PIECE) * args->experts * index);
    l.wide = bt_workspace_take(
        &l.rest, greater(column * args->width, is_fp8(args) ? rows * args->hidden : 0));
    l.hidden = bt_workspace_take(&l.rest, column * args->hidden);
    l.pairs = pairs ? pairs : bt_workspace_take(&l.rest, column * 2 * args->hidden);
    if (backward) {
        const int64_t floats = rows * (int64_t)sizeof(float);
        l.row_gates = bt_workspace_take(&l.rest, floats);
        l.partials = bt_workspace_take(&l.rest, floats * bt_gate_gradient_partials(args));
    }
    if (is_fp8(args))
        lay_out_fp8(args, backward, &l);
    return l;
}

/* Each expert's matrix, of `outputs` x `inputs`. */
typedef struct {
    int64_t outputs, inputs;
    const void *data, *transposed;
    const float *scale;
} weights;

static weights up_of(const bt_experts_args *args, const void *transposed)
{
    return (weights){2 * args->hidden, args->width, args->up, transposed, args->up_scale};
}

static weights down_of(const bt_experts_args *args, const void *transposed)
{
    return (weights){args->width, args->hidden, args->down, transposed, args->down_scale};
}

/* In fp8, the rows are read from their plain copy. */
static bt_grouped_gemm_args projection(const bt_experts_args *args, const layout *l,
                                       const void *rows, weights w, void *out)
{
    const bt_gemm_args matmul = {
        .type = args->type,
        .out_type = args->type,
        .tf32 = args->tf32,
        .m = l->sorting.capacity,
        .n = w.outputs,
        .k = w.inputs,
        .a = {is_fp8(args) ? l->plain : rows, w.inputs, true},
        .b = {w.data, w.inputs, true},
        .out = out,
        .out_stride = w.outputs,
        .a_scale = l->scale,
        .b_scale = w.scale,
    };
    return (bt_grouped_gemm_args){matmul, args->experts, l->sorting.offsets, BT_GROUPS_STACKED_N};
}

static bt_grouped_gemm_args input_gradient(const bt_experts_args *args, const layout *l,
                                           const void *dy, weights w, void *dx)
{
    bt_grouped_gemm_args p =
        projection(args, l, dy, (weights){w.inputs, w.outputs, .scale = w.scale}, dx);
    p.matmul.b = is_fp8(args) ? (bt_gemm_operand){w.transposed, args->experts * w.outputs, true}
                              : (bt_gemm_operand){w.data, w.inputs, false};
    p.grouping = BT_GROUPS_STACKED_K;
    return p;
}

static bt_grouped_gemm_args weight_gradient(const bt_experts_args *args, const layout *l,
                                            const void *dy, const void *x, weights w, float *out,
                                            const float *addend)
{
    bt_gemm_args matmul = {
        .type = args->type,
        .out_type = BT_REAL_F32,
        .tf32 = args->tf32,
        .m = w.outputs,
        .n = w.inputs,
        .k = l->sorting.capacity,
        .a = {dy, w.outputs, false},
        .b = {x, w.inputs, false},
        .addend = addend,
        .out = out,
        .out_stride = w.inputs,
        .a_scale = l->scale,
        .b_scale = l->inputs_scale,
    };
    if (is_fp8(args)) {
        matmul.a = (bt_gemm_operand){l->outputs_transposed, matmul.k, true};
        matmul.b = (bt_gemm_operand){l->inputs_transposed, matmul.k, true};
    }
    return (bt_grouped_gemm_args){matmul, args->experts, l->sorting.offsets, BT_GROUPS_DIVIDE_K};
}

static bt_grouped_gemm_args up_matmul(const bt_experts_args *args, const layout *l)
{
    return projection(args, l, l->wide, up_of(args, NULL), l->pairs);
}

typedef struct {
    bt_grouped_gemm_args d_hidden, d_down, d_up, dx;
} backward_matmuls;

static backward_matmuls matmuls_of(const bt_experts_backward_args *args, const layout *l)
{
    const bt_experts_args *f = &args->forward;
    const weights up = up_of(f, args->up_transposed), down = down_of(f, args->down_transposed);
    return (backward_matmuls){
        input_gradient(f, l, l->wide, down, l->hidden),
        weight_gradient(f, l, l->wide, l->hidden, down, args->d_down, args->d_down_addend),
        weight_gradient(f, l, l->pairs, l->wide, up, args->d_up, args->d_up_addend),
        input_gradient(f, l, l->pairs, up, l->wide),
    };
}

/* A CPU widens one group's fp8 operands at a time, and a GPU copies every group's b in tf32. */
static size_t matmuls_workspace(const bt_experts_args *args, const bt_grouped_gemm_args *matmuls,
                                size_t count, bt_target target)
{
    size_t most = 0;
    for (size_t i = 0; i < count && (args->tf32 || is_fp8(args)); i++) {
        bt_gemm_args whole =
            is_fp8(args) ? matmuls[i].matmul : bt_grouped_gemm_stacked(&matmuls[i]);
        whole.a_scale = args->up_scale; /* a layout that is only counted has no pointers */
        const size_t bytes = bt_gemm_workspace(&whole, target);
        most = bytes > most ? bytes : most;
    }
    return most;
}

size_t bt_experts_workspace(const bt_experts_args *args, bt_target target)
{
    const layout l = lay_out(args, false, args->saved, NULL);
    const bt_grouped_gemm_args matmuls[] = {up_matmul(args, &l),
                                            projection(args, &l, NULL, down_of(args, NULL), NULL)};
    return l.rest.taken + matmuls_workspace(args, matmuls, 2, target);
}

size_t bt_experts_backward_workspace(const bt_experts_backward_args *args, bt_target target)
{
    const layout l = lay_out(&args->forward, true, args->d_pairs, NULL);
    const backward_matmuls p = matmuls_of(args, &l);
    const bt_grouped_gemm_args matmuls[] = {p.d_hidden, p.d_down, p.d_up, p.dx};
    return l.rest.taken + matmuls_workspace(&args->forward, matmuls, 4, target);
}

static bt_fault sort(const bt_experts_args *args, const layout *l, const bt_experts_steps *steps,
                     const bt_launch *launch)
{
    if (args->experts > BT_MAX_EXPERTS || l->sorting.count > 1 << 30)
        return "experts take at most 2^30 choices among 1024 at once: use a smaller micro-batch";
    return steps->sort(args, &l->sorting, launch);
}

/* What the next GEMMs take some rows for, which in fp8 decides the copies that are made. */
typedef enum { TO_PROJECT, AS_GRADIENT, AS_INPUTS } rows_use;

static bt_quantize_rows_args copies_of(const bt_experts_args *args, const layout *l, const void *x,
                                       int64_t columns, rows_use use)
{
    bt_quantize_args matrix = {args->type, l->sorting.capacity, columns, .x = x};
    matrix.plain = use == AS_INPUTS ? NULL : l->plain;
    matrix.transposed = use == AS_INPUTS     ? l->inputs_transposed
                        : use == AS_GRADIENT ? l->outputs_transposed
                                             : NULL;
    matrix.scale = use == AS_INPUTS ? l->inputs_scale : l->scale;
    return (bt_quantize_rows_args){*args, l->sorting, matrix, false};
}

/* Gathers tokens into `wide`, or in fp8 straight into their copies. */
static bt_fault dispatch(const bt_experts_args *args, const layout *l, const void *tokens,
                         rows_use use, const bt_experts_steps *steps, const bt_launch *launch)
{
    if (!is_fp8(args))
        return steps->gather(&(bt_rows_args){*args, l->sorting, tokens, l->wide}, launch);
    bt_quantize_rows_args copies = copies_of(args, l, tokens, args->width, use);
    copies.gathers = true;
    return steps->quantize(&copies, launch);
}

/* In fp8, quantises `hidden`, or `pairs` as a gradient. The step before may have taken the amax. */
static bt_fault quantize(const bt_experts_args *args, const layout *l, rows_use use,
                         bool amax_known, const bt_experts_steps *steps, const bt_launch *launch)
{
    if (!is_fp8(args))
        return NULL;
    const bool of_pairs = use == AS_GRADIENT;
    bt_quantize_rows_args copies =
        copies_of(args, l, of_pairs ? l->pairs : l->hidden, (1 + of_pairs) * args->hidden, use);
    copies.matrix.maximum = amax_known ? l->maxima + of_pairs : NULL;
    return steps->quantize(&copies, launch);
}

/* Only plain SwiGLU is the grouped GEMM's own epilogue. */
static bool fuses_activation(const bt_experts_args *args)
{
    return args->activation == BT_EXPERT_SWIGLU && !args->up_bias;
}

/* The dispatch, the up-projection and its activation. */
static bt_fault project_up(const bt_experts_args *args, const layout *l, bool activates,
                           const bt_experts_steps *steps, const bt_launch *launch)
{
    bt_grouped_gemm_args up = up_matmul(args, l);
    const bool fused = activates && fuses_activation(args);
    if (fused) {
        up.matmul.epilogue = BT_EPILOGUE_ACTIVATE;
        up.matmul.function = BT_ACTIVATE_SWIGLU;
        up.matmul.activated = l->hidden;
        up.matmul.maximum = l->maxima;
    }
    STEP(dispatch(args, l, args->x, TO_PROJECT, steps, launch));
    STEP(steps->multiply(&up, launch));
    if (fused || (!activates && !args->up_bias))
        return NULL;
    return steps->activate(&(bt_expert_activation_args){*args, l->sorting, l->pairs, l->hidden},
                           launch);
}

static bt_fault sum_bias_gradients(const bt_experts_backward_args *args, const layout *l,
                                   const bt_experts_steps *steps, const bt_launch *launch)
{
    const bt_experts_args *f = &args->forward;
    const bt_bias_gradient_args biases[] = {
        {f->type, f->experts, f->width, l->sorting, l->wide, f->gates, args->d_down_bias_addend,
         args->d_down_bias},
        {f->type, f->experts, 2 * f->hidden, l->sorting, l->pairs, NULL, args->d_up_bias_addend,
         args->d_up_bias},
    };
    for (size_t i = 0; i < sizeof biases / sizeof *biases; i++)
        if (biases[i].sums)
            STEP(steps->bias_gradient(&biases[i], launch));
    return NULL;
}

bt_fault bt_experts_run(const bt_experts_args *args, const bt_experts_steps *steps,
                        const bt_launch *launch)
{
    const layout l = lay_out(args, false, args->saved, launch->workspace);
    const bt_launch rest = bt_workspace_rest(&l.rest, launch);
    const bt_grouped_gemm_args down = projection(args, &l, l.hidden, down_of(args, NULL), l.wide);
    STEP(sort(args, &l, steps, &rest));
    STEP(project_up(args, &l, true, steps, &rest));
    STEP(quantize(args, &l, TO_PROJECT, fuses_activation(args), steps, &rest));
    STEP(steps->multiply(&down, &rest));
    return steps->combine(&(bt_rows_args){*args, l.sorting, l.wide, args->y}, &rest);
}

/* From dy to the gradients of the gates, the biases and `pairs`. */
static bt_fault differentiate_down(const bt_experts_backward_args *args, const layout *l,
                                   const bt_experts_steps *steps, const bt_launch *launch)
{
    const bt_experts_args *f = &args->forward;
    const backward_matmuls matmuls = matmuls_of(args, l);
    const bt_gate_gradient_args gates = {
        *f,        l->sorting,   matmuls.d_hidden, f->saved ? f->saved : l->pairs,
        l->hidden, l->pairs,     args->d_gates,    l->wide,
        l->maxima, l->row_gates, l->partials};
    STEP(dispatch(f, l, args->dy, AS_GRADIENT, steps, launch));
    if (is_fp8(f) && (f->down_bias || args->d_down_bias))
        STEP(steps->gather(&(bt_rows_args){*f, l->sorting, args->dy, l->wide}, launch));
    STEP(steps->gate_gradient(&gates, launch));
    STEP(sum_bias_gradients(args, l, steps, launch));
    if (!args->d_down)
        return NULL;
    STEP(quantize(f, l, AS_INPUTS, true, steps, launch));
    return steps->multiply(&matmuls.d_down, launch);
}

bt_fault bt_experts_run_backward(const bt_experts_backward_args *args,
                                 const bt_experts_steps *steps, const bt_launch *launch)
{
    const bt_experts_args *f = &args->forward;
    const layout l = lay_out(f, true, args->d_pairs, launch->workspace);
    const bt_launch rest = bt_workspace_rest(&l.rest, launch);
    const backward_matmuls matmuls = matmuls_of(args, &l);
    bt_rows_args dx = {*f, l.sorting, l.wide, args->dx};
    dx.args.gates = NULL;
    dx.args.addend = NULL;
    dx.args.down_bias = NULL;

    STEP(sort(f, &l, steps, &rest));
    if (args->dy && !f->saved)
        STEP(project_up(f, &l, false, steps, &rest));
    if (args->dy)
        STEP(differentiate_down(args, &l, steps, &rest));
    STEP(quantize(f, &l, AS_GRADIENT, args->dy != NULL, steps, &rest));
    if (args->d_up) {
        STEP(dispatch(f, &l, f->x, AS_INPUTS, steps, &rest));
        STEP(steps->multiply(&matmuls.d_up, &rest));
    }
    if (!args->dy)
        return NULL;
    STEP(steps->multiply(&matmuls.dx, &rest));
    return steps->combine(&dx, &rest);
}
