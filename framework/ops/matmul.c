/* Batched matmul, in the three transpositions that each other's gradients need. */
#include "ops/ops.h"

static bt_gemm_args first_gemm(const bt_call *call)
{
    const bt_op *op = call->node->op;
    int64_t m = bt_size(call, 'm'), n = bt_size(call, 'n'), k = bt_size(call, 'k');
    bool a_major = op != &bt_op_matmul_first_transposed;
    bool b_major = op == &bt_op_matmul_second_transposed;
    return (bt_gemm_args){
        .type = call->type,
        .out_type = call->type,
        .tf32 = call->tf32,
        .m = m,
        .n = n,
        .k = k,
        .a = {call->in[0], a_major ? k : m, a_major},
        .b = {call->in[1], b_major ? k : n, b_major},
        .addend = call->in[BT_RESIDUAL(0)],
        .out = call->out[0],
        .out_stride = n,
    };
}

static bt_fault run(const bt_call *call)
{
    bt_gemm_args args = first_gemm(call);
    int64_t unit = (int64_t)bt_real_bytes(call->type);
    bt_fault fault = NULL;
    for (int64_t i = 0; i < bt_size(call, 'B') && !fault; i++) {
        fault = BT_LAUNCH(call, gemm, &args);
        args.a.data = (const char *)args.a.data + args.m * args.k * unit;
        args.b.data = (const char *)args.b.data + args.n * args.k * unit;
        args.out = (char *)args.out + args.m * args.n * unit;
        if (args.addend)
            args.addend = (const char *)args.addend + args.m * args.n * unit;
    }
    return fault;
}

static size_t workspace(const bt_call *call)
{
    bt_gemm_args args = first_gemm(call);
    return bt_gemm_workspace(&args, call->target);
}

static double flops(const bt_node *node)
{
    return 2 * bt_node_volume(node, "Bmnk");
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_value a = node->in[0], b = node->in[1], dy = d_out[0];
    if (node->op == &bt_op_matmul) {
        d_in[0] = bt_matmul(g, dy, b, BT_SECOND_TRANSPOSED);
        d_in[1] = bt_matmul(g, a, dy, BT_FIRST_TRANSPOSED);
    } else if (node->op == &bt_op_matmul_first_transposed) {
        d_in[0] = bt_matmul(g, b, dy, BT_SECOND_TRANSPOSED);
        d_in[1] = bt_matmul(g, a, dy, BT_PLAIN);
    } else {
        d_in[0] = bt_matmul(g, dy, b, BT_PLAIN);
        d_in[1] = bt_matmul(g, dy, a, BT_FIRST_TRANSPOSED);
    }
}

#define MATMUL_OP(op_name, operands)                                                               \
    const bt_op bt_op_##op_name = {                                                                \
        .name = #op_name,                                                                          \
        .signature = operands " -> Bmn",                                                           \
        .accumulates = BT_BIT(0),                                                                  \
        .proportional = BT_BIT(0) | BT_BIT(1),                                                     \
        .gradient = gradient,                                                                      \
        .run = run,                                                                                \
        .workspace = workspace,                                                                    \
        .flops = flops,                                                                            \
    }

MATMUL_OP(matmul, "Bmk, Bkn");
MATMUL_OP(matmul_first_transposed, "Bkm, Bkn");
MATMUL_OP(matmul_second_transposed, "Bmk, Bnk");

bt_value bt_matmul(bt_graph *g, bt_value a, bt_value b, bt_transposition transposition)
{
    static const bt_op *const ops[] = {&bt_op_matmul, &bt_op_matmul_first_transposed,
                                       &bt_op_matmul_second_transposed};
    if (transposition >= BT_COUNT(ops))
        return bt_graph_fail(g, "%d is not a bt_transposition", (int)transposition);
    if (bt_dtype_of(g, a) != BT_F16 || bt_dtype_of(g, b) != BT_F16)
        return bt_emit(g, (bt_node){ops[transposition], .in = {a, b}}).out[0];
    a = bt_cast(g, a, BT_F32);
    b = bt_cast(g, b, BT_F32);
    return bt_cast(g, bt_matmul(g, a, b, transposition), BT_F16);
}
