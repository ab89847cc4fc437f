/* MoE dispatch, grouped GEMMs and combine, fused: the SwiGLU MLPs of each token's [k] chosen
 * [e]xperts, with hidden_size [d] and intermediate_size [f]. */
#include "ops/experts.h"

#include <stdio.h>
#include <string.h>

enum {
    IN_X = BT_EXPERTS_X,
    IN_GATES = BT_EXPERTS_GATES,
    IN_CHOICES = BT_EXPERTS_CHOICES,
    IN_UP = BT_EXPERTS_WEIGHTS,
    IN_DOWN
};
enum { IN_UP_BIAS = BT_EXPERTS_BIASES, IN_DOWN_BIAS };
enum { BACKWARD_SAVED = BT_EXPERTS_SAVED, BACKWARD_DY = BT_EXPERTS_DY };
/* In fp8 the weights are copies, and the backward pass has down's transposed one in its place. */
enum { FP8_UP_SCALE = BACKWARD_DY + 1, FP8_DOWN_SCALE, FP8_UP_TRANSPOSED };
enum { OUT_Y, OUT_SAVED = BT_EXPERTS_OUT_SAVED };
enum {
    OUT_DX,
    OUT_D_GATES = BT_EXPERTS_GATES,
    OUT_D_UP,
    OUT_D_DOWN,
    OUT_D_UP_BIAS,
    OUT_D_DOWN_BIAS
};
enum { FIRST, PARTS, LIMIT, DENSITY };
enum { UP_GRADIENT_D_PAIRS, UP_GRADIENT_X, UP_GRADIENT_CHOICES, UP_GRADIENT_FP8_SCALE };

#define OPERANDS "Ad, Ak:f32, Ak:i32, ef2d, edf, ef2:f32?, ed:f32?"
#define BACKWARD_OPERANDS OPERANDS ", Akf2?, Ad"
#define FP8_OPERANDS(down)                                                                         \
    "Ad, Ak:f32, Ak:i32, ef2d:f8?, " down ":f8, ef2:f32?, ed:f32?, Akf2?, Ad?, :f32, :f32, "       \
    "def2:f8?"
#define GRADIENTS(up) "Ad, Ak:f32, " up ", edf:f32?, ef2:f32?, ed:f32?"
static const char attributes[] = "first:integer parts:integer limit:real density:real";

static bt_experts_args forward_args(const bt_call *call)
{
    const float limit = (float)call->node->attributes[LIMIT].real;
    return (bt_experts_args){
        .type = call->type,
        .tf32 = call->tf32,
        .tokens = bt_size(call, 'A'),
        .width = bt_size(call, 'd'),
        .hidden = bt_size(call, 'f'),
        .top_k = bt_size(call, 'k'),
        .first = call->node->attributes[FIRST].integer,
        .experts = bt_size(call, 'e'),
        .x = call->in[IN_X],
        .gates = call->in[IN_GATES],
        .choices = call->in[IN_CHOICES],
        .up = call->in[IN_UP],
        .down = call->in[IN_DOWN],
        .saved = call->node->op == &bt_op_experts ? call->out[OUT_SAVED] : call->in[BACKWARD_SAVED],
        .addend = call->in[BT_RESIDUAL(OUT_Y)],
        .y = call->out[OUT_Y],
        .activation = limit > 0 ? BT_EXPERT_CLAMPED_SWIGLU : BT_EXPERT_SWIGLU,
        .limit = limit,
        .up_bias = call->in[IN_UP_BIAS],
        .down_bias = call->in[IN_DOWN_BIAS],
        .up_scale = call->in[FP8_UP_SCALE],
        .down_scale = call->in[FP8_DOWN_SCALE],
    };
}

/* Under expert parallelism, recompute the up-projection: a saved buffer would be sized for all
 * tokens and stay mostly empty. Under tensor parallelism, one rank adds the down bias. */
static bool take_shard(bt_node *node, const bt_split *split)
{
    if (split->letter == 'f' && split->first > 0)
        node->in[IN_DOWN_BIAS] = BT_NONE;
    if (split->letter != 'e')
        return true;
    node->attributes[FIRST].integer = split->first;
    *(node->op == &bt_op_experts ? &node->out[OUT_SAVED] : &node->in[BACKWARD_SAVED]) = BT_NONE;
    node->attributes[PARTS].integer = split->parts;
    return true;
}

double bt_experts_density(const bt_node *node)
{
    return node->attributes[DENSITY].real;
}

void bt_experts_set_density(bt_node *node, double density)
{
    node->attributes[DENSITY].real = density;
}

/* The FLOPs assume an even load on the experts. */
static double forward_flops(const bt_node *node)
{
    return 6 * bt_node_volume(node, "Akdf") * bt_experts_density(node) /
           (double)node->attributes[PARTS].integer;
}

/* Once that gradient is split off, d_up's place has the padded [r]ows that it is made from. */
static bool is_split(const bt_node *node)
{
    return strchr(bt_node_signature(node), 'r') != NULL;
}

static bt_experts_backward_args backward_args(const bt_call *call)
{
    const bool split = is_split(call->node);
    return (bt_experts_backward_args){
        .forward = forward_args(call),
        .dy = call->in[BACKWARD_DY],
        .dx = call->out[OUT_DX],
        .d_gates = call->out[OUT_D_GATES],
        .d_up = split ? NULL : call->out[OUT_D_UP],
        .d_down = call->out[OUT_D_DOWN],
        .d_up_addend = call->in[BT_RESIDUAL(OUT_D_UP)],
        .d_down_addend = call->in[BT_RESIDUAL(OUT_D_DOWN)],
        .d_up_bias = call->out[OUT_D_UP_BIAS],
        .d_down_bias = call->out[OUT_D_DOWN_BIAS],
        .d_up_bias_addend = call->in[BT_RESIDUAL(OUT_D_UP_BIAS)],
        .d_down_bias_addend = call->in[BT_RESIDUAL(OUT_D_DOWN_BIAS)],
        .up_transposed = call->in[FP8_UP_TRANSPOSED],
        .down_transposed = call->in[IN_DOWN],
        .d_pairs = split ? call->out[OUT_D_UP] : NULL,
    };
}

static bt_fault run_backward(const bt_call *call)
{
    bt_experts_backward_args args = backward_args(call);
    return BT_LAUNCH(call, experts_backward, &args);
}

static size_t backward_workspace(const bt_call *call)
{
    bt_experts_backward_args args = backward_args(call);
    return bt_experts_backward_workspace(&args, call->target);
}

static double backward_flops(const bt_node *node)
{
    const int thirds = 3 + (node->in[BACKWARD_SAVED] ? 0 : 2) +
                       (node->out[OUT_D_UP] && !is_split(node) ? 2 : 0) +
                       (node->out[OUT_D_DOWN] ? 1 : 0);
    return thirds / 3.0 * forward_flops(node);
}

const bt_op bt_op_experts_backward = {
    .name = "experts_backward",
    .signature = BACKWARD_OPERANDS " -> " GRADIENTS("ef2d:f32?"),
    .attributes = attributes,
    .accumulates =
        BT_BIT(OUT_D_UP) | BT_BIT(OUT_D_DOWN) | BT_BIT(OUT_D_UP_BIAS) | BT_BIT(OUT_D_DOWN_BIAS),
    .unsplit = "dk",
    .ignores = {[OUT_D_DOWN_BIAS] =
                    BT_BIT(IN_UP) | BT_BIT(IN_DOWN) | BT_BIT(IN_UP_BIAS) | BT_BIT(BACKWARD_SAVED)},
    .take_shard = take_shard,
    .run = run_backward,
    .workspace = backward_workspace,
    .flops = backward_flops,
};

static bt_experts_backward_args up_gradient_args(const bt_call *call)
{
    return (bt_experts_backward_args){
        .forward = {.type = call->type,
                    .tf32 = call->tf32,
                    .tokens = bt_size(call, 'A'),
                    .width = bt_size(call, 'd'),
                    .hidden = bt_size(call, 'f'),
                    .top_k = bt_size(call, 'k'),
                    .experts = bt_size(call, 'e'),
                    .x = call->in[UP_GRADIENT_X],
                    .choices = call->in[UP_GRADIENT_CHOICES],
                    .up_scale = call->in[UP_GRADIENT_FP8_SCALE]},
        .d_up = call->out[0],
        .d_up_addend = call->in[BT_RESIDUAL(0)],
        .d_pairs = call->in[UP_GRADIENT_D_PAIRS],
    };
}

static bt_fault run_up_gradient(const bt_call *call)
{
    bt_experts_backward_args args = up_gradient_args(call);
    return BT_LAUNCH(call, experts_backward, &args);
}

static size_t up_gradient_workspace(const bt_call *call)
{
    bt_experts_backward_args args = up_gradient_args(call);
    return bt_experts_backward_workspace(&args, call->target);
}

static double up_gradient_flops(const bt_node *node)
{
    return 4 * bt_node_volume(node, "Akdf");
}

const bt_op bt_op_experts_up_gradient = {
    .name = "experts_up_gradient",
    .signature = "rf2, Ad, Ak:i32, :f32? -> ef2d:f32",
    .accumulates = BT_BIT(0),
    .run = run_up_gradient,
    .workspace = up_gradient_workspace,
    .flops = up_gradient_flops,
};

/* Under expert parallelism the rows would have room for the worst routing, and never fit. */
void bt_experts_split_up_gradient(bt_graph *g, bt_node backward)
{
    if (!backward.out[OUT_D_UP] || backward.attributes[PARTS].integer > 1) {
        bt_graph_append(g, backward);
        return;
    }
    const float any_scale = 1;
    const int64_t rows = bt_experts_backward_rows(
        &(bt_experts_args){.tokens = bt_node_extent(&backward, 'A'),
                           .top_k = bt_node_extent(&backward, 'k'),
                           .experts = bt_node_extent(&backward, 'e'),
                           .up_scale = backward.in[FP8_UP_SCALE] ? &any_scale : NULL});
    const bt_shape up = bt_shape_of(g, backward.out[OUT_D_UP]);
    const bt_value d_pairs = bt_value_create(
        g, (bt_type){backward.shared_dtype, BT_DIMS({rows, BT_ROLE_NONE}, up.dims[1], up.dims[2])});
    const bt_node late = {&bt_op_experts_up_gradient,
                          .in = {d_pairs, backward.in[IN_X], backward.in[IN_CHOICES],
                                 backward.in[FP8_UP_SCALE],
                                 [BT_RESIDUAL(0)] = backward.in[BT_RESIDUAL(OUT_D_UP)]},
                          .out = {backward.out[OUT_D_UP]}, .origin = backward.origin};
    backward.out[OUT_D_UP] = d_pairs;
    backward.in[BT_RESIDUAL(OUT_D_UP)] = BT_NONE;
    snprintf(backward.form.signature, sizeof backward.form.signature, "%s -> " GRADIENTS("rf2"),
             backward.in[FP8_UP_SCALE] ? FP8_OPERANDS("fed") : BACKWARD_OPERANDS);
    bt_graph_append(g, backward);
    bt_graph_append(g, late);
}

static bt_fault run_forward(const bt_call *call)
{
    bt_experts_args args = forward_args(call);
    return BT_LAUNCH(call, experts, &args);
}

static size_t forward_workspace(const bt_call *call)
{
    bt_experts_args args = forward_args(call);
    return bt_experts_workspace(&args, call->target);
}

static void gradient(bt_graph *g, const bt_node *node, const bt_value *d_out, bt_value *d_in)
{
    bt_node backward = *node;
    backward.op = &bt_op_experts_backward;
    backward.in[BACKWARD_SAVED] = node->out[OUT_SAVED];
    backward.in[BACKWARD_DY] = d_out[OUT_Y];
    backward = bt_emit(g, backward);
    d_in[IN_X] = backward.out[OUT_DX];
    d_in[IN_GATES] = backward.out[OUT_D_GATES];
    d_in[IN_UP] = backward.out[OUT_D_UP];
    d_in[IN_DOWN] = backward.out[OUT_D_DOWN];
    d_in[IN_UP_BIAS] = backward.out[OUT_D_UP_BIAS];
    d_in[IN_DOWN_BIAS] = backward.out[OUT_D_DOWN_BIAS];
}

const bt_op bt_op_experts = {
    .name = "experts",
    .signature = OPERANDS " -> Ad, Akf2?",
    .attributes = attributes,
    .accumulates = BT_BIT(OUT_Y),
    .auxiliary = BT_BIT(OUT_SAVED),
    .unsplit = "dk",
    .take_shard = take_shard,
    .gradient = gradient,
    .run = run_forward,
    .workspace = forward_workspace,
    .flops = forward_flops,
};

void bt_experts_use_fp8(bt_node *node, bt_fp8_copies up, bt_fp8_copies down)
{
    const bool forward = node->op == &bt_op_experts;
    node->in[IN_UP] = node->in[BACKWARD_SAVED] ? BT_NONE : up.plain;
    node->in[IN_DOWN] = forward ? down.plain : down.transposed;
    node->in[FP8_UP_SCALE] = up.scale;
    node->in[FP8_DOWN_SCALE] = down.scale;
    node->in[FP8_UP_TRANSPOSED] = forward ? BT_NONE : up.transposed;
    snprintf(node->form.signature, sizeof node->form.signature, "%s",
             forward ? FP8_OPERANDS("edf") " -> Ad, Akf2?"
                     : FP8_OPERANDS("fed") " -> " GRADIENTS("ef2d:f32?"));
}

bt_value bt_experts_with(bt_graph *g, bt_value x, bt_routing routing, bt_value up, bt_value down,
                         bt_experts_options options)
{
    if (!(options.limit >= 0))
        return bt_graph_fail(g, "clamped SwiGLU needs a limit above 0, not %g", options.limit);
    if (bt_shape_of(g, up).dims[0].size > BT_MAX_EXPERTS)
        return bt_graph_fail(g, "bt_experts takes up to %d experts, not %s", BT_MAX_EXPERTS,
                             bt_type_text(bt_type_of(g, up)).text);
    bt_note_matrix(g, up, 1);
    bt_note_matrix(g, down, 1);
    bt_node node = {
        &bt_op_experts,
        .in = {x, routing.gates, routing.choices, up, down, options.up_bias, options.down_bias},
        .attributes = {[PARTS] = {1}, [LIMIT] = {.real = options.limit}, [DENSITY] = {.real = 1}}};
    return bt_emit(g, node).out[OUT_Y];
}

bt_value bt_experts(bt_graph *g, bt_value x, bt_routing routing, bt_value up, bt_value down)
{
    return bt_experts_with(g, x, routing, up, down, (bt_experts_options){0});
}
