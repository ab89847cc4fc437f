#include "kernels/head.h"

enum { ALIGNMENT = 256 };

static size_t spare_offset(const bt_head_loss_args *args)
{
    return bt_round_up(args->rows * bt_logit_stride(args->classes) *
                           (int64_t)bt_real_bytes(args->type),
                       ALIGNMENT);
}

static size_t matmuls_offset(const bt_head_loss_args *args, bt_target target)
{
    int64_t row_bytes =
        args->width * (int64_t)bt_real_bytes(args->type) + 2 * (int64_t)sizeof(float);
    return spare_offset(args) +
           (target == BT_TARGET_CUDA ? bt_round_up(args->rows * row_bytes, ALIGNMENT) : 0);
}

static bt_head_steps steps_over(const bt_head_loss_args *args, void *logits)
{
    const int64_t stride = bt_logit_stride(args->classes);
    bt_head_steps steps = {0};
    steps.logits = (bt_gemm_args){
        .type = args->type,
        .out_type = args->type,
        .tf32 = args->tf32,
        .m = args->rows,
        .n = args->classes,
        .k = args->width,
        .a = {args->hidden, args->width, true},
        .b = {args->head, args->width, true},
        .out = logits,
        .out_stride = stride,
    };
    steps.entropy = (bt_cross_entropy_args){
        .type = args->type,
        .rows = args->rows,
        .classes = args->classes,
        .stride = stride,
        .gradient = args->d_hidden || args->d_head,
        .targets = args->targets,
        .scale = args->scale,
        .logits = logits,
        .losses = args->losses,
    };
    steps.d_hidden = (bt_gemm_args){
        .type = args->type,
        .out_type = args->type,
        .tf32 = args->tf32,
        .m = args->rows,
        .n = args->width,
        .k = args->classes,
        .a = {logits, stride, true},
        .b = {args->head, args->width, false},
        .out = args->d_hidden,
        .out_stride = args->width,
    };
    steps.d_head = (bt_gemm_args){
        .type = args->type,
        .out_type = BT_REAL_F32,
        .tf32 = args->tf32,
        .m = args->classes,
        .n = args->width,
        .k = args->rows,
        .a = {logits, stride, false},
        .b = {args->hidden, args->width, false},
        .addend = args->d_head_addend,
        .out = args->d_head,
        .out_stride = args->width,
    };
    return steps;
}

size_t bt_head_loss_workspace(const bt_head_loss_args *args, bt_target target)
{
    bt_head_steps steps = steps_over(args, NULL);
    const bt_gemm_args *matmuls[] = {&steps.logits, &steps.d_hidden, &steps.d_head};
    size_t most = 0;
    for (size_t i = 0; i < sizeof matmuls / sizeof *matmuls; i++) {
        size_t bytes = i == 0 || matmuls[i]->out ? bt_gemm_workspace(matmuls[i], target) : 0;
        most = bytes > most ? bytes : most;
    }
    return matmuls_offset(args, target) + most;
}

bt_head_steps bt_head_steps_of(const bt_head_loss_args *args, const bt_launch *launch,
                               bt_target target)
{
    char *workspace = launch->workspace;
    bt_head_steps steps = steps_over(args, workspace);
    steps.spare = workspace + spare_offset(args);
    steps.launch = *launch;
    steps.launch.workspace = workspace + matmuls_offset(args, target);
    return steps;
}

bt_fault bt_head_steps_run(const bt_head_steps *steps,
                           bt_fault (*gemm)(const bt_gemm_args *, const bt_launch *),
                           bt_fault (*entropy)(const bt_cross_entropy_args *, const bt_launch *))
{
    bt_fault fault = gemm(&steps->logits, &steps->launch);
    if (!fault)
        fault = entropy(&steps->entropy, &steps->launch);
    if (!fault && steps->d_hidden.out)
        fault = gemm(&steps->d_hidden, &steps->launch);
    if (!fault && steps->d_head.out)
        fault = gemm(&steps->d_head, &steps->launch);
    return fault;
}
