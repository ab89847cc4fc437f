#include "kernels/delta_rule_plan.h"

enum { CHUNK = BT_DELTA_CHUNK, SQUARE = CHUNK * CHUNK, CPU_LINES = 32 };

/* The sizes follow record_of() and temporaries_of() in delta_rule/tiles.h. */
static bt_delta_plan plan_of(const bt_delta_rule_backward_args *args, bool backward,
                             bt_target target, bt_workspace *workspace)
{
    const bt_delta_rule_args *forward = &args->forward;
    const int64_t width = bt_round_up(forward->width, BT_DELTA_TILE);
    const int64_t value_width = bt_round_up(forward->value_width, BT_DELTA_TILE);
    const int64_t keys = CHUNK * width, values = CHUNK * value_width, state = width * value_width;
    bt_delta_plan plan = {
        .args = *args,
        .backward = backward,
        .width = (int)width,
        .value_width = (int)value_width,
        .chunks = bt_ceil_div(forward->sequence, CHUNK),
        .key_floats = 2 * keys + 2 * CHUNK,
        .value_floats = (int64_t)(sizeof(bt_delta_gates) / sizeof(float)) + 2 * SQUARE + keys +
                        values + state + (backward ? 2 * values + state : 0),
        .temporary_floats = 4 * SQUARE + values + 3 * keys + 4 * CHUNK,
    };
    /* A GPU needs many lines at once, since the scan has few tasks for each. */
    const int64_t budget = target == BT_TARGET_CUDA ? 3L << 29 : 1L << 28;
    const int64_t line_bytes = plan.chunks *
                               (plan.key_floats + forward->group * plan.value_floats) *
                               (int64_t)sizeof(float);
    const int64_t all = forward->batch * forward->heads;
    const int64_t fitting = line_bytes < budget ? budget / line_bytes : 1;
    const int64_t waves =
        bt_ceil_div(all, target == BT_TARGET_CUDA ? fitting : bt_least(fitting, CPU_LINES));
    plan.lines = bt_ceil_div(all, waves);
    plan.records = bt_workspace_take(workspace, plan.lines * line_bytes);
    if (target == BT_TARGET_CUDA)
        plan.temporaries =
            bt_workspace_take(workspace, bt_least(BT_DELTA_BLOCKS, plan.lines * plan.chunks) *
                                             plan.temporary_floats * (int64_t)sizeof(float));
    return plan;
}

size_t bt_delta_rule_workspace(const bt_delta_rule_args *args, bt_target target)
{
    bt_workspace workspace = {0};
    plan_of(&(bt_delta_rule_backward_args){.forward = *args}, false, target, &workspace);
    return workspace.taken;
}

size_t bt_delta_rule_backward_workspace(const bt_delta_rule_backward_args *args, bt_target target)
{
    bt_workspace workspace = {0};
    plan_of(args, true, target, &workspace);
    return workspace.taken;
}

bt_fault bt_delta_rule_run(const bt_delta_rule_backward_args *args, bool backward, bt_target target,
                           bt_delta_runner *run, const bt_launch *launch)
{
    bt_delta_plan plan = plan_of(args, backward, target, &(bt_workspace){launch->workspace, 0});
    const int64_t all = args->forward.batch * args->forward.heads;
    const int64_t scans =
        args->forward.group * plan.value_width / BT_DELTA_TILE * (backward ? 2 : 1);
    bt_fault fault = bt_delta_rule_fault(&args->forward);
    for (; plan.first_line < all; plan.first_line += plan.lines) {
        plan.lines = bt_least(plan.lines, all - plan.first_line);
        for (bt_delta_phase phase = BT_DELTA_PREPARE; phase <= BT_DELTA_FINISH && !fault; phase++)
            fault = run(&plan, phase, plan.lines * (phase == BT_DELTA_SCAN ? scans : plan.chunks),
                        launch);
    }
    return fault;
}
