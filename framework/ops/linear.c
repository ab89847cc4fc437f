/* A linear layer's three GEMMs (forward, input gradient and weight gradient), and their fused
 * forms. In the signatures M counts rows, K the layer's inputs and N its outputs; a weight is
 * always [N, K]. Where fusion brings in a low-rank term, the node's own signature calls its rank
 * r. */
#include "ops/ops.h"

enum { OUT_Y, OUT_ACTIVATED };
enum { OUT_D_WEIGHT, OUT_D_BIAS };

/* A gate doubles the layer's outputs. */
static int64_t outputs_of(const bt_node *node)
{
    return bt_node_extent(node, 'N') * (node->op == &bt_op_linear_gated ? 2 : 1);
}

static double flops(const bt_node *node)
{
    return 2.0 * bt_node_extent(node, 'M') * bt_node_extent(node, 'K') * outputs_of(node);
}

/* In fp8 each operand is a copy with the contracted dims last, and the node's last output may be
 * the amax of the one before. */
static bool is_fp8(const bt_call *call)
{
    return call->in[BT_LINEAR_SCALES] != NULL;
}

static bt_gemm_args gemm_args(const bt_call *call, int64_t m, int64_t n, int64_t k)
{
    bt_real type = is_fp8(call) ? BT_REAL_BF16 : call->type;
    return (bt_gemm_args){
        .type = type,
        .out_type = type,
        .a_scale = call->in[BT_LINEAR_SCALES],
        .b_scale = call->in[BT_LINEAR_SCALES + 1],
        .tf32 = call->tf32,
        .m = m,
        .n = n,
        .k = k,
        .addend = call->in[BT_RESIDUAL(0)],
        .out = call->out[0],
        .out_stride = n,
        .rank = bt_size(call, 'r'),
        .low_a = {call->in[BT_LINEAR_LOW_RANK], bt_size(call, 'r'), true},
    };
}

static bt_gemm_args forward_args(const bt_call *call)
{
    int64_t inputs = bt_size(call, 'K');
    bt_gemm_args args = gemm_args(call, bt_size(call, 'M'), outputs_of(call->node), inputs);
    args.a = (bt_gemm_operand){call->in[BT_LINEAR_X], inputs, true};
    args.b = (bt_gemm_operand){call->in[BT_LINEAR_WEIGHT], inputs, true};
    args.bias = call->in[BT_LINEAR_BIAS];
    if (call->node->op == &bt_op_linear_to_f32)
        args.out_type = BT_REAL_F32;
    args.low_b = (bt_gemm_operand){call->in[BT_LINEAR_LOW_RANK + 1], args.rank, true};
    if (call->out[OUT_ACTIVATED]) {
        args.epilogue = BT_EPILOGUE_ACTIVATE;
        args.function = (bt_activate)call->node->attributes[BT_LINEAR_FUNCTION].integer;
        args.activated = call->out[OUT_ACTIVATED];
        args.maximum = call->out[OUT_ACTIVATED + 1];
    }
    return args;
}

static bt_gemm_args input_gradient_args(const bt_call *call)
{
    int64_t inputs = bt_size(call, 'K'), outputs = bt_size(call, 'N');
    bt_gemm_args args = gemm_args(call, bt_size(call, 'M'), inputs, outputs);
    args.a = (bt_gemm_operand){call->in[BT_LINEAR_X], outputs, true};
    args.b = (bt_gemm_operand){call->in[BT_LINEAR_WEIGHT], is_fp8(call) ? outputs : inputs,
                               is_fp8(call)};
    args.low_b = (bt_gemm_operand){call->in[BT_LINEAR_LOW_RANK + 1], args.rank ? inputs : 0, false};
    args.maximum = call->out[OUT_Y + 1];
    if (call->in[BT_LINEAR_SAVED]) {
        args.epilogue = BT_EPILOGUE_GRADIENT;
        args.function = (bt_activate)call->node->attributes[BT_LINEAR_FUNCTION].integer;
        args.saved = call->in[BT_LINEAR_SAVED];
        args.out_stride = bt_inputs_per_output(args.function) * inputs;
    }
    return args;
}

static bt_gemm_args weight_gradient_args(const bt_call *call)
{
    int64_t inputs = bt_size(call, 'K'), outputs = bt_size(call, 'N');
    bt_gemm_args args = gemm_args(call, outputs, inputs, bt_size(call, 'M'));
    args.out_type = BT_REAL_F32;
    args.a = (bt_gemm_operand){call->in[1], is_fp8(call) ? args.k : outputs, is_fp8(call)};
    args.b = (bt_gemm_operand){call->in[0], is_fp8(call) ? args.k : inputs, is_fp8(call)};
    args.a_scale = call->in[BT_LINEAR_SCALES + 1];
    args.b_scale = call->in[BT_LINEAR_SCALES];
    args.a_sums = call->out[OUT_D_BIAS];
    args.a_sums_addend = call->in[BT_RESIDUAL(OUT_D_BIAS)];
    return args;
}

/* Defines run_PASS and PASS_workspace from PASS_args. */
#define GEMM_BINDINGS(pass)                                                                        \
    static bt_fault run_##pass(const bt_call *call)                                                \
    {                                                                                              \
        bt_gemm_args args = pass##_args(call);                                                     \
        return BT_LAUNCH(call, gemm, &args);                                                       \
    }                                                                                              \
    static size_t pass##_workspace(const bt_call *call)                                            \
    {                                                                                              \
        bt_gemm_args args = pass##_args(call);                                                     \
        return bt_gemm_workspace(&args, call->target);                                             \
    }

GEMM_BINDINGS(forward)
GEMM_BINDINGS(input_gradient)
GEMM_BINDINGS(weight_gradient)

const bt_op bt_op_linear_weight_gradient = {
    .name = "linear_weight_gradient",
    .signature = "MK, MN -> NK:f32, N:f32?",
    .attributes = "K:rank",
    .accumulates = BT_BIT(OUT_D_WEIGHT) | BT_BIT(OUT_D_BIAS),
    .ignores = {[OUT_D_BIAS] = BT_BIT(0)},
    .run = run_weight_gradient,
    .workspace = weight_gradient_workspace,
    .flops = flops,
};

const bt_op bt_op_linear_input_gradient = {
    .name = "linear_input_gradient",
    .signature = "MN, NK -> MK",
    .attributes = "N:rank",
    .accumulates = BT_BIT(0),
    .run = run_input_gradient,
    .workspace = input_gradient_workspace,
    .flops = flops,
};

/* The weight's gradient comes first: it is the last use of x, whose memory dx can then take. */
static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_value x = node->in[BT_LINEAR_X], weight = node->in[BT_LINEAR_WEIGHT], dy = d_out[OUT_Y];
    dy = bt_cast(g, dy, bt_dtype_of(g, x));
    bt_attribute inputs = node->attributes[BT_LINEAR_CONTRACTED];
    bt_attribute outputs = {bt_shape_of(g, weight).rank - inputs.integer};

    bt_node of_weight = {&bt_op_linear_weight_gradient, .in = {x, dy}, .attributes = {inputs}};
    bt_node of_input = {&bt_op_linear_input_gradient, .in = {dy, weight}, .attributes = {outputs}};
    of_weight = bt_emit(g, of_weight);
    d_in[BT_LINEAR_WEIGHT] = of_weight.out[OUT_D_WEIGHT];
    d_in[BT_LINEAR_BIAS] = of_weight.out[OUT_D_BIAS];
    d_in[BT_LINEAR_X] = bt_emit(g, of_input).out[0];
}

const bt_op bt_op_linear = {
    .name = "linear",
    .signature = "MK, NK, N:f32? -> MN",
    .attributes = "K:rank",
    .accumulates = BT_BIT(OUT_Y),
    .additive = BT_BIT(BT_LINEAR_BIAS),
    .gradient = gradient,
    .run = run_forward,
    .workspace = forward_workspace,
    .flops = flops,
};

const bt_op bt_op_linear_to_f32 = {
    .name = "linear_to_f32",
    .signature = "MK, NK, N:f32? -> MN:f32",
    .attributes = "K:rank",
    .additive = BT_BIT(BT_LINEAR_BIAS),
    .gradient = gradient,
    .run = run_forward,
    .workspace = forward_workspace,
    .flops = flops,
};

void bt_note_matrix(bt_graph *g, bt_value weight, int contracted)
{
    bt_graph_io *io = bt_graph_io_of(g, weight);
    if (io && io->kind == BT_IO_WEIGHT)
        io->contracted = contracted;
}

static bt_value affine(bt_graph *g, const bt_op *op, bt_value x, bt_value weight, bt_value bias,
                       int contracted)
{
    if (contracted < 1)
        return bt_graph_fail(g, "bt_affine must contract at least one dim");
    bt_note_matrix(g, weight, contracted);
    if (bt_dtype_is_real(bt_dtype_of(g, x)))
        x = bt_cast(g, x, bt_dtype_of(g, weight));
    bt_node node = {op, .in = {x, weight, bias}, .attributes = {{contracted}}};
    return bt_emit(g, node).out[OUT_Y];
}

bt_value bt_affine(bt_graph *g, bt_value x, bt_value weight, bt_value bias, int contracted)
{
    return affine(g, &bt_op_linear, x, weight, bias, contracted);
}

bt_value bt_affine_to_f32(bt_graph *g, bt_value x, bt_value weight, bt_value bias, int contracted)
{
    const bool rounds = bt_dtype_of(g, weight) != BT_F32;
    return affine(g, rounds ? &bt_op_linear_to_f32 : &bt_op_linear, x, weight, bias, contracted);
}

/* A GEMM with the activation in its epilogue. The pre-activation is stored too, for the backward
 * pass. */
const bt_op bt_op_linear_activation = {
    .name = "linear_activation",
    .signature = "MK, NK, N:f32? -> MN, MN",
    .attributes = "K:rank function:integer",
    .run = run_forward,
    .workspace = forward_workspace,
    .flops = flops,
};

const bt_op bt_op_linear_gated = {
    .name = "linear_gated",
    .signature = "MK, N2K, N2:f32? -> MN2, MN",
    .attributes = "K:rank function:integer",
    .run = run_forward,
    .workspace = forward_workspace,
    .flops = flops,
};

/* The input gradient's GEMM, with the backward pass of the preceding activation in its epilogue. */
const bt_op bt_op_linear_activation_backward = {
    .name = "linear_activation_backward",
    .signature = "MN, NK, MK -> MK",
    .attributes = "N:rank function:integer",
    .reuses = {BT_BIT(BT_LINEAR_SAVED)},
    .run = run_input_gradient,
    .workspace = input_gradient_workspace,
    .flops = flops,
};

const bt_op bt_op_linear_gated_backward = {
    .name = "linear_gated_backward",
    .signature = "MN, NK, MK2 -> MK2",
    .attributes = "N:rank function:integer",
    .reuses = {BT_BIT(BT_LINEAR_SAVED)},
    .run = run_input_gradient,
    .workspace = input_gradient_workspace,
    .flops = flops,
};
