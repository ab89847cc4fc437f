/* MoE dispatch, grouped GEMMs and combine, fused: the SwiGLU MLPs of each token's [k] chosen
 * [e]xperts, with hidden_size [d] and intermediate_size [f]. */
#include "ops/ops.h"

enum { IN_X, IN_GATES, IN_CHOICES, IN_UP, IN_DOWN, BACKWARD_SAVED, BACKWARD_DY };
enum { OUT_Y, OUT_SAVED };
enum { OUT_DX, OUT_D_GATES, OUT_D_UP, OUT_D_DOWN };
enum { FIRST, PARTS };

static bt_experts_args forward_args(const bt_call *call)
{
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
    };
}

/* Under expert parallelism, recompute the up-projection: a saved buffer would be sized for all
 * tokens and stay mostly empty. */
static bool take_shard(bt_node *node, const bt_split *split)
{
    if (split->letter != 'e')
        return true;
    node->attributes[FIRST].integer = split->first;
    *(node->op == &bt_op_experts ? &node->out[OUT_SAVED] : &node->in[BACKWARD_SAVED]) = BT_NONE;
    node->attributes[PARTS].integer = split->parts;
    return true;
}

/* The FLOPs assume an even load on the experts. */
static double forward_flops(const bt_node *node)
{
    return 6 * bt_node_volume(node, "Akdf") / (double)node->attributes[PARTS].integer;
}

static bt_experts_backward_args backward_args(const bt_call *call)
{
    return (bt_experts_backward_args){
        .forward = forward_args(call),
        .dy = call->in[BACKWARD_DY],
        .dx = call->out[OUT_DX],
        .d_gates = call->out[OUT_D_GATES],
        .d_up = call->out[OUT_D_UP],
        .d_down = call->out[OUT_D_DOWN],
        .d_up_addend = call->in[BT_RESIDUAL(OUT_D_UP)],
        .d_down_addend = call->in[BT_RESIDUAL(OUT_D_DOWN)],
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
    return (node->in[BACKWARD_SAVED] ? 2 : 8.0 / 3) * forward_flops(node);
}

const bt_op bt_op_experts_backward = {
    .name = "experts_backward",
    .signature = "Ad, Ak:f32, Ak:i32, ef2d, edf, Akf2?, Ad -> Ad, Ak:f32, ef2d:f32, edf:f32",
    .attributes = "first:integer parts:integer",
    .accumulates = BT_BIT(OUT_D_UP) | BT_BIT(OUT_D_DOWN),
    .unsplit = "dk",
    .take_shard = take_shard,
    .run = run_backward,
    .workspace = backward_workspace,
    .flops = backward_flops,
};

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
}

const bt_op bt_op_experts = {
    .name = "experts",
    .signature = "Ad, Ak:f32, Ak:i32, ef2d, edf -> Ad, Akf2?",
    .attributes = "first:integer parts:integer",
    .accumulates = BT_BIT(OUT_Y),
    .auxiliary = BT_BIT(OUT_SAVED),
    .unsplit = "dk",
    .take_shard = take_shard,
    .gradient = gradient,
    .run = run_forward,
    .workspace = forward_workspace,
    .flops = forward_flops,
};

bt_value bt_experts(bt_graph *g, bt_value x, bt_routing routing, bt_value up, bt_value down)
{
    if (bt_shape_of(g, up).dims[0].size > BT_MAX_EXPERTS)
        return bt_graph_fail(g, "bt_experts takes up to %d experts, not %s", BT_MAX_EXPERTS,
                             bt_type_text(bt_type_of(g, up)).text);
    bt_note_matrix(g, up, 1);
    bt_note_matrix(g, down, 1);
    bt_node node = {&bt_op_experts, .in = {x, routing.gates, routing.choices, up, down},
                    .attributes = {[PARTS] = {1}}};
    return bt_emit(g, node).out[OUT_Y];
}
