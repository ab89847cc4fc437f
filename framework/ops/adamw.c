/* AdamW, as one pass over its state. */
#include <math.h>

#include "blutrain/optim.h"
#include "ops/split_master.h"

/* The first five are both operands and outputs. adamw_split has the remainder in MASTER's place. */
enum { MASTER, GRADIENT, EXP_AVG, EXP_AVG_SQ, COMPUTE_COPY, IN_RATES, IN_GRADIENT_SCALE, IN_STEP };
enum { BETA1, BETA2, EPSILON, DECAY, KEY };

/* The kernel works in place, so an operand that is read again later is copied to its output. */
static bt_fault copy_live_operands(const bt_call *call)
{
    bt_fault fault = NULL;
    for (int i = MASTER; i <= COMPUTE_COPY && !fault; i++) {
        if (!(call->node->op->in_place & BT_BIT(i)) || !call->out[i] || call->out[i] == call->in[i])
            continue;
        const size_t bytes = bt_type_bytes(bt_type_of(call->graph, call->node->in[i]));
        fault = BT_LAUNCH(call, copy, &((bt_copy_args){1, bytes, call->in[i], .to = call->out[i]}));
    }
    return fault;
}

static bt_fault run(const bt_call *call)
{
    const bool is_split = call->node->op == &bt_op_adamw_split;
    const bt_fault fault = copy_live_operands(call);
    if (fault)
        return fault;
    const bt_attribute *settings = call->node->attributes;
    bt_adamw_args args = {
        .count = bt_size(call, 'A'),
        .beta1 = settings[BETA1].real,
        .beta2 = settings[BETA2].real,
        .epsilon = (float)settings[EPSILON].real,
        .decay = (float)settings[DECAY].real,
        .rates = call->in[IN_RATES],
        .gradient_scale = call->in[IN_GRADIENT_SCALE],
        .master = is_split ? NULL : call->out[MASTER],
        .remainder = is_split ? call->out[MASTER] : NULL,
        .gradient = call->out[GRADIENT] ? call->out[GRADIENT] : (float *)call->in[GRADIENT],
        .exp_avg = call->out[EXP_AVG],
        .exp_avg_sq = call->out[EXP_AVG_SQ],
        .compute_copy = call->out[COMPUTE_COPY],
        .state_type = call->type,
        .key = (uint64_t)settings[KEY].integer,
        .step = call->in[IN_STEP],
        .keeps_gradient = !call->out[GRADIENT],
    };
    return BT_LAUNCH(call, adamw, &args);
}

static const char attributes[] = "beta1:real beta2:real epsilon:real decay:real key:integer";

const bt_op bt_op_adamw = {
    .name = "adamw",
    .signature = "A:f32, A:f32, A, A, A:bf16?, 3:f32, :f32, :i64? -> A:f32, A:f32?, A, A, A:bf16?",
    .attributes = attributes,
    .reuses = {BT_BIT(MASTER), BT_BIT(GRADIENT), BT_BIT(EXP_AVG), BT_BIT(EXP_AVG_SQ),
               BT_BIT(COMPUTE_COPY)},
    .in_place = BT_BIT(MASTER) | BT_BIT(GRADIENT) | BT_BIT(EXP_AVG) | BT_BIT(EXP_AVG_SQ),
    .run = run,
};

const bt_op bt_op_adamw_split = {
    .name = "adamw_split",
    .signature = "w:i32, A:f32, A, A, A:bf16, 3:f32, :f32, :i64? -> w:i32, A:f32?, A, A, A:bf16",
    .attributes = attributes,
    .reuses = {BT_BIT(MASTER), BT_BIT(GRADIENT), BT_BIT(EXP_AVG), BT_BIT(EXP_AVG_SQ),
               BT_BIT(COMPUTE_COPY)},
    .in_place = BT_BIT(COMPUTE_COPY + 1) - 1,
    .run = run,
};

void bt_adamw_rates(bt_adamw_settings settings, double lr, int64_t step,
                    float rates[BT_ADAMW_RATES])
{
    rates[0] = (float)lr;
    rates[1] = (float)(1 - pow(settings.beta1, (double)step));
    rates[2] = (float)(1 - pow(settings.beta2, (double)step));
}

bt_adamw_state bt_adamw(bt_graph *g, bt_adamw_state state, bt_value rates, bt_value gradient_scale,
                        bt_adamw_settings settings)
{
    if (bt_dtype_of(g, state.mean) == BT_BF16)
        bt_required(g, state.step, __func__);
    bt_node node = {
        &bt_op_adamw,
        .in = {state.master, state.gradient, state.mean, state.square, state.working, rates,
               gradient_scale, state.step},
        .attributes = {{.real = settings.beta1},
                       {.real = settings.beta2},
                       {.real = settings.epsilon},
                       {.real = settings.decay},
                       {settings.key}},
    };
    node = bt_emit(g, node);
    return (bt_adamw_state){node.out[MASTER],
                            node.out[GRADIENT],
                            node.out[EXP_AVG],
                            node.out[EXP_AVG_SQ],
                            state.working ? node.out[COMPUTE_COPY] : BT_NONE,
                            state.step};
}

static bool is_read(const bt_graph *g, size_t first_node, bt_value value)
{
    for (size_t i = first_node; i < g->nodes.count; i++)
        for (int slot = 0; value && slot < BT_INPUT_SLOTS; slot++)
            if (g->nodes.items[i].in[slot] == value)
                return true;
    return false;
}

bt_split_weights bt_split_updated_master(bt_graph *g, size_t first_node, bt_split_weights before,
                                         bt_value master)
{
    const bt_node *step = bt_latest_producer(g, master);
    const bool is_adamw = step && step->op == &bt_op_adamw;
    const bt_node *join = is_adamw ? bt_latest_producer(g, step->in[MASTER]) : NULL;
    if (!join || join->op != &bt_op_join_master || join->in[0] != before.compute_copy ||
        is_read(g, first_node, master) || is_read(g, first_node, step->out[COMPUTE_COPY]))
        return bt_split_master(g, master);

    const size_t index = (size_t)(step - g->nodes.items);
    bt_node fused = *step;
    fused.op = &bt_op_adamw_split;
    fused.in[MASTER] = before.remainder;
    fused.in[COMPUTE_COPY] = before.compute_copy;
    fused.out[MASTER] = bt_value_create(g, *bt_type_of(g, before.remainder));
    bt_graph_append(g, fused);
    if (!bt_graph_failed(g))
        g->nodes.items[index] = g->nodes.items[--g->nodes.count];
    return (bt_split_weights){fused.out[COMPUTE_COPY], fused.out[MASTER]};
}
