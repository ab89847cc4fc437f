#include "codegen/region.h"

#include <stdlib.h>
#include <string.h>

#include "codegen/mlir/kernel.h"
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

/* Values stay in fp32 between members, but those inside read what those outside will. */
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
            int maker = m - 1;
            while (maker >= 0 && members[maker].node->out[0] != value)
                maker--;
            if (maker >= 0)
                in[slot] = results[maker];
            else if (value)
                in[slot] = input_step(region, g, value, bt_member_operand_span(&members[m], slot));
        }
        results[m] = add_member(region, g, &members[m], in);
    }
    return count < BT_STEPS_MAX && region->formula.count < BT_STEPS_MAX &&
           region->input_count <= BT_GENERATED_INPUTS &&
           region->output_count <= BT_GENERATED_OUTPUTS;
}

/* Takes the source. Layers that are alike share a kernel. */
static int64_t kernel_index(bt_graph *g, bt_generated kernel)
{
    BT_EACH(known, g->generated) {
        if (kernel.source && known->tiling.rows == kernel.tiling.rows &&
            strcmp(known->source, kernel.source) == 0) {
            free(kernel.source);
            return known - g->generated.items;
        }
    }
    if (!kernel.source || !BT_PUSH(g->generated, kernel)) {
        free(kernel.source);
        return bt_graph_fail_allocation(g);
    }
    return (int64_t)g->generated.count - 1;
}

/* A kernel reads an element of every input before it writes that element of any output. */
static int64_t reusable_operands(const bt_region *r)
{
    int64_t bits = 0;
    for (int o = 0; o < r->output_count; o++)
        for (int i = 0; i < r->input_count; i++)
            if (r->outputs[o].span == BT_PER_ELEMENT && r->inputs[i].span == BT_PER_ELEMENT &&
                r->outputs[o].dtype == r->inputs[i].dtype)
                bits |= BT_REUSE_BIT(o, i);
    return bits;
}

void bt_region_append(bt_graph *g, const bt_region *region, bt_target target)
{
    bt_generated kernel = bt_kernel_write(region, target);
    bt_node node = {&bt_op_generated, .origin = g->origin};
    node.attributes[BT_GENERATED_KERNEL].integer = kernel_index(g, kernel);
    node.attributes[BT_GENERATED_REUSES].integer = reusable_operands(region);
    const bt_type partial_sums = {
        BT_F32, BT_DIMS({kernel.tiling.parts, BT_ROLE_NONE}, {region->columns, BT_ROLE_NONE})};

    char letter[] = "A";
    for (int i = 0; i < region->input_count; i++, letter[0]++) {
        node.in[i] = region->inputs[i].value;
        bt_form_add(&node.form, letter, region->inputs[i].dtype);
    }
    bt_form_begin_outputs(&node.form);
    for (int i = 0; i < region->output_count; i++, letter[0]++) {
        const bt_region_tensor *output = &region->outputs[i];
        node.out[i] =
            output->span == BT_PER_COLUMN ? bt_value_create(g, partial_sums) : output->value;
        bt_form_add(&node.form, letter, output->dtype);
    }
    bt_graph_append(g, node);
    for (int i = 0; i < region->output_count; i++)
        if (region->outputs[i].span == BT_PER_COLUMN)
            bt_graph_append(g, (bt_node){&bt_op_column_sum, .in = {node.out[i]},
                                         .out = {region->outputs[i].value}, .origin = g->origin});
}
