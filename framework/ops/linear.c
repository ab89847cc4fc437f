/* A linear layer's three GEMMs (forward, input gradient and weight gradient), and their fused
 * forms. In the signatures M counts rows, K the layer's inputs and N its outputs; a weight is
 * always [N, K]. Where fusion brings in a low-rank term, the node's own signature calls its rank
 * r. */
#include <stdio.h>

#include "ops/fusions.h"
#include "ops/quantize.h"
#include "ops/rope.h"

enum { OUT_Y, OUT_ACTIVATED };
enum { SLOPES = BT_LINEAR_FUNCTION + 1 }; /* an attribute of the gated forms */
enum { OUT_D_WEIGHT, OUT_D_BIAS };

/* A gate doubles the layer's outputs. */
static int64_t outputs_of(const bt_node *node)
{
    if (node->op == &bt_op_linear_rope)
        return (int64_t)bt_node_volume(node, "hmd");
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
    if (call->out[OUT_ACTIVATED] && call->node->op != &bt_op_linear_rope) {
        args.epilogue = BT_EPILOGUE_ACTIVATE;
        args.function = (bt_activate)call->node->attributes[BT_LINEAR_FUNCTION].integer;
        args.may_save_slopes = call->node->attributes[SLOPES].integer;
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
        args.may_save_slopes = call->node->attributes[SLOPES].integer;
        args.saved = call->in[BT_LINEAR_SAVED];
        args.out_stride = bt_inputs_per_output(args.function) * inputs;
    }
    return args;
}

static bt_gemm_args weight_gradient_args(const bt_call *call)
{
    int64_t inputs = bt_size(call, 'K'), outputs = bt_size(call, 'N');
    bt_gemm_args args = gemm_args(call, outputs, inputs, bt_size(call, 'M'));
    if (bt_dtype_of(call->graph, call->node->out[OUT_D_WEIGHT]) == BT_F32)
        args.out_type = BT_REAL_F32;
    args.a = (bt_gemm_operand){call->in[1], is_fp8(call) ? args.k : outputs, is_fp8(call)};
    args.b = (bt_gemm_operand){call->in[0], is_fp8(call) ? args.k : inputs, is_fp8(call)};
    args.a_scale = call->in[BT_LINEAR_SCALES + 1];
    args.b_scale = call->in[BT_LINEAR_SCALES];
    args.a_sums = call->out[OUT_D_BIAS];
    args.a_sums_addend = call->in[BT_RESIDUAL(OUT_D_BIAS)];
    return args;
}

/* In fp8, the copies of the output whose amax a node takes may follow that amax. */
static int first_copy(const bt_node *node)
{
    return (node->op == &bt_op_linear_gated ? OUT_ACTIVATED : OUT_Y) + 2;
}

static bt_fault run_gemm(const bt_call *call, const bt_gemm_args *args)
{
    void *const *copies = call->out + first_copy(call->node);
    if (!copies[BT_QUANTIZE_SCALE])
        return BT_LAUNCH(call, gemm, args);
    int64_t count;
    const void *x = bt_gemm_amax_source(args, &count);
    bt_gemm_quantize_args both = {
        *args, bt_quantize_args_of(args->type, args->m, count / args->m, x, copies)};
    both.copies.maximum = args->maximum;
    return BT_LAUNCH(call, gemm_quantize, &both);
}

/* Defines run_PASS and PASS_workspace from PASS_args. */
#define GEMM_BINDINGS(pass)                                                                        \
    static bt_fault run_##pass(const bt_call *call)                                                \
    {                                                                                              \
        bt_gemm_args args = pass##_args(call);                                                     \
        return run_gemm(call, &args);                                                              \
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

enum { GRADIENTS_DY = 1, GRADIENTS_WEIGHT, GRADIENTS_DX = 1 };

static bt_gemm_gradients_args gradients_args(const bt_call *call)
{
    bt_call of_weight = *call, of_input = *call;
    of_weight.out[GRADIENTS_DX] = NULL;
    of_input.in[BT_LINEAR_X] = call->in[GRADIENTS_DY];
    of_input.in[BT_LINEAR_WEIGHT] = call->in[GRADIENTS_WEIGHT];
    of_input.in[BT_LINEAR_SAVED] = of_input.in[BT_RESIDUAL(0)] = of_input.out[GRADIENTS_DX] = NULL;
    of_input.out[0] = call->out[GRADIENTS_DX];
    return (bt_gemm_gradients_args){weight_gradient_args(&of_weight),
                                    input_gradient_args(&of_input)};
}

static bt_fault run_gradients(const bt_call *call)
{
    const bt_gemm_gradients_args args = gradients_args(call);
    return BT_LAUNCH(call, gemm_gradients, &args);
}

static size_t gradients_workspace(const bt_call *call)
{
    const bt_gemm_gradients_args args = gradients_args(call);
    return BT_MAX(bt_gemm_workspace(&args.of_weight, call->target),
                  bt_gemm_workspace(&args.of_input, call->target));
}

static double gradients_flops(const bt_node *node)
{
    return 2 * flops(node);
}

const bt_op bt_op_linear_gradients = {
    .name = "linear_gradients",
    .signature = "MK, MN, NK -> NK:f32, MK",
    .attributes = "K:rank",
    .accumulates = BT_BIT(OUT_D_WEIGHT),
    .run = run_gradients,
    .workspace = gradients_workspace,
    .flops = gradients_flops,
};

bool bt_linear_join_gradients(const bt_node *of_weight, bt_node *of_input)
{
    enum { LEAST_OUTPUTS = 512 };
    if (of_weight->op != &bt_op_linear_weight_gradient || of_weight->out[OUT_D_BIAS] ||
        of_weight->shared_dtype != BT_BF16 || of_weight->in[BT_LINEAR_SCALES] ||
        of_input->op != &bt_op_linear_input_gradient || of_input->in[BT_RESIDUAL(0)] ||
        of_input->in[BT_LINEAR_LOW_RANK] ||
        of_input->in[BT_LINEAR_X] != of_weight->in[GRADIENTS_DY] ||
        bt_node_extent(of_input, 'K') > BT_GEMM_GRADIENTS_MAX_INPUTS ||
        bt_node_extent(of_input, 'N') < LEAST_OUTPUTS)
        return false;
    bt_node both = *of_weight;
    both.op = &bt_op_linear_gradients;
    both.in[GRADIENTS_WEIGHT] = of_input->in[BT_LINEAR_WEIGHT];
    both.out[GRADIENTS_DX] = of_input->out[0];
    *of_input = both;
    return true;
}

bool bt_linear_round_weight_gradient(bt_graph *g, bt_node *node)
{
    if (node->op != &bt_op_linear_weight_gradient || node->shared_dtype != BT_BF16 ||
        node->in[BT_LINEAR_SCALES] || node->in[BT_RESIDUAL(OUT_D_WEIGHT)] ||
        node->out[OUT_D_BIAS] ||
        BT_MIN(bt_node_extent(node, 'K'), bt_node_extent(node, 'N')) <=
            BT_GEMM_GRADIENTS_MAX_INPUTS)
        return false;
    snprintf(node->form.signature, sizeof node->form.signature, "MK, MN -> NK");
    g->types.items[node->out[OUT_D_WEIGHT]].dtype = BT_BF16;
    return true;
}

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
    .attributes = "K:rank function:integer slopes:integer",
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
    .attributes = "N:rank function:integer slopes:integer",
    .reuses = {BT_BIT(BT_LINEAR_SAVED)},
    .run = run_input_gradient,
    .workspace = input_gradient_workspace,
    .flops = flops,
};

void bt_linear_share_slopes(bt_node *producer, bt_node *reader)
{
    if (producer->op == &bt_op_linear_gated && reader->op == &bt_op_linear_gated_backward &&
        reader->in[BT_LINEAR_SAVED] == producer->out[OUT_Y])
        producer->attributes[SLOPES].integer = reader->attributes[SLOPES].integer = true;
}

bool bt_linear_take_quantize(bt_node *producer, const bt_node *reader)
{
    const bool forward = producer->op == &bt_op_linear_gated;
    const int first = first_copy(producer);
    if ((!forward && producer->op != &bt_op_linear_gated_backward) ||
        reader->op != &bt_op_quantize || !reader->out[BT_QUANTIZE_PLAIN] ||
        !producer->out[first - 1] || reader->in[0] != producer->out[first - 2] ||
        bt_node_extent(reader, 'R') != bt_node_extent(producer, 'M'))
        return false;
    bt_take_copies(
        producer, first, reader,
        forward
            ? "MK:f8, N2K:f8, N2:f32?, :f32, :f32 -> MN2:bf16, MN:bf16, :f32, MN:f8, NM:f8?, :f32"
            : "MN:f8, KN:f8, MK2, :f32, :f32 -> MK2, :f32, MK2:f8, K2M:f8?, :f32");
    return true;
}

enum { ROPE_POSITIONS = BT_LINEAR_LOW_RANK + 2, ROPE_QUERY_WEIGHT, ROPE_KEY_WEIGHT };
enum { ROPE_EPSILON = BT_LINEAR_CONTRACTED + 1, ROPE_TABLE, ROPE_ROTATED };
enum { OUT_UNNORMED = OUT_Y + 1 };

static bt_fault run_rope(const bt_call *call)
{
    const bt_attribute *attributes = call->node->attributes;
    bt_gemm_rope_args args = {forward_args(call),
                              {bt_rope_args_of(call, &attributes[ROPE_TABLE], "M"),
                               (float)attributes[ROPE_EPSILON].real,
                               {call->in[ROPE_QUERY_WEIGHT], call->in[ROPE_KEY_WEIGHT]},
                               0}};
    if (call->out[OUT_UNNORMED])
        args.gemm.out = call->out[OUT_UNNORMED];
    args.rotation.rope.type = args.gemm.type;
    args.rotation.rope.positions = call->in[ROPE_POSITIONS];
    args.rotation.rope.x = args.gemm.out;
    args.rotation.rope.y = call->out[OUT_Y];
    return BT_LAUNCH(call, gemm_rope, &args);
}

#define ROPE_OPERANDS "hmd:f32?, :f32?, :f32?, Mr?, hmdr?, M:i32, d:f32?, d:f32? -> "

/* The QKV projection with RoPE in its epilogue. With QK norm, the norm's input is stored too, for
 * the backward pass. */
const bt_op bt_op_linear_rope = {
    .name = "linear_rope",
    .signature = "MK, hmdK, " ROPE_OPERANDS "Mhmd, Mhmd?",
    .attributes = "K:rank epsilon:real table:integer rotated:integer",
    .run = run_rope,
    .workspace = forward_workspace,
    .flops = flops,
};

bool bt_linear_take_rope(const bt_graph *g, bt_node *producer, const bt_node *reader)
{
    enum { HEAD_DIMS = 3 };
    const bool norms = reader->op == &bt_op_qk_norm_rope;
    if (producer->op != &bt_op_linear || producer->in[BT_RESIDUAL(OUT_Y)] ||
        (!norms && (reader->op != &bt_op_rope || reader->attributes[BT_ROPE_INVERSE].integer)) ||
        bt_shape_of(g, producer->in[BT_LINEAR_WEIGHT]).rank !=
            HEAD_DIMS + producer->attributes[BT_LINEAR_CONTRACTED].integer)
        return false;
    producer->op = &bt_op_linear_rope;
    snprintf(producer->form.signature, sizeof producer->form.signature, "%s",
             producer->in[BT_LINEAR_SCALES] ? "MK:f8, hmdK:f8, " ROPE_OPERANDS
                                              "Mhmd:bf16, Mhmd:bf16?"
                                            : "");
    producer->in[ROPE_POSITIONS] = reader->in[BT_ROPE_POSITIONS];
    producer->in[ROPE_QUERY_WEIGHT] = reader->in[BT_ROPE_QUERY_WEIGHT];
    producer->in[ROPE_KEY_WEIGHT] = reader->in[BT_ROPE_KEY_WEIGHT];
    producer->attributes[ROPE_EPSILON] = reader->attributes[BT_ROPE_EPSILON];
    producer->attributes[ROPE_TABLE] = reader->attributes[BT_ROPE_TABLE];
    producer->attributes[ROPE_ROTATED] = reader->attributes[BT_ROPE_ROTATED];
    producer->out[OUT_UNNORMED] = norms ? producer->out[OUT_Y] : BT_NONE;
    producer->out[OUT_Y] = reader->out[0];
    return true;
}
