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
    bt_workspace rest;
} layout;

static layout lay_out(const bt_experts_args *args, bool backward, void *workspace)
{
    const int64_t count = args->tokens * args->top_k, index = sizeof(int32_t);
    const int64_t rows = args->tokens * bt_least(args->top_k, args->experts) +
                         (backward ? args->experts * BT_GROUP_UNIT : 0);
    const int64_t column = rows * (int64_t)bt_real_bytes(args->type);
    layout l = {.sorting = {count, rows, backward}, .rest = {workspace}};
    l.sorting.offsets = bt_workspace_take(&l.rest, (args->experts + 1) * index);
    l.sorting.bare_offsets = bt_workspace_take(&l.rest, args->experts * index);
    l.sorting.places = bt_workspace_take(&l.rest, count * index);
    l.sorting.sources = bt_workspace_take(&l.rest, rows * index);
    l.sorting.tallies =
        bt_workspace_take(&l.rest, bt_ceil_div(count, BT_SORT_PIECE) * args->experts * index);
    l.wide = bt_workspace_take(&l.rest, column * args->width);
    l.hidden = bt_workspace_take(&l.rest, column * args->hidden);
    l.pairs = args->saved && !backward ? args->saved
                                       : bt_workspace_take(&l.rest, column * 2 * args->hidden);
    return l;
}

/* rows x weights, which are [n, k] when `k_major`, or else [k, n]. */
static bt_grouped_gemm_args by_weights(const bt_experts_args *args, const layout *l,
                                       const void *rows, int64_t k, const void *weights,
                                       bool k_major, void *out, int64_t n)
{
    const bt_gemm_args matmul = {
        .type = args->type,
        .out_type = args->type,
        .tf32 = args->tf32,
        .m = l->sorting.capacity,
        .n = n,
        .k = k,
        .a = {rows, k, true},
        .b = {weights, k_major ? k : n, k_major},
        .out = out,
        .out_stride = n,
    };
    return (bt_grouped_gemm_args){matmul, args->experts, l->sorting.offsets};
}

static bt_grouped_gemm_args weight_gradient(const bt_experts_args *args, const layout *l,
                                            const void *dy, int64_t outputs, const void *x,
                                            int64_t inputs, float *out, const float *addend)
{
    const bt_gemm_args matmul = {
        .type = args->type,
        .out_type = BT_REAL_F32,
        .tf32 = args->tf32,
        .m = outputs,
        .n = inputs,
        .k = l->sorting.capacity,
        .a = {dy, outputs, false},
        .b = {x, inputs, false},
        .addend = addend,
        .out = out,
        .out_stride = inputs,
    };
    return (bt_grouped_gemm_args){matmul, args->experts, l->sorting.offsets};
}

static bt_grouped_gemm_args up_matmul(const bt_experts_args *args, const layout *l)
{
    return by_weights(args, l, l->wide, args->width, args->up, true, l->pairs, 2 * args->hidden);
}

typedef struct {
    bt_grouped_gemm_args d_hidden, d_down, d_up, dx;
} backward_matmuls;

static backward_matmuls matmuls_of(const bt_experts_backward_args *args, const layout *l)
{
    const bt_experts_args *f = &args->forward;
    const int64_t width = f->width, hidden = f->hidden;
    return (backward_matmuls){
        by_weights(f, l, l->wide, width, f->down, false, l->hidden, hidden),
        weight_gradient(f, l, l->wide, width, l->hidden, hidden, args->d_down, args->d_down_addend),
        weight_gradient(f, l, l->pairs, 2 * hidden, l->wide, width, args->d_up, args->d_up_addend),
        by_weights(f, l, l->pairs, 2 * hidden, f->up, false, l->wide, width),
    };
}

size_t bt_experts_workspace(const bt_experts_args *args, bt_target target)
{
    (void)target;
    return lay_out(args, false, NULL).rest.taken;
}

size_t bt_experts_backward_workspace(const bt_experts_backward_args *args, bt_target target)
{
    const layout l = lay_out(&args->forward, true, NULL);
    const backward_matmuls p = matmuls_of(args, &l);
    const bt_grouped_gemm_args *matmuls[] = {&p.d_hidden, &p.d_down, &p.d_up, &p.dx};
    size_t most = 0;
    for (size_t i = 0; i < sizeof matmuls / sizeof *matmuls && args->forward.tf32; i++) {
        const bt_gemm_args stacked = bt_grouped_gemm_stacked(matmuls[i]);
        const size_t bytes = bt_gemm_workspace(&stacked, target);
        most = bytes > most ? bytes : most;
    }
    return l.rest.taken + most;
}

static bt_fault sort(const bt_experts_args *args, const layout *l, const bt_experts_steps *steps,
                     const bt_launch *launch)
{
    if (args->experts > BT_MAX_EXPERTS || l->sorting.count > 1 << 30)
        return "experts take at most 2^30 choices among 1024 at once: use a smaller micro-batch";
    return steps->sort(args, &l->sorting, launch);
}

/* The up-projection and its activation. Only plain SwiGLU is the grouped GEMM's own epilogue. */
static bt_fault project_up(const bt_experts_args *args, const layout *l, bool activates,
                           const bt_experts_steps *steps, const bt_launch *launch)
{
    bt_grouped_gemm_args up = up_matmul(args, l);
    const bool fused = activates && args->activation == BT_EXPERT_SWIGLU && !args->up_bias;
    if (fused) {
        up.matmul.epilogue = BT_EPILOGUE_ACTIVATE;
        up.matmul.function = BT_ACTIVATE_SWIGLU;
        up.matmul.activated = l->hidden;
    }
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
    const layout l = lay_out(args, false, launch->workspace);
    const bt_grouped_gemm_args down =
        by_weights(args, &l, l.hidden, args->hidden, args->down, true, l.wide, args->width);
    STEP(sort(args, &l, steps, launch));
    STEP(steps->gather(&(bt_rows_args){*args, l.sorting, args->x, l.wide}, launch));
    STEP(project_up(args, &l, true, steps, launch));
    STEP(steps->multiply(&down, launch));
    return steps->combine(&(bt_rows_args){*args, l.sorting, l.wide, args->y}, launch);
}

bt_fault bt_experts_run_backward(const bt_experts_backward_args *args,
                                 const bt_experts_steps *steps, const bt_launch *launch)
{
    const bt_experts_args *f = &args->forward;
    const layout l = lay_out(f, true, launch->workspace);
    const bt_launch rest = bt_workspace_rest(&l.rest, launch);
    const backward_matmuls matmuls = matmuls_of(args, &l);
    const bt_gate_gradient_args gates = {
        *f, l.sorting, f->saved ? f->saved : l.pairs, l.hidden, l.pairs, args->d_gates, l.wide};
    const bt_rows_args x = {*f, l.sorting, f->x, l.wide}, dy = {*f, l.sorting, args->dy, l.wide};
    bt_rows_args dx = {*f, l.sorting, l.wide, args->dx};
    dx.args.gates = NULL;
    dx.args.addend = NULL;
    dx.args.down_bias = NULL;

    STEP(sort(f, &l, steps, &rest));
    if (!f->saved) {
        STEP(steps->gather(&x, &rest));
        STEP(project_up(f, &l, false, steps, &rest));
    }
    STEP(steps->gather(&dy, &rest));
    STEP(steps->multiply(&matmuls.d_hidden, &rest));
    STEP(steps->gate_gradient(&gates, &rest));
    STEP(sum_bias_gradients(args, &l, steps, &rest));
    if (args->d_down)
        STEP(steps->multiply(&matmuls.d_down, &rest));
    if (args->d_up) {
        STEP(steps->gather(&x, &rest));
        STEP(steps->multiply(&matmuls.d_up, &rest));
    }
    STEP(steps->multiply(&matmuls.dx, &rest));
    return steps->combine(&dx, &rest);
}
