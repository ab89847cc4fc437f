/* The ops that decoding puts into a model's graph. They have no gradients. */
#include "ops/decoding.h"

#include <stdio.h>

static bt_fault run_sample(const bt_call *call)
{
    bt_sample_args args = {
        .type = call->type,
        .rows = bt_size(call, 'r'),
        .count = call->node->attributes[0].integer,
        .stride = bt_size(call, 'v'),
        .logits = call->in[0],
        .options = call->in[1],
        .choices = call->out[0],
    };
    return BT_LAUNCH(call, sample, &args);
}

/* A row of [d] words is a bt_sample_options, and one of [c] words a bt_sample_result. */
const bt_op bt_op_sample = {
    .name = "sample",
    .signature = "rv, rd:i32 -> rc:i32",
    .attributes = "count:integer c:dim",
    .run = run_sample,
};

bt_value bt_sample(bt_graph *g, bt_value logits, bt_value samples, int64_t count)
{
    bt_dim words = {sizeof(bt_sample_result) / sizeof(int32_t), BT_ROLE_NONE};
    bt_node node = {&bt_op_sample, .in = {logits, samples},
                    .attributes = {{count}, {.dim = words}}};
    return bt_emit(g, node).out[0];
}

bt_value bt_add_recurrent_state(bt_graph *g, bt_decode_inputs *inputs, bt_type type,
                                bt_value *before)
{
    bt_type all = {type.dtype, BT_DIMS({inputs->slot_count, BT_ROLE_NONE})};
    for (int dim = 0; dim < type.shape.rank; dim++)
        all.shape.dims[all.shape.rank++] = type.shape.dims[dim];
    bt_name name = bt_name_format(g, BT_RECURRENT_STATE_PREFIX "%d", inputs->states++);
    *before = bt_input(g, name.text, all.dtype, all.shape);
    bt_value after = bt_value_create(g, all);
    bt_overwrite(g, *before, after);
    return after;
}

enum { OUT_Y, OUT_ACTIVATED, PACKED = BT_LINEAR_FUNCTION + 1 };

static bt_skinny_gemm_args skinny_args(const bt_call *call)
{
    bt_activate function = (bt_activate)call->node->attributes[BT_LINEAR_FUNCTION].integer;
    bool activates = call->out[OUT_ACTIVATED] != NULL;
    int64_t k = bt_size(call, 'K');
    int64_t n = bt_size(call, 'N') * (activates ? bt_inputs_per_output(function) : 1);
    const uint8_t *weights = call->in[BT_LINEAR_WEIGHT];
    bt_gemm_args gemm = {
        .type = call->type,
        .out_type = call->type,
        .tf32 = call->tf32,
        .m = bt_size(call, 'M'),
        .n = n,
        .k = k,
        .a = {call->in[BT_LINEAR_X], k, true},
        .b = {weights, k, true},
        .bias = call->in[BT_LINEAR_BIAS],
        .addend = call->in[BT_RESIDUAL(0)],
        .out = call->out[OUT_Y],
        .out_stride = n,
        .epilogue = activates ? BT_EPILOGUE_ACTIVATE : BT_EPILOGUE_STORE,
        .function = function,
        .activated = call->out[OUT_ACTIVATED],
    };
    bool packed = call->node->attributes[PACKED].integer;
    return (bt_skinny_gemm_args){gemm, packed ? weights + n * k / 2 : NULL};
}

static bt_fault run_skinny(const bt_call *call)
{
    bt_skinny_gemm_args args = skinny_args(call);
    return BT_LAUNCH(call, skinny_gemm, &args);
}

static size_t skinny_workspace(const bt_call *call)
{
    bt_skinny_gemm_args args = skinny_args(call);
    return bt_skinny_gemm_workspace(&args, call->target);
}

/* The skinny GEMM of decoding. Each node has the signature of the linear layer that it replaces. */
const bt_op bt_op_skinny_linear = {
    .name = "skinny_linear",
    .attributes = "K:rank function:integer packed:integer",
    .accumulates = BT_BIT(OUT_Y),
    .run = run_skinny,
    .workspace = skinny_workspace,
};

bool bt_make_skinny(bt_node *node, bool packed)
{
    static const struct {
        const bt_op *op;
        const char *packed;
    } layers[] = {
        {&bt_op_linear, "MK, w:i32, N:f32? -> MN"},
        {&bt_op_linear_activation, "MK, w:i32, N:f32? -> MN, MN"},
        {&bt_op_linear_gated, "MK, w:i32, N2:f32? -> MN2, MN"},
    };
    for (size_t i = 0; i < BT_COUNT(layers); i++) {
        if (node->op != layers[i].op)
            continue;
        snprintf(node->form.signature, sizeof node->form.signature, "%s",
                 packed ? layers[i].packed : node->op->signature);
        node->op = &bt_op_skinny_linear;
        node->attributes[PACKED].integer = packed;
        return true;
    }
    return false;
}

bt_type bt_packed_type(int64_t elements)
{
    int64_t bytes = elements / 2 + elements / BT_MXFP4_BLOCK;
    return (bt_type){BT_I32, BT_DIMS({bt_ceil_div(bytes, sizeof(int32_t)), BT_ROLE_NONE})};
}
