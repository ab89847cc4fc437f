#include "codegen/region.h"

#include <stdlib.h>
#include <string.h>

#include "graph/signature.h"
#include "ops/ops.h"

bt_tensor_span bt_member_operand_span(const bt_member *member, int slot)
{
    bt_tensor_span own = member->demand->spans[slot];
    return own == BT_PER_ELEMENT ? member->span : own;
}

bt_tensor_span bt_member_result_span(const bt_member *member)
{
    return member->demand->result == BT_PER_ELEMENT ? member->span : member->demand->result;
}

static bt_step_id input_step(bt_region *r, const bt_graph *g, bt_value value, bt_tensor_span span)
{
    for (int i = 0; i < BT_MIN(r->input_count, BT_GENERATED_INPUTS); i++)
        if (r->inputs[i].value == value && r->inputs[i].span == span)
            return r->inputs[i].step;
    int input = r->input_count++;
    if (input >= BT_GENERATED_INPUTS)
        return 0;
    bool varies = span == BT_PER_ELEMENT || span == BT_PER_COLUMN;
    bt_step step = {BT_STEP_INPUT, .input = input, .varies = varies};
    r->inputs[input] =
        (bt_region_tensor){value, bt_dtype_of(g, value), span, bt_formula_add(&r->formula, step)};
    return r->inputs[input].step;
}

/* Values stay in fp32 between members, but an exported one is rounded, so that all its readers see
 * the same number. */
static bt_step_id add_member(bt_region *r, const bt_graph *g, const bt_member *member,
                             const bt_step_id *in)
{
    const bt_node *node = member->node;
    bt_formula *f = &r->formula;
    bt_tensor_span span = bt_member_result_span(member);
    bool sums_rows = member->demand->result == BT_PER_COLUMN;
    bt_step_id y = sums_rows ? in[0] : node->op->formula(f, node, in);
    if (node->in[BT_RESIDUAL(0)])
        y = BT_APPLY(f, ADD, y, in[BT_RESIDUAL(0)]);
    if (!member->exported)
        return y;
    bt_dtype dtype = bt_dtype_of(g, node->out[0]);
    if (r->output_count++ < BT_GENERATED_OUTPUTS)
        r->outputs[r->output_count - 1] = (bt_region_tensor){node->out[0], dtype, span, y};
    return bt_formula_round(f, y, dtype);
}

bool bt_region_fill(bt_region *region, const bt_graph *g, const bt_member *members, int count)
{
    bt_step_id results[BT_STEPS_MAX];
    region->formula.count = region->input_count = region->output_count = 0;
    for (int m = 0; m < count && m < BT_STEPS_MAX; m++) {
        bt_step_id in[BT_INPUT_SLOTS] = {0};
        for (int slot = 0; slot < BT_INPUT_SLOTS; slot++) {
            bt_value value = members[m].node->in[slot];
            int producer = m - 1;
            while (producer >= 0 && members[producer].node->out[0] != value)
                producer--;
            if (producer >= 0)
                in[slot] = results[producer];
            else if (value)
                in[slot] = input_step(region, g, value, bt_member_operand_span(&members[m], slot));
        }
        results[m] = add_member(region, g, &members[m], in);
    }
    return count < BT_STEPS_MAX && region->formula.count < BT_STEPS_MAX &&
           region->input_count <= BT_GENERATED_INPUTS &&
           region->output_count <= BT_GENERATED_OUTPUTS;
}
